"""Scoring a model by its objective's own loss."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from longstraw.budget.guard import Guard
from longstraw.context import RunContext
from longstraw.data.selection import Selection
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.evaluate.evaluator import Evaluator, RecordGenerations
from longstraw.objectives.interface import MeanLoss, Objective, Sums
from longstraw.objectives.supervised.objective import Supervised
from longstraw.parallel.data_parallel import broadcast_arrays
from longstraw.rewards.scoring import Scorer


class MeanLossEvaluator(Evaluator):
    metric = "loss"
    higher_is_better = False
    least_rows = 16  # in a batch, whose responses may be sampled together

    def __init__(
        self, context: RunContext, guard: Guard, objective: Objective | None = None, scorer: Scorer | None = None
    ) -> None:
        super().__init__(context, guard)
        objective = objective or context.config.objective_spec.objective_class(context)
        assert isinstance(objective, MeanLoss)
        self.objective = objective

    @property
    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {"evaluate_batch": self._evaluate_batch}

    def score(self, examples: Selection[Any], record: RecordGenerations) -> dict[str, Any]:
        sums = Counter[str]()
        rows = iter(examples)
        with self.context.monitor.phase("eval", len(examples), "rows") as progress:
            while batch := list(islice(rows, max(self.least_rows, self.context.config.rows_per_batch))):
                sums.update(self._evaluate_batch(batch))
                progress(len(batch))
        return {"examples": len(examples), **self.objective.summary(sums)}

    def summarize(self, scores: dict[str, Any], base: dict[str, Any] | None = None) -> dict[str, Any]:
        if base is None:
            return scores
        return {**scores, "difference": scores["loss"] - base["loss"]}

    def _evaluate_batch(self, examples: Sequence[Any] = ()) -> Sums:
        with self.context.world.command("evaluate_batch"):
            return self.guard.retry_on_oom(self.context, lambda: self.objective.evaluate(examples))


class LossEvaluator(MeanLossEvaluator):
    """The evaluator of the supervised objectives, which also draws their samples."""

    least_rows = 1
    objective: Supervised

    @property
    def handlers(self) -> dict[str, Callable[..., Any]]:
        return super().handlers | {"sample": self._sample}

    def sample_prompts(self, examples: ArraySet) -> list[Arrays]:
        config = self.context.config
        if config.sample_prompts or config.sample_steps or self.objective.samples_by_default:
            return self.objective.sample_prompts(examples)
        return []

    def samples(self, prompts: list[Arrays]) -> list[dict[str, Any]]:
        return self.objective.sample_lines(prompts, self._sample(prompts))

    def _sample(self, prompts: Sequence[Arrays] = ()) -> Any:
        with self.context.world.command("sample"):
            prompts = broadcast_arrays(prompts, self.context.world.world_group)
            return self.guard.retry_on_oom(self.context, lambda: self.objective.sample(prompts))
