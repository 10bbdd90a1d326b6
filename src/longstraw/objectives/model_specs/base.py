"""The interface that the trainer and the evaluators use to size, load and save a model of any kind."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from longstraw.config.settings import LongStrawConfig
from longstraw.models.load.opening import Say
from longstraw.models.save.saving import SavesModel
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.world import World
from longstraw.plan.budget import Sizing
from longstraw.specs.sizes import Sizes

DryRun = Callable[[Sizes, int], None]  # a forward and a backward pass over so many copies of the longest row


@dataclass(frozen=True)
class Workload:
    """What the data asks of the model."""

    longest: int  # tokens in a row
    recurring_tokens: int = 0  # the tokens in the documents that the run reads more than once
    rows: int = 1
    trains: bool = True
    response_tokens: int = 0  # in the longest that a row brings beside its prompt
    teacher_extra_tokens: int = 0  # how much longer the teacher's longest prompt is, or shorter


class ModelSpec(Protocol):
    """A model that has been located. A `model` is the caller's own, or None. A `sizing` comes from the same spec."""

    @property
    def source(self) -> Any:
        """Return where the model's config, weights and tokenizer are."""
        ...

    def size(self, config: LongStrawConfig, model: Any, workload: Workload) -> Sizing:
        """Choose the sizes for this machine, before the weights load."""
        ...

    def fits(self, sizing: Any) -> bool: ...

    def require_room(self, sizing: Any, warn: Callable[[str], None]) -> None:
        """Raise if the run is known not to fit."""
        ...

    def open(self, config: LongStrawConfig, say: Say) -> tuple[Any, LongStrawConfig]:
        """Load the model for inference. Returns it, and the settings with all that the model decides."""
        ...

    def prepare(self, config: LongStrawConfig, model: Any, world: World, say: Say) -> tuple[Any, LongStrawConfig]:
        """Load the model for training, or adapt the caller's. Returns the same as `open`."""
        ...

    def master_weights(self, config: LongStrawConfig, model: Any, world: World) -> dict[str, Tensor]:
        """Return the checkpoint's fp32 values of the weights that are trained in 16 bits."""
        ...

    def resize(self, sizing: Any, model: Any, world_group: RankGroup) -> Sizing:
        """Choose the sizes again now that the model has loaded, alike on all ranks."""
        ...

    def needs_probe(self, config: LongStrawConfig) -> bool: ...

    def probe(self, sizing: Any, dry_run: DryRun, workload: Workload, device: torch.device, world: World) -> Sizing:
        """Measure how many rows fit in one graph. The result's config has a `batch_size` in place of auto."""
        ...

    def saver(self, previous: SavesModel | None) -> SavesModel:
        """Return what writes the model's folder. `previous` is the saver of this trainer's last run."""
        ...

    def end_tokens(self, model: Any, tokenizer: Any) -> tuple[int, ...]: ...

    def needs_base(self, model: Any) -> bool:
        """Return whether the run must keep a copy of the model under its adapter, as no checkpoint holds it."""
        ...


def find_model_spec(config: LongStrawConfig, model: Any) -> ModelSpec:
    """Locate the model of the objective's kind. `model` is the caller's own, or None."""
    return config.objective_spec.model.find_spec(config, model)


def most_rows_per_rank(config: LongStrawConfig, workload: Workload, world: World) -> int:
    """Return the most rows that one data-parallel rank could use in a batch."""
    return math.ceil(_most_rows_per_batch(config, workload) / world.layout.dp_size)


def with_batch_size(config: LongStrawConfig, rows_per_rank: int, workload: Workload, world: World) -> LongStrawConfig:
    most = max(_most_rows_per_batch(config, workload), config.rows_per_batch)
    return config.updated({"batch_size": min(rows_per_rank * world.layout.dp_size, most)})


def _most_rows_per_batch(config: LongStrawConfig, workload: Workload) -> int:
    if config.finds_batch_size and "prompts_per_step" not in config.model_fields_set:
        return workload.rows
    return min(workload.rows, config.rows_per_batch)
