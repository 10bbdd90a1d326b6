"""A run's model before its weights load, whatever its kind: how it is sized, loaded and saved."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from peft import PeftModel
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from longstraw.budget.fitting import fit_job, memory_warnings, present_machine, refit, require_room
from longstraw.budget.probing import MeasuredSizing, most_rows, require_one_row
from longstraw.config.settings import LongStrawConfig
from longstraw.engine.decode.sampling import end_tokens
from longstraw.engine.verify.admission import attach
from longstraw.errors import UserError
from longstraw.models.devices import choose_device, choose_dtype, dtype_name
from longstraw.models.load.opening import Say, open_model
from longstraw.models.load.prepare import load_master_weights, prepare_model
from longstraw.models.load.source import ModelSource, find_source, skeleton
from longstraw.models.noncausal.denoiser_source import DenoiserSource
from longstraw.models.noncausal.encoder import EncoderSource
from longstraw.models.save.saving import Saver, SavesModel
from longstraw.objectives.supervised.balancing import balancing_weight
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.world import World
from longstraw.plan.budget import PlannedSizing, Sizing
from longstraw.specs.sizes import Sizes

DryRun = Callable[[Sizes, int], None]  # a forward and a backward pass over so many of the longest row


@dataclass(frozen=True)
class Workload:
    """What the data asks of the model."""

    longest: int  # tokens in a row
    recurring_tokens: int = 0
    rows: int = 1
    trains: bool = True


class ModelSpec(Protocol):
    """A `model` is the caller's own, or None. A `sizing` is one that the same model_spec gave."""

    @property
    def source(self) -> Any: ...

    def size(self, config: LongStrawConfig, model: Any, workload: Workload) -> Sizing: ...

    def fits(self, sizing: Any) -> bool: ...

    def require_room(self, sizing: Any, warn: Callable[[str], None]) -> None: ...

    def open(self, config: LongStrawConfig, say: Say) -> tuple[Any, LongStrawConfig]:
        """To be used as it is."""
        ...

    def prepare(self, config: LongStrawConfig, model: Any, world: World, say: Say) -> tuple[Any, LongStrawConfig]:
        """To be trained. The settings come back with all that the model decides."""
        ...

    def master_weights(self, config: LongStrawConfig, model: Any, world: World) -> dict[str, Tensor]: ...

    def resize(self, sizing: Any, model: Any, world_group: RankGroup) -> Sizing:
        """Once the model has loaded, alike on all ranks."""
        ...

    def probe(self, sizing: Any, dry_run: DryRun, workload: Workload, device: torch.device, world: World) -> Sizing:
        """Its config has a batch_size in place of auto."""
        ...

    def needs_probe(self, config: LongStrawConfig) -> bool: ...

    def saver(self, earlier: SavesModel | None) -> SavesModel: ...

    def ends(self, model: Any, tokenizer: Any) -> tuple[int, ...]: ...

    def needs_base(self, model: Any) -> bool:
        """Whether no checkpoint but the run's own can hold the model under its adapter."""
        ...


def find_model_spec(config: LongStrawConfig, model: Any) -> ModelSpec:
    if config.is_causal:
        source = find_source(config, model)
        if config.balancing_weight:
            balancing_weight(skeleton(source.config), config)
        return Causal(source)
    return Probed((EncoderSource if config.objective == "mlm" else DenoiserSource).find(config, model))


@dataclass(frozen=True)
class Causal:
    """The engine runs it, and the planner sizes it."""

    source: ModelSource

    def size(self, config: LongStrawConfig, model: Any, workload: Workload) -> PlannedSizing:
        return fit_job(config, self.source, model, workload.longest, workload.trains, workload.recurring_tokens)

    def fits(self, sizing: PlannedSizing) -> bool:
        return not sizing.excess_bytes

    def require_room(self, sizing: PlannedSizing, warn: Callable[[str], None]) -> None:
        require_room(sizing)
        for warning in memory_warnings(sizing):
            warn(warning)

    def open(self, config: LongStrawConfig, say: Say) -> tuple[Any, LongStrawConfig]:
        return open_model(config, self.source, say), config

    def prepare(self, config: LongStrawConfig, model: Any, world: World, say: Say) -> tuple[Any, LongStrawConfig]:
        return prepare_model(config, self.source, model, say, world)

    def master_weights(self, config: LongStrawConfig, model: Any, world: World) -> dict[str, Tensor]:
        return load_master_weights(config, self.source, model, world)

    def resize(self, sizing: PlannedSizing, model: Any, world_group: RankGroup) -> PlannedSizing:
        return refit(sizing, attach(model).plan, world_group)

    def needs_probe(self, config: LongStrawConfig) -> bool:
        return config.finds_batch_size

    def probe(
        self, sizing: PlannedSizing, dry_run: DryRun, workload: Workload, device: torch.device, world: World
    ) -> PlannedSizing:
        """A row that needs more than one graph goes alone."""

        def in_one_graph(rows: int) -> None:
            dry_run(replace(sizing.sizes, replay_batch_size=rows, replay_tokens=rows * workload.longest), rows)

        rows, alone = (
            1,
            PlannedSizing(replace(sizing.job, config=sizing.config.updated({"chunk_size": "auto"})), sizing.machine),
        )
        if workload.longest <= alone.sizes.replay_tokens:
            most = _most_wanted(sizing.config, workload, world)
            rows, _ = most_rows(in_one_graph, most, sizing.usable_bytes, device, world.world_group)
        return PlannedSizing(
            replace(sizing.job, config=_with_batch(sizing.config, rows, workload, world)), sizing.machine
        )

    def saver(self, earlier: SavesModel | None) -> Saver:
        return (earlier if isinstance(earlier, Saver) else Saver()).after_loading(self.source)

    def ends(self, model: Any, tokenizer: Any) -> tuple[int, ...]:
        return end_tokens(model, tokenizer)

    def needs_base(self, model: Any) -> bool:
        return bool(self.source.foreign or self.source.is_random) and isinstance(model, PeftModel)


@dataclass(frozen=True)
class Probed:
    """It runs as it is, with float32 weights under autocast, and its memory is measured."""

    source: EncoderSource | DenoiserSource

    def size(self, config: LongStrawConfig, model: Any, workload: Workload) -> MeasuredSizing:
        device = choose_device(config.device)
        free = present_machine(config, device, None).device_bytes
        rows = config.rows_per_batch if config.replay_batch_size == "auto" else config.replay_batch_size
        return MeasuredSizing(config, min(free, config.budget_bytes or free), device.type == "cuda", rows)

    def fits(self, sizing: MeasuredSizing) -> bool:
        return True

    def require_room(self, sizing: MeasuredSizing, warn: Callable[[str], None]) -> None:
        """Only a probe can tell."""

    def open(self, config: LongStrawConfig, say: Say) -> tuple[Any, LongStrawConfig]:
        device = choose_device(config.device)
        return self.source.open(config, device, say), _on(config, device)

    def prepare(self, config: LongStrawConfig, model: Any, world: World, say: Say) -> tuple[Any, LongStrawConfig]:
        device = choose_device(config.device)
        model, own = self.source.adapted((model or self.source.open(config, device, say)).to(device), config, say)
        if not any(weight.requires_grad for weight in model.parameters()):
            raise UserError("The model has no weight to train. Load an adapter with is_trainable=True.")
        if model.dtype != torch.float32:
            raise UserError(f"{config.objective} keeps the weights in float32, and computes in dtype. Load them so.")
        return model, _on(config, device).updated(own)

    def master_weights(self, config: LongStrawConfig, model: Any, world: World) -> dict[str, Tensor]:
        return {}

    def resize(self, sizing: MeasuredSizing, model: Any, world_group: RankGroup) -> MeasuredSizing:
        return replace(sizing, budget_bytes=min(world_group.all_gather_json(sizing.budget_bytes)))

    def needs_probe(self, config: LongStrawConfig) -> bool:
        return True

    def probe(
        self, sizing: MeasuredSizing, dry_run: DryRun, workload: Workload, device: torch.device, world: World
    ) -> MeasuredSizing:
        def in_one_graph(rows: int) -> None:
            dry_run(replace(sizing, rows=rows).sizes, rows)

        config, most = sizing.config, _most_wanted(sizing.config, workload, world)
        most = most if config.replay_batch_size == "auto" else min(most, config.replay_batch_size)
        rows, peak = most_rows(in_one_graph, most, sizing.usable_bytes, device, world.world_group)
        require_one_row(peak, sizing)
        kept = rows if rows < most or config.replay_batch_size == "auto" else config.replay_batch_size
        with FlopCounterMode(display=False) as counter:
            in_one_graph(1)
        config = _with_batch(config, rows, workload, world) if config.finds_batch_size else config
        return replace(sizing, config=config, rows=kept, predicted_bytes=peak, flops_per_row=counter.get_total_flops())

    def saver(self, earlier: SavesModel | None) -> SavesModel:
        return self.source.saver

    def ends(self, model: Any, tokenizer: Any) -> tuple[int, ...]:
        return ()

    def needs_base(self, model: Any) -> bool:
        return False


def _on(config: LongStrawConfig, device: torch.device) -> LongStrawConfig:
    return config.updated({"device": device.type, "dtype": dtype_name(choose_dtype(config.dtype, device))})


def _most_batched(config: LongStrawConfig, workload: Workload) -> int:
    is_open = config.finds_batch_size and "prompts_per_step" not in config.model_fields_set
    return workload.rows if is_open else min(workload.rows, config.rows_per_batch)


def _most_wanted(config: LongStrawConfig, workload: Workload, world: World) -> int:
    """On one team."""
    return -(-_most_batched(config, workload) // world.layout.dp_size)


def _with_batch(config: LongStrawConfig, rows: int, workload: Workload, world: World) -> LongStrawConfig:
    """Of `rows` on each team."""
    teams = world.layout.dp_size
    return config.updated(
        {"batch_size": min(rows * teams, max(_most_batched(config, workload), config.rows_per_batch))}
    )
