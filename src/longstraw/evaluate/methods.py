"""The two ways to score one model: by a reward on its answers, and by a supervised objective's loss."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from longstraw.config.settings import LongStrawConfig
from longstraw.evaluate.score import score_examples, summarize
from longstraw.objectives.policy import Policy
from longstraw.objectives.supervised.table import SUPERVISED
from longstraw.records.output import append_lines
from longstraw.rewards.conventions import RewardFunction
from longstraw.runtime.answering import Answerer
from longstraw.runtime.assessing import Assessor
from longstraw.runtime.data import read_data, tokenize_data, try_on_made_up_responses
from longstraw.runtime.guard import Guard
from longstraw.runtime.supervised_data import SupervisedData
from longstraw.runtime.terminal import Terminal


class Method(Protocol):
    def examples(self, config: LongStrawConfig, source: Any, tokenizer: Any) -> Mapping[str, Any]:
        """The sets to score. Each checkpoint has its own tokenizer and its own length."""
        ...

    def score(self, policy: Policy, guard: Guard, examples: Any, names: Mapping[str, str], folder: Path) -> Any: ...

    def summary(self, scores: Any, base: Any) -> dict[str, Any]:
        """`base` is the base model's scores on the same set, or None."""
        ...

    def close(self) -> None: ...


class ByReward:
    def __init__(
        self,
        config: LongStrawConfig,
        seed: int,
        terminal: Terminal,
        reward_funcs: Sequence[str | RewardFunction],
        inherited: Collection[str],
    ) -> None:
        """`seed` chooses the rows."""
        self._data = read_data(_scored(config), reward_funcs, terminal, inherited=inherited)
        self._seed, self._terminal, self._is_tried = seed, terminal, False

    def examples(self, config: LongStrawConfig, source: Any, tokenizer: Any) -> Mapping[str, Any]:
        source.prompt_limit(config)
        config = config.updated({"seed": self._seed})
        sets = tokenize_data(self._data, tokenizer, config, source.vocabulary, self._terminal).evals
        for examples in sets.values():
            examples.require_room()
        return sets

    def score(self, policy: Policy, guard: Guard, examples: Any, names: Mapping[str, str], folder: Path) -> Any:
        if not self._is_tried:
            self._is_tried = True
            try_on_made_up_responses(self._data, policy.tokenizer, self._terminal)

        def record(lines: Sequence[Mapping[str, Any]]) -> None:
            append_lines(folder / "generations.jsonl", ({**names, **line} for line in lines))

        return score_examples(Answerer(policy, guard), examples, self._data.scorer, record)

    def summary(self, scores: Any, base: Any) -> dict[str, Any]:
        return summarize(scores, self._data.config.pass_threshold, base)

    def close(self) -> None:
        self._data.scorer.close()


class ByLoss:
    def __init__(self, seed: int, terminal: Terminal) -> None:
        self._seed, self._terminal = seed, terminal

    def examples(self, config: LongStrawConfig, source: Any, tokenizer: Any) -> Mapping[str, Any]:
        return SupervisedData.read(_scored(config), source, tokenizer, self._terminal, {}, self._seed).evals

    def score(self, policy: Policy, guard: Guard, examples: Any, names: Mapping[str, str], folder: Path) -> Any:
        return Assessor(SUPERVISED[policy.config.objective](policy), guard).loss(examples)

    def summary(self, scores: Any, base: Any) -> dict[str, Any]:
        difference = {"difference": scores["loss"] - base["loss"]} if base else {}
        return {"examples": scores["examples"], "reward": None, **scores, **difference}

    def close(self) -> None:
        """It holds nothing."""


def _scored(config: LongStrawConfig) -> LongStrawConfig:
    return config if config.eval_fraction else config.updated({"train_data": None})
