"""Converting between steps and epochs, where `accumulation_schedule` may change the batch size between epochs."""

import math
from dataclasses import dataclass

from longstraw.config.settings import LongStrawConfig

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Timetable:
    """The steps of a run over `count` examples.

    An epoch uses every example once, so its last step may be short. Epochs count from 0.
    """

    config: LongStrawConfig
    count: int

    def rows(self, epoch: int) -> int:
        """Return the number of examples in each step of an epoch."""
        micro_batch = self.config.prompts_per_step // self.config.accumulation(0)
        return micro_batch * self.config.accumulation(epoch)

    def locate(self, done: int) -> tuple[int, int]:
        """Return the epoch that is under way after `done` steps, and how many of those steps were in it."""
        for start, stop in self._stages(math.inf):
            whole_epochs, steps = divmod(done, self._steps_in(start))
            if start + whole_epochs < stop:
                break
            done -= int(stop - start) * self._steps_in(start)
        return start + whole_epochs, steps

    def epochs(self, done: int) -> float:
        """Return how many epochs `done` steps make."""
        epoch, steps = self.locate(done)
        return epoch + steps / self._steps_in(epoch)

    def steps_for(self, epochs: float) -> int:
        """Return how many steps it takes to complete `epochs` epochs."""
        steps = sum((stop - start) * self._steps_in(start) for start, stop in self._stages(epochs))
        return max(1, math.ceil(steps - _ROUNDING))

    def completes(self, step: int, every: float | None) -> bool:
        """Return whether `step`, counted from 1, completes a multiple of `every` epochs."""
        if not every or not step:
            return False
        before = math.floor(self.epochs(step - 1) / every + _ROUNDING)
        after = math.floor(self.epochs(step) / every + _ROUNDING)
        return before != after

    def _steps_in(self, epoch: int) -> int:
        return math.ceil(self.count / self.rows(epoch)) * self.config.num_iterations

    def _stages(self, end: float) -> list[tuple[int, float]]:
        """Split the epochs before `end` into ranges (start, stop), each with one batch size."""
        changes = {0, *(self.config.accumulation_schedule or ())}
        starts = sorted(epoch for epoch in changes if epoch < end)
        return list(zip(starts, [*starts[1:], end], strict=True))
