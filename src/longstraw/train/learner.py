"""The work that all ranks do together during a run: the backward pass, the update, and saving and loading state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from longstraw.budget.guard import Guard
from longstraw.context import RunContext
from longstraw.errors import UserError
from longstraw.objectives.interface import Objective, StepResult
from longstraw.records.output import writing
from longstraw.train.checkpoint.snapshots import Snapshots
from longstraw.train.checkpoint.tensor_files import join_parts, load_tensors, part_folder, save_tensors
from longstraw.train.logging.usage import StepUsage, local_usage
from longstraw.train.optimizer import Optimizer


class Learner:
    """One rank's objective and optimizer.

    When rank 0 calls one of the methods in `handlers`, it sends the workers a command to call it too. A worker has no
    terminal, so its warnings collect in `unsent_warnings` until `gather_usage` passes them to rank 0.
    """

    def __init__(
        self,
        context: RunContext,
        objective: Objective,
        optimizer: Optimizer,
        guard: Guard,
        snapshots: Snapshots,
        unsent_warnings: list[str],
    ) -> None:
        self.context = context
        self.objective = objective
        self.optimizer = optimizer
        self.guard = guard
        self.snapshots = snapshots
        self._unsent_warnings = unsent_warnings
        self._world = context.world
        self._model = context.model
        self.device = cast(torch.device, context.model.device)

    @property
    def handlers(self) -> dict[str, Callable[..., Any]]:
        """Return the methods that a worker runs for rank 0's commands, by the command's name."""
        return {
            "backward": self.backward,
            "update": self.update,
            "use_average": self.use_average,
            "gather_usage": self.gather_usage,
            "full_state_dict": self.full_state_dict,
            "save_state": self.save_state,
            "load_state": self.load_state,
            **self.objective.handlers,
        }

    @property
    def has_shards(self) -> bool:
        """Return whether trained weights are sharded, so that a save needs all ranks.

        Otherwise rank 0 has all of them, and can save whatever has become of the workers.
        """
        return bool(self.optimizer.shards)

    @property
    def can_save(self) -> bool:
        return self._world.is_in_sync or not self.has_shards

    def backward(self, step: int, examples: Sequence[Any] = ()) -> StepResult:
        """Compute the gradient of `step`, from its snapshot if it has one, and with smaller sizes if memory runs out.

        Only rank 0 has `examples`.
        """
        with self._world.command("backward", step):
            self.context.counts.restart()
            from_start = partial(self.objective.backward, step, examples, self.optimizer.loss_scale)
            self.snapshots.begin_step(step)
            from_snapshot = partial(self.snapshots.run, from_start, self._undo_backward)
            return self.guard.retry_on_oom(self.context, from_snapshot, self._undo_backward, self.snapshots)

    def update(self, learning_rate: float, gradient_factor: float, epoch: float) -> dict[str, float | None]:
        """Take the optimizer's step, and return its metrics."""
        with self._world.command("update", learning_rate, gradient_factor, epoch):
            return self.optimizer.step(learning_rate, gradient_factor, epoch)

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """With `use_ema`, put the averaged weights in the model during the block. No save may be under way."""
        uses_average = self.context.config.use_ema
        if uses_average:
            self.use_average(True)
        try:
            yield
            if uses_average:
                self.use_average(False)
        finally:
            self.optimizer.use_average(False)  # rank 0 gets its weights back, whatever has become of the workers

    def use_average(self, is_used: bool) -> None:
        with self._world.command("use_average", is_used):
            self.optimizer.use_average(is_used)

    def gather_usage(self) -> StepUsage:
        """Return what the last step took on all ranks, and show the workers' warnings on rank 0."""
        own = {**local_usage(self.context), "warnings": self._unsent_warnings}
        with self._world.command("gather_usage"):
            by_rank = self._world.world_group.all_gather_json(own)
        self._unsent_warnings.clear()
        if self._world.is_rank0:
            for rank, usage in enumerate(by_rank):
                for warning in usage["warnings"]:
                    self.guard.warn(f"Rank {rank}: {warning}")
        return StepUsage.of_ranks(by_rank)

    def full_state_dict(self, is_averaged: bool) -> dict[str, Tensor]:
        """Return the state dict to save, unsharded and in full precision."""
        state = self.optimizer.full_precision_state(self._model, is_averaged)
        if not self.has_shards:
            return state
        with self._world.command("full_state_dict", is_averaged, is_timed=False):
            self.optimizer.use_average(False)  # a signal may have come while the average was in use
            return state | self.optimizer.gather_shards(self._model, is_averaged)

    def save_state(self, folder: str | Path, compresses: bool) -> None:
        """Save the optimizer's tensors. If any rank cannot write, rank 0 raises, and training can go on."""
        if not self.has_shards:
            save_tensors(Path(folder), self.optimizer.tensors(), compresses)
            return
        world_group = self._world.world_group
        with self._world.command("save_state", str(folder), compresses, is_timed=False):
            part = part_folder(Path(folder), world_group.rank)
            failure = None
            try:
                with writing(part):
                    save_tensors(part, self.optimizer.tensors(shards_only=not self._world.is_rank0), compresses)
            except UserError as error:  # raising here would leave the ranks out of sync
                failure = str(error)
            failures = [text for text in world_group.all_gather_json(failure) if text]
        if self._world.is_rank0:
            if failures:
                raise UserError(failures[0])
            join_parts(Path(folder), world_group.size)

    def load_state(self, folder: str | Path, progress: dict[str, Any]) -> None:
        """Go on from a checkpoint. Workers read only their shards, and get the other tensors from rank 0."""
        with self._world.command("load_state", str(folder), progress, is_timed=False):
            if self._world.is_rank0:
                load_tensors(Path(folder), self.optimizer.tensors())
            elif self.has_shards:
                load_tensors(Path(folder), self.optimizer.tensors(shards_only=True), are_all=False)
            self.optimizer.restore(progress["optimizer"])
            self.objective.restore(progress["step"], progress["objective"])

    def _undo_backward(self) -> None:
        self._world.clean_up()
        self.optimizer.clear_gradient()
        self.objective.release()
