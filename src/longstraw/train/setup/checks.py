"""The checks of a run's settings that need no data and no model."""

from longstraw.compat.compression import require_compression
from longstraw.config.settings import LongStrawConfig
from longstraw.config.uses import require_all_used
from longstraw.errors import UserError
from longstraw.models.devices import choose_device
from longstraw.parallel.launch.resources import require_devices
from longstraw.specs.parallel_layout import ParallelLayout
from longstraw.train.logging.tracking import require_clients


def check_settings(config: LongStrawConfig) -> None:
    if config.train_data is None:
        raise UserError("train_data is not set. Give a file, a folder or a hub data set with --train_data.")
    require_all_used(config)
    if config.compress_checkpoints:
        require_compression()
    require_clients(config)
    if config.gpu_figures:
        raise UserError("gpu_figures is for `longstraw plan`. To compute, unset it.")
    choose_device(config.device)
    require_devices(config.parallel)
    ParallelLayout.of(config.parallel)
