"""A supervised objective's loss on a data set, and its samples, inside the memory budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from longstraw.budget.guard import Guard
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.objectives.supervised.objective import Supervised, told_to_all


@dataclass(frozen=True)
class LossEvaluator:
    objective: Supervised
    guard: Guard

    def loss(self, examples: ArraySet) -> dict[str, Any]:
        """`docs/evaluation.md` describes the fields."""
        objective, total, count, rows = self.objective, 0.0, 0, iter(examples)
        with objective.context.monitor.phase("eval", len(examples), "rows") as progress:
            while batch := list(islice(rows, objective.config.rows_per_batch)):
                own_total, own_count = self.measure(batch)
                total, count = total + own_total, count + own_count
                progress(len(batch))
        return {"examples": len(examples), **objective.metrics(total / count), objective.unit: count}

    def samples(self, prompts: Sequence[Arrays]) -> list[dict[str, Any]]:
        return self.objective.shown(prompts, self.draw(prompts))

    def measure(self, examples: Sequence[Arrays] = ()) -> tuple[float, int]:
        """On all ranks, as is the next."""
        with self.objective.world.command("measure"):
            return self.guard.retry_on_oom(self.objective.context, lambda: self.objective.measure(examples))

    def draw(self, prompts: Sequence[Arrays] = ()) -> Any:
        objective = self.objective
        with objective.world.command("draw"):
            told = told_to_all(prompts, objective.world.world_group)
            return self.guard.retry_on_oom(objective.context, lambda: objective.draw(told))
