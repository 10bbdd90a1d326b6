"""How steps and passes over the data line up."""

import math
from dataclasses import dataclass

from longstraw.config.settings import LongStrawConfig

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Timetable:
    """Each pass uses every one of `count` examples once, so its last step may be short. Passes count from 0."""

    config: LongStrawConfig
    count: int

    def rows(self, epoch: int) -> int:
        """In each step of that pass."""
        return self.config.prompts_per_step // self.config.accumulation(0) * self.config.accumulation(epoch)

    def place(self, done: int) -> tuple[int, int]:
        """The pass that so many steps lead into, and how many of them are in it."""
        for start, stop in self._stretches(math.inf):
            passes, steps = divmod(done, self._steps(start))
            if start + passes < stop:
                break
            done -= int(stop - start) * self._steps(start)
        return start + passes, steps

    def epochs(self, done: int) -> float:
        epoch, steps = self.place(done)
        return epoch + steps / self._steps(epoch)

    def steps_for(self, epochs: float) -> int:
        steps = sum((stop - start) * self._steps(start) for start, stop in self._stretches(epochs))
        return max(1, math.ceil(steps - _ROUNDING))

    def completes(self, step: int, every: float | None) -> bool:
        """Whether that step, from 1, completes a multiple of `every` passes."""
        if not (every and step):
            return False
        return len({math.floor(self.epochs(done) / every + _ROUNDING) for done in (step - 1, step)}) > 1

    def _steps(self, epoch: int) -> int:
        return -(-self.count // self.rows(epoch)) * self.config.num_iterations

    def _stretches(self, end: float) -> list[tuple[int, float]]:
        """Of passes with equal steps."""
        starts = sorted(start for start in {0, *(self.config.accumulation_schedule or ())} if start < end)
        return list(zip(starts, [*starts[1:], end], strict=True))
