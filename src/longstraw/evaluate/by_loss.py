"""Scoring a model by a supervised objective's own loss."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from longstraw.budget.guard import Guard
from longstraw.context import RunContext
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.evaluate.evaluator import Evaluator, RecordGenerations
from longstraw.objectives.interface import Objective
from longstraw.objectives.supervised.objective import Supervised
from longstraw.parallel.data_parallel import broadcast_arrays
from longstraw.rewards.scoring import Scorer


class LossEvaluator(Evaluator):
    metric = "loss"
    higher_is_better = False

    def __init__(
        self, context: RunContext, guard: Guard, objective: Objective | None = None, scorer: Scorer | None = None
    ) -> None:
        super().__init__(context, guard)
        objective = objective or context.config.objective_spec.objective_class(context)
        assert isinstance(objective, Supervised)
        self._objective = objective

    @property
    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {"evaluate_batch": self._evaluate_batch, "sample": self._sample}

    def score(self, examples: ArraySet, record: RecordGenerations) -> dict[str, Any]:
        total = 0.0
        terms = 0
        rows = iter(examples)
        with self.context.monitor.phase("eval", len(examples), "rows") as progress:
            while batch := list(islice(rows, self.context.config.rows_per_batch)):
                batch_total, batch_terms = self._evaluate_batch(batch)
                total += batch_total
                terms += batch_terms
                progress(len(batch))
        return {"examples": len(examples), **self._objective.metrics(total / terms), self._objective.unit: terms}

    def summarize(self, scores: dict[str, Any], base: dict[str, Any] | None = None) -> dict[str, Any]:
        if base is None:
            return scores
        return {**scores, "difference": scores["loss"] - base["loss"]}

    def sample_prompts(self, examples: ArraySet) -> list[Arrays]:
        config = self.context.config
        if config.sample_prompts or config.sample_steps or self._objective.samples_by_default:
            return self._objective.sample_prompts(examples)
        return []

    def samples(self, prompts: list[Arrays]) -> list[dict[str, Any]]:
        return self._objective.sample_lines(prompts, self._sample(prompts))

    def _evaluate_batch(self, examples: Sequence[Arrays] = ()) -> tuple[float, int]:
        with self.context.world.command("evaluate_batch"):
            return self.guard.retry_on_oom(self.context, lambda: self._objective.evaluate(examples))

    def _sample(self, prompts: Sequence[Arrays] = ()) -> Any:
        with self.context.world.command("sample"):
            prompts = broadcast_arrays(prompts, self.context.world.world_group)
            return self.guard.retry_on_oom(self.context, lambda: self._objective.sample(prompts))
