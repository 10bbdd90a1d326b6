"""What all ranks do together in a run. Each method is one order, which the leader's call gives to the others."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from longstraw.budget.guard import Guard
from longstraw.context import RunContext
from longstraw.errors import UserError
from longstraw.objectives.interface import Objective, StepResult
from longstraw.parallel.shards import local_tensor
from longstraw.records.output import writing
from longstraw.specs.passes import Pass
from longstraw.specs.placement import TIERS
from longstraw.state.gauges import HOST, peak_bytes, used_bytes
from longstraw.train.checkpoint.tensor_files import join_parts, load_tensors, part_folder, save_tensors
from longstraw.train.optimizer import Optimizer


@dataclass(frozen=True)
class Tally:
    """What a step took."""

    passes: list[Pass]
    measures: dict[str, int]  # by metric. Memory is that of the rank with most; the others are sums.


@dataclass
class Learner:
    context: RunContext
    objective: Objective
    optimizer: Optimizer
    guard: Guard
    warnings: list[str] = field(default_factory=list)  # of a rank with no terminal, until the leader has them

    def __post_init__(self) -> None:
        self._world, self._model = self.context.world, self.context.model

    @property
    def saves_together(self) -> bool:
        """Or else the leader has all that is trained, and saves it whatever has become of the others."""
        return bool(self.optimizer.shards)

    @property
    def can_save(self) -> bool:
        return self._world.is_in_sync or not self.saves_together

    def backward(self, step: int, examples: Sequence[Any] = ()) -> StepResult:
        with self._world.command("backward", step):
            self.context.counts.restart()
            work = partial(self.objective.backward, step, examples, self.optimizer.loss_scale)
            return self.guard.retry_on_oom(self.context, work, undo=self._undo)

    def update(self, learning_rate: float, gradient_factor: float, epoch: float) -> dict[str, float | None]:
        with self._world.command("update", learning_rate, gradient_factor, epoch):
            return self.optimizer.step(learning_rate, gradient_factor, epoch)

    @contextmanager
    def as_judged(self) -> Iterator[None]:
        """With `use_ema`, the model has the averaged weights meanwhile. No checkpoint may be on its way."""
        if self.context.config.use_ema:
            self.use_average(True)
        try:
            yield
            if self.context.config.use_ema:
                self.use_average(False)
        finally:
            self.optimizer.use_average(False)  # whatever has become of the other ranks

    def use_average(self, is_used: bool) -> None:
        with self._world.command("use_average", is_used):
            self.optimizer.use_average(is_used)

    def tally(self) -> Tally:
        context, is_first = self.context, self._world.cp_group.rank == 0
        own = {
            "largest": {
                **{f"memory/tier/{tier}_bytes": context.counts.usage.peak_bytes[tier] for tier in TIERS},
                "memory/weight_bytes_per_rank": sum(local_tensor(weight).nbytes for weight in self._model.parameters()),
                "memory/host_bytes": used_bytes(HOST),
                "memory/peak_bytes": peak_bytes(next(self._model.parameters()).device),
            },
            "summed": {
                "memory/moved_bytes": context.counts.usage.moved_bytes,
                **{
                    f"tokens/{work}": context.counts.tokens[work] * is_first
                    for work in ("read", "kept", "swept", "reference")
                },
            },
            "passes": [
                [one.positions.start, one.positions.stop, *one[1:]] for one in context.counts.passes if is_first
            ],
            "warnings": self.warnings,
        }
        with self._world.command("tally"):
            ranks, measures = self._world.world_group.all_gather_json(own), Counter[str]()
        self.warnings.clear()
        for rank, found in enumerate(ranks):
            measures.update(found["summed"])
            for warning in found["warnings"] if self._world.is_rank0 else ():
                self.guard.warn(f"Rank {rank}: {warning}")
        largest = {name: max(found["largest"][name] for found in ranks) for name in ranks[0]["largest"]}
        passes = [Pass(range(start, stop), *rest) for found in ranks for start, stop, *rest in found["passes"]]
        return Tally(passes, {**measures, **largest})

    def whole_state(self, is_averaged: bool, model: Any = None) -> dict[str, Tensor]:
        """For saving `model`, which is this one or its twin."""
        state = self.optimizer.full_precision_state(model or self._model, is_averaged)
        if not self.saves_together:
            return state
        with self._world.command("whole_state", is_averaged, is_timed=False):
            self.optimizer.use_average(False)  # a signal may have come while it was in use
            return state | self.optimizer.gather_shards(self._model, is_averaged)

    def save_state(self, folder: str | Path, compresses: bool) -> None:
        """A rank that cannot write stays in step, so that training can go on."""
        if not self.saves_together:
            save_tensors(Path(folder), self.optimizer.tensors(), compresses)
            return
        rank, fault = self._world.world_group.rank, None
        with self._world.command("save_state", str(folder), compresses, is_timed=False):
            try:
                with writing(part := part_folder(Path(folder), rank)):
                    save_tensors(part, self.optimizer.tensors(shards_only=rank > 0), compresses)
            except UserError as error:
                fault = str(error)
            faults = list(filter(None, self._world.world_group.all_gather_json(fault)))
        if faults and not rank:
            raise UserError(faults[0])
        if not rank:
            join_parts(Path(folder), self._world.world_group.size)

    def restore(self, folder: str | Path, progress: dict[str, Any], examples: Sequence[Any] = ()) -> None:
        is_rank0 = self._world.is_rank0
        with self._world.command("restore", str(folder), progress, is_timed=False):
            if is_rank0 or self.saves_together:
                load_tensors(Path(folder), self.optimizer.tensors(shards_only=not is_rank0), are_all=is_rank0)
            self.optimizer.restore(progress["optimizer"])
            self.objective.restore(progress["step"], progress["objective"], examples)

    def _undo(self) -> None:
        self.optimizer.clear_gradient()
        self.objective.release()
