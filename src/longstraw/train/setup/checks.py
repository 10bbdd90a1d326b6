"""The checks of a run's settings that need no data."""

from collections.abc import Callable
from typing import Any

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


def warn_of_dropout(config: LongStrawConfig, model: Any, warn: Callable[[str], None]) -> None:
    dropout = getattr(getattr(model, "active_peft_config", None), "lora_dropout", 0)
    if dropout and config.objective_spec.model.uses_engine:
        warn(f"lora_dropout is {dropout}, but dropout is off: a chunk must come out the same twice.")
