"""The plain record between collecting responses and updating on them, and its advantages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import mean, stdev
from typing import Any, Self

import torch
from torch import Tensor

from longstraw.data.supplied import SuppliedResponses
from longstraw.engine.decode.sample import Response
from longstraw.records.output import as_json
from longstraw.rewards.conventions import Scores
from longstraw.rollouts.prompt_specs import PromptSpec

_STD_FLOOR = 1e-4
_TENSORS = ("reference_logprobs", "old_logprobs", "entropy")


@dataclass
class Group:
    """One prompt's responses. Tensors have one value a token and are keyed by the response's index."""

    brief: PromptSpec
    responses: list[Response]
    scores: Scores
    trained: list[int]  # the responses that count in the loss
    first_drawn: int  # how many came before any were added for want of a signal
    state_bytes: int = 0
    reference_logprobs: dict[int, Tensor] = field(default_factory=dict)
    # These two come from the first replay, whose weights are the ones that sampled.
    old_logprobs: dict[int, Tensor] = field(default_factory=dict)
    entropy: dict[int, Tensor] = field(default_factory=dict)

    @classmethod
    def of_record(cls, record: Mapping[str, Any], brief: PromptSpec, device: torch.device) -> Self:
        tensors = {
            name: {int(index): torch.tensor(values, device=device) for index, values in record[name].items()}
            for name in _TENSORS
        }
        responses, scores = [Response(**each) for each in record["responses"]], Scores(**record["scores"])
        return cls(brief, responses, scores, record["trained"], record["first_drawn"], record["state_bytes"], **tensors)

    def as_record(self) -> dict[str, Any]:
        """As JSON, without its brief."""
        return {
            "responses": [vars(response) for response in self.responses],
            "scores": scores_record(self.scores),
            "trained": self.trained,
            "first_drawn": self.first_drawn,
            "state_bytes": self.state_bytes,
            **{name: {str(i): values.tolist() for i, values in getattr(self, name).items()} for name in _TENSORS},
        }

    def __add__(self, more: "Group") -> "Group":
        """Before either has been replayed."""
        ours, theirs, count = self.scores, more.scores, len(self.responses)

        def joined(a: dict[str, list[Any]], b: dict[str, list[Any]]) -> dict[str, list[Any]]:
            return {name: a.get(name, [None] * count) + b.get(name, [None] * len(more.responses)) for name in a | b}

        scores = Scores(
            ours.texts + theirs.texts,
            joined(ours.by_function, theirs.by_function),
            ours.totals + theirs.totals,
            ours.logged_metrics + theirs.logged_metrics,
            joined(ours.logged_columns, theirs.logged_columns),
        )
        trained = self.trained + [count + i for i in more.trained]
        return replace(self, responses=self.responses + more.responses, scores=scores, trained=trained)

    @property
    def trained_tokens(self) -> int:
        return sum(sum(self.counted(i)) for i in self.trained)

    @property
    def replayed_tokens(self) -> int:
        return sum(len(self.responses[i].ids) for i in self.trained)

    def counted(self, index: int) -> list[int]:
        """1 for each token of a response that the model wrote."""
        return self.responses[index].mask or [1] * len(self.responses[index].ids)

    @property
    def has_signal(self) -> bool:
        advantages = self.advantages(1.0)
        return any(advantages[i] for i in self.trained)

    def advantages(self, divisor: float) -> list[float]:
        """A response that no reward applied to is left out of the mean, and gets 0."""
        # `mean` is exact, so equal rewards give advantages of exactly 0.
        baseline = mean(present(self.scores.totals) or [0.0])
        return [0.0 if reward is None else (reward - baseline) / divisor for reward in self.scores.totals]


def scores_record(scores: Scores) -> dict[str, Any]:
    return {**vars(scores), "logged_columns": as_json(scores.logged_columns)}


def supplied_responses(rollouts: SuppliedResponses) -> list[Response]:
    return [
        Response(list(map(int, one.response)), one.logprobs or [], one.truncated, one.mask) for one in rollouts.each
    ]


def advantage_divisor(scale_rewards: str, group: Group, batch: Sequence[Group]) -> float:
    return 1.0 if scale_rewards == "none" else reward_std(scale_rewards, group, batch) + _STD_FLOOR


def reward_std(scale_rewards: str, group: Group, batch: Sequence[Group]) -> float:
    return deviation([reward for g in (batch if scale_rewards == "batch" else [group]) for reward in g.scores.totals])


def present(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def deviation(values: Sequence[float | None]) -> float:
    """The Bessel-corrected standard deviation; 0 for fewer than two values."""
    known = present(values)
    return stdev(known) if len(known) > 1 else 0.0
