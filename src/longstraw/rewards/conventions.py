"""The ways in which a reward is called: TRL's, verl's, and the built-in ones'."""

import asyncio
import copy
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from longstraw.data.parsing.columns import look_up, plain_name
from longstraw.data.parsing.layouts import ends_in_number
from longstraw.data.row import Row
from longstraw.rewards.builtin import BUILTIN_REWARDS, BuiltinReward

RewardFunction = Callable[..., Any]

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
USUAL = "usual"
VERL_NAME = "compute_score"
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_THOUGHT_THEN_ANSWER = r"(?:\s*+<think>)?(?:(?!</?think>).)+</think>\s*(?=\S)(?:(?!</?think>).)+"


@dataclass
class TrainerState:
    """The fields of transformers' `TrainerState` that reward functions read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


@dataclass
class Scores:
    """The scores of one row's responses. None means that a function does not apply."""

    texts: list[str]
    by_function: dict[str, list[float | None]] = field(default_factory=dict)
    totals: list[float | None] = field(default_factory=list)
    logged_metrics: list[tuple[str, float]] = field(default_factory=list)
    logged_columns: dict[str, list[Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    """One group, as one reward is to see it."""

    row: Row
    texts: list[str]
    completion_ids: Sequence[Sequence[int]]
    state: TrainerState
    scores: Scores  # takes what the reward logs


@dataclass
class Reward(ABC):
    name: str  # in metrics and messages
    setting: str  # as `config.yaml` records it

    @abstractmethod
    def __call__(self, call: Call) -> Any:
        """One score for each response, or an awaitable of them."""

    def strips_thinking(self, setting: str) -> bool:
        return setting == "all"

    def needed_columns(self) -> list[str]:
        return []

    def builtin_for(self, row: Row) -> BuiltinReward | None:
        return None


class Builtin(Reward):
    """The one of its name, or for `usual`, the one that each row's layout has."""

    def __call__(self, call: Call) -> Any:
        builtin = self.builtin_for(call.row)
        return builtin(call.texts, [call.row.answer] * len(call.texts)) if builtin else [None] * len(call.texts)

    def strips_thinking(self, setting: str) -> bool:
        return setting != "none"

    def needed_columns(self) -> list[str]:
        return ["answer"]

    def builtin_for(self, row: Row) -> BuiltinReward | None:
        return BUILTIN_REWARDS.get(row.usual_reward or "" if self.setting == USUAL else self.setting)


@dataclass
class Format(Reward):
    pattern: str | None

    def __call__(self, call: Call) -> Any:
        return [float(bool(re.fullmatch(self.pattern or _THOUGHT_THEN_ANSWER, text, re.DOTALL))) for text in call.texts]

    def strips_thinking(self, setting: str) -> bool:
        return False


@dataclass
class TrlFunction(Reward):
    function: RewardFunction

    def __call__(self, call: Call) -> Any:
        """It gets fresh copies, so that it cannot change what another sees or what is trained on."""
        row, scores, count = call.row, call.scores, len(call.texts)

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if len(values) != count:
                raise ValueError(f"log_extra needs one value for each of the {count} completions")
            scores.logged_columns[str(column)] = list(values)

        is_chat = not isinstance(row.prompt, str)
        arguments = {
            **{
                name: [copy.deepcopy(value) for _ in range(count)]
                for name, value in _columns(self.function, row).items()
            },
            "prompts": [copy.deepcopy(row.prompt) for _ in range(count)],
            "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in call.texts],
            "completion_ids": [list(ids) for ids in call.completion_ids],
            "trainer_state": copy.copy(call.state),
            "log_metric": lambda name, value: scores.logged_metrics.append((str(name), float(value))),
            "log_extra": log_extra,
        }
        return self.function(**_accepted(self.function, arguments))

    def needed_columns(self) -> list[str]:
        return [name for name in _required(self.function) if name not in TRL_ARGUMENTS]


@dataclass
class VerlFunction(Reward):
    """It scores one response. It may return a dict, whose `score` counts and whose other entries are logged."""

    function: RewardFunction

    def __call__(self, call: Call) -> Any:
        columns = _columns(self.function, call.row)
        shared = {
            **{name: columns[name] for name in self.needed_columns() if name in columns},
            "data_source": columns.get("data_source") or call.row.layout,
            "ground_truth": ground_truth(call.row),
            "extra_info": columns.get("extra_info") or {},
        }
        results = self._results([{**copy.deepcopy(shared), "solution_str": text} for text in call.texts])

        async def together() -> list[Any]:
            return self._scores(await asyncio.gather(*results), call.scores)

        return together() if inspect.isawaitable(results[0]) else self._scores(results, call.scores)

    def needed_columns(self) -> list[str]:
        return [name for name in _required(self.function) if name not in _VERL_ARGUMENTS]

    def _results(self, each: list[dict[str, Any]]) -> list[Any]:
        return [self.function(**_accepted(self.function, arguments)) for arguments in each]

    def _scores(self, results: list[Any], scores: Scores) -> list[Any]:
        records = [result if isinstance(result, Mapping) else {} for result in results]
        for name in dict.fromkeys(name for record in records for name in record if name != "score"):
            scores.logged_columns[str(name)] = [record.get(name) for record in records]
        return [_verl_score(result) for result in results]


class VerlBatchFunction(VerlFunction):
    """It scores a group, and takes each argument as a list, under the plural of its name."""

    def needed_columns(self) -> list[str]:
        return [name for name in _required(self.function) if name.removesuffix("s") not in _VERL_ARGUMENTS]

    def _results(self, each: list[dict[str, Any]]) -> list[Any]:
        lists = {name + "s" * (name in _VERL_ARGUMENTS): [one[name] for one in each] for name in each[0]}
        return list(self.function(**_accepted(self.function, lists)))


def from_function(name: str, setting: str, function: RewardFunction) -> Reward:
    names = {parameter.name for parameter in _parameters(function)}
    if "solution_strs" in names:
        return VerlBatchFunction(name, setting, function)
    is_verl = "solution_str" in names or (name == VERL_NAME and names.isdisjoint(TRL_ARGUMENTS))
    return (VerlFunction if is_verl else TrlFunction)(name, setting, function)


def ground_truth(row: Row) -> Any:
    """Of a worked solution in GSM8K's form, verl keeps the number alone."""
    if (own := look_up(row.columns, "ground_truth")) is not None:
        return own
    return row.answer.rpartition("####")[2].strip().replace(",", "") if ends_in_number(row.answer) else row.answer


def _columns(function: RewardFunction, row: Row) -> dict[str, Any]:
    """A parameter finds its column in any letter case."""
    plain = {plain_name(name): value for name, value in row.columns.items()}
    names = (parameter.name for parameter in _parameters(function))
    return {name: plain[plain_name(name)] for name in names if plain_name(name) in plain} | row.columns


def _verl_score(result: Any) -> Any:
    if isinstance(result, Mapping):
        return result.get("score", result)
    return result[0] if isinstance(result, tuple | list) and result else result


def _parameters(function: RewardFunction) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # a compiled function may have no signature
        return []


def _accepted(function: RewardFunction, arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = _parameters(function)
    if not parameters or any(p.kind is p.VAR_KEYWORD for p in parameters):
        return arguments
    return {p.name: arguments[p.name] for p in parameters if p.name in arguments}


def _required(function: RewardFunction) -> list[str]:
    named = (p for p in _parameters(function) if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
    return [p.name for p in named if p.default is p.empty]
