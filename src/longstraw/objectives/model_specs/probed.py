"""The spec of an encoder or a denoiser. It runs as it is, under autocast, and its memory is measured."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from longstraw.budget.fitting import present_machine
from longstraw.budget.probing import MeasuredSizing, most_rows, require_one_row
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.models.devices import choose_device, choose_dtype, dtype_name
from longstraw.models.load.opening import Say
from longstraw.models.noncausal.denoiser_source import DenoiserSource
from longstraw.models.noncausal.encoder import EncoderSource
from longstraw.models.save.saving import SavesModel
from longstraw.objectives.model_specs.base import DryRun, Workload, most_rows_per_rank, with_batch_size
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.world import World


@dataclass(frozen=True)
class ProbedSpec:
    source: EncoderSource | DenoiserSource

    def size(self, config: LongStrawConfig, model: Any, workload: Workload) -> MeasuredSizing:
        device = choose_device(config.device)
        free_bytes = present_machine(config, device, None).device_bytes
        budget_bytes = min(free_bytes, config.budget_bytes or free_bytes)
        rows = config.rows_per_batch if config.replay_batch_size == "auto" else config.replay_batch_size
        return MeasuredSizing(config, budget_bytes, device.type == "cuda", rows)

    def fits(self, sizing: MeasuredSizing) -> bool:
        return True

    def require_room(self, sizing: MeasuredSizing, warn: Callable[[str], None]) -> None:
        """Do nothing, as only a probe can tell."""

    def open(self, config: LongStrawConfig, say: Say) -> tuple[Any, LongStrawConfig]:
        device = choose_device(config.device)
        return self.source.open(config, device, say), _with_device(config, device)

    def prepare(self, config: LongStrawConfig, model: Any, world: World, say: Say) -> tuple[Any, LongStrawConfig]:
        device = choose_device(config.device)
        model = model or self.source.open(config, device, say)
        model, adapter_settings = self.source.adapted(model.to(device), config, say)
        if not any(weight.requires_grad for weight in model.parameters()):
            raise UserError("The model has no weight to train. Load an adapter with is_trainable=True.")
        if model.dtype != torch.float32:
            raise UserError(f"{config.objective} keeps the weights in float32, and computes in dtype. Load them so.")
        return model, _with_device(config, device).updated(adapter_settings)

    def master_weights(self, config: LongStrawConfig, model: Any, world: World) -> dict[str, Tensor]:
        return {}

    def resize(self, sizing: MeasuredSizing, model: Any, world_group: RankGroup) -> MeasuredSizing:
        return replace(sizing, budget_bytes=min(world_group.all_gather_json(sizing.budget_bytes)))

    def needs_probe(self, config: LongStrawConfig) -> bool:
        return True

    def probe(
        self, sizing: MeasuredSizing, dry_run: DryRun, workload: Workload, device: torch.device, world: World
    ) -> MeasuredSizing:
        def run_in_one_graph(rows: int) -> None:
            dry_run(replace(sizing, rows=rows).sizes, rows)

        config = sizing.config
        most = most_rows_per_rank(config, workload, world)
        if config.replay_batch_size != "auto":
            most = min(most, config.replay_batch_size)
        rows, peak_bytes = most_rows(run_in_one_graph, most, sizing.usable_bytes, device, world.world_group)
        require_one_row(peak_bytes, sizing)

        rows_per_graph = rows
        if config.replay_batch_size != "auto" and rows >= most:  # all that it can use fit, so the setting stands
            rows_per_graph = config.replay_batch_size
        with FlopCounterMode(display=False) as counter:
            run_in_one_graph(1)
        if config.finds_batch_size:
            config = with_batch_size(config, rows, workload, world)
        flops = counter.get_total_flops()
        return replace(sizing, config=config, rows=rows_per_graph, predicted_bytes=peak_bytes, flops_per_row=flops)

    def saver(self, previous: SavesModel | None) -> SavesModel:
        return self.source.saver

    def end_tokens(self, model: Any, tokenizer: Any) -> tuple[int, ...]:
        return ()

    def needs_base(self, model: Any) -> bool:
        return False


def find_encoder(config: LongStrawConfig, model: Any) -> ProbedSpec:
    return ProbedSpec(EncoderSource.find(config, model))


def find_denoiser(config: LongStrawConfig, model: Any) -> ProbedSpec:
    return ProbedSpec(DenoiserSource.find(config, model))


def _with_device(config: LongStrawConfig, device: torch.device) -> LongStrawConfig:
    return config.updated({"device": device.type, "dtype": dtype_name(choose_dtype(config.dtype, device))})
