"""The two ways to score one model: by a reward on its answers, and by a supervised objective's loss."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from longstraw.budget.guard import Guard
from longstraw.config.settings import LongStrawConfig
from longstraw.context import RunContext
from longstraw.evaluate.by_loss import LossEvaluator
from longstraw.evaluate.generator import Generator
from longstraw.evaluate.score import score_examples, summarize
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.grpo.data import read_data, tokenize_data, try_on_made_up_responses
from longstraw.objectives.supervised.data import SupervisedData
from longstraw.objectives.supervised.table import SUPERVISED
from longstraw.records.output import append_lines
from longstraw.rewards.conventions import RewardFunction


class Method(Protocol):
    def examples(self, config: LongStrawConfig, source: Any, tokenizer: Any) -> Mapping[str, Any]:
        """The sets to score. Each checkpoint has its own tokenizer and its own length."""
        ...

    def score(
        self, context: RunContext, guard: Guard, examples: Any, names: Mapping[str, str], folder: Path
    ) -> Any: ...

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

    def score(self, context: RunContext, guard: Guard, examples: Any, names: Mapping[str, str], folder: Path) -> Any:
        if not self._is_tried:
            self._is_tried = True
            try_on_made_up_responses(self._data, context.tokenizer, self._terminal)

        def record(lines: Sequence[Mapping[str, Any]]) -> None:
            append_lines(folder / "generations.jsonl", ({**names, **line} for line in lines))

        return score_examples(Generator(context, guard), examples, self._data.scorer, record)

    def summary(self, scores: Any, base: Any) -> dict[str, Any]:
        return summarize(scores, self._data.config.pass_threshold, base)

    def close(self) -> None:
        self._data.scorer.close()


class ByLoss:
    def __init__(self, seed: int, terminal: Terminal) -> None:
        self._seed, self._terminal = seed, terminal

    def examples(self, config: LongStrawConfig, source: Any, tokenizer: Any) -> Mapping[str, Any]:
        return SupervisedData.read(_scored(config), source, tokenizer, self._terminal, {}, self._seed).evals

    def score(self, context: RunContext, guard: Guard, examples: Any, names: Mapping[str, str], folder: Path) -> Any:
        return LossEvaluator(SUPERVISED[context.config.objective](context), guard).loss(examples)

    def summary(self, scores: Any, base: Any) -> dict[str, Any]:
        difference = {"difference": scores["loss"] - base["loss"]} if base else {}
        return {"examples": scores["examples"], "reward": None, **scores, **difference}

    def close(self) -> None:
        """It holds nothing."""


def _scored(config: LongStrawConfig) -> LongStrawConfig:
    return config if config.eval_fraction else config.updated({"train_data": None})
