"""The interface of an evaluator, which scores held-out data both between training steps and in `longstraw eval`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from longstraw.budget.guard import Guard
from longstraw.context import RunContext
from longstraw.objectives.interface import Objective
from longstraw.rewards.scoring import Scorer

Generation = dict[str, Any]  # a line of `generations.jsonl`
RecordGenerations = Callable[[list[Generation]], None]


class Evaluator(ABC):
    """Scores one model inside the memory budget. Rank 0 calls its methods, and the workers serve its `handlers`."""

    metric: ClassVar[str]  # the field of a summary that says which model is best
    higher_is_better: ClassVar[bool]

    def __init__(
        self, context: RunContext, guard: Guard, objective: Objective | None = None, scorer: Scorer | None = None
    ) -> None:
        """`objective` is the one in training, if there is one. Only rank 0 has a `scorer`."""
        self.context = context
        self.guard = guard
        self.scorer = scorer

    @property
    @abstractmethod
    def handlers(self) -> dict[str, Callable[..., Any]]:
        """Return the functions that a worker runs for rank 0's commands, by the command's name."""

    @abstractmethod
    def score(self, examples: Any, record: RecordGenerations) -> Any:
        """Return the scores of one data set. Any responses that it generates are passed to `record`."""

    @abstractmethod
    def summarize(self, scores: Any, base: Any = None) -> dict[str, Any]:
        """Return the summary of `scores`, and how they differ from the `base` model's scores on the same set."""

    def scores_from(self, generations: Iterable[Mapping[str, Any]]) -> Any:
        """Return scores to use as a `base`, rebuilt from what was recorded, or None if nothing is recorded."""
        return None

    def sample_prompts(self, examples: Any) -> list[Any]:
        """Return the prompts that a run shows samples for when it evaluates. It may have none."""
        return []

    def samples(self, prompts: list[Any]) -> list[dict[str, Any]]:
        """Return lines for `samples.jsonl`."""
        return []
