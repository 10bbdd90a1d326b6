"""The conventions by which a reward is called: TRL's, verl's, and that of the built-in rewards."""

import copy
import inspect
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from longstraw.data.conversation.responses import Response
from longstraw.data.parsing.columns import look_up, plain_name
from longstraw.data.row import Row
from longstraw.rewards.builtin import BUILTIN_REWARDS, BuiltinReward
from longstraw.rewards.readings import marked_answer
from longstraw.rewards.signatures import accepted_arguments, parameter_names, required_names

RewardFunction = Callable[..., Any]

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
# A function in either convention gets the prompt under any of these names. Those that end in "str" get it as text.
PROMPT_ARGUMENTS = ("prompt", "prompts", "prompt_str", "prompt_strs")
USUAL = "usual"  # the reward that stands for the built-in reward of each row's layout
TOTAL = "reward"  # the name of the total among the names of rewards
BEST_OF = "best_of"  # the column in which the best of `best_of_rewards` is logged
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
    """The scores of one row's responses. None means that a function does not apply to a response."""

    texts: list[str]  # the decoded responses
    by_function: dict[str, list[float | None]] = field(default_factory=dict)
    totals: list[float | None] = field(default_factory=list)  # weighted by `reward_weights`
    logged_metrics: list[tuple[str, float]] = field(default_factory=list)
    logged_columns: dict[str, list[Any]] = field(default_factory=dict)

    def values_of(self, name: str) -> list[Any] | None:
        """Return each response's total, or its value of a reward or of a logged column, or None if there is none."""
        if name == TOTAL:
            return self.totals
        return self.by_function.get(name, self.logged_columns.get(name))


@dataclass(frozen=True)
class RewardCall:
    """One group of responses, as one reward is to see it."""

    row: Row
    responses: Sequence[Response]  # with or without their thinking, as `strip_thinking` says for this reward
    state: TrainerState
    scores: Scores  # receives what the reward logs
    arguments: Mapping[str, list[Any]] = field(default_factory=dict)  # of episodes, such as their `environments`

    @property
    def texts(self) -> list[str]:
        return [response.text for response in self.responses]


@dataclass
class Reward(ABC):
    """One entry of the `reward` setting, behind an interface that hides its calling convention."""

    arguments: ClassVar[tuple[str, ...]] = TRL_ARGUMENTS[:3]  # the main ones of its convention, beside the columns
    scores_each: ClassVar[bool] = False  # it is called for each response, and not for a group
    default_retries: ClassVar[int] = 0
    is_thread_safe: ClassVar[bool] = True  # or else `reward_concurrency` does not apply to it

    name: str  # what metrics and messages call the reward
    setting: str  # the entry as `config.yaml` records it
    code: dict[str, str] = field(default_factory=dict, kw_only=True)  # digests of a user's function, as it was loaded

    @abstractmethod
    def __call__(self, call: RewardCall) -> Any:
        """Return one score for each response, or an awaitable of them."""

    @property
    def is_async(self) -> bool:
        return False

    def may_succeed_after(self, error: BaseException) -> bool:
        """Return whether it is worth calling again."""
        return True

    async def close(self) -> None:  # noqa: B027
        """Close any connections, on the event loop that made them."""

    def check_row(self, row: Row) -> None:  # noqa: B027
        """Raise `BadRow` if it could not score any response to this row."""

    def warnings(self) -> list[str]:
        """Return what the user should know of it before a run."""
        return []

    def strips_thinking(self, setting: str) -> bool:
        """Return whether this value of `strip_thinking` hides the responses' thinking from this reward."""
        return setting == "all"

    def needed_columns(self) -> list[str]:
        """Return the columns that the data must have for this reward."""
        return []

    def builtin_for(self, row: Row) -> BuiltinReward | None:
        """Return the built-in reward that scores this row, if there is one."""
        return None


class Builtin(Reward):
    """The built-in reward that `setting` names. For `usual`, it is the one that each row's layout has."""

    is_thread_safe = False  # math-verify's time limit works only in the main thread

    def __call__(self, call: RewardCall) -> Any:
        builtin = self.builtin_for(call.row)
        if builtin is None:
            return [None] * len(call.texts)
        return builtin(call.texts, [call.row.answer] * len(call.texts), call.row.decimal_mark)

    def strips_thinking(self, setting: str) -> bool:
        return setting != "none"

    def needed_columns(self) -> list[str]:
        return ["answer"]

    def builtin_for(self, row: Row) -> BuiltinReward | None:
        name = row.usual_reward if self.setting == USUAL else self.setting
        return BUILTIN_REWARDS.get(name or "")


@dataclass
class Format(Reward):
    """The `format` reward: 1 if a response matches `format_pattern`, or by default thinks and then answers."""

    pattern: str | None

    def __call__(self, call: RewardCall) -> Any:
        return [float(self._matches(response)) for response in call.responses]

    def _matches(self, response: Response) -> bool:
        has_other_tags = response.reasoning and "think>" not in response.tagged
        if has_other_tags and not self.pattern:
            return bool(response.answer)
        return bool(re.fullmatch(self.pattern or _THOUGHT_THEN_ANSWER, response.tagged, re.DOTALL))

    def strips_thinking(self, setting: str) -> bool:
        return False


@dataclass
class UserFunction(Reward):
    function: RewardFunction

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))


class TrlFunction(UserFunction):
    """A function in TRL's convention. It scores a group, and takes every column as a list."""

    def __call__(self, call: RewardCall) -> Any:
        count = len(call.texts)

        def repeated(value: Any) -> list[Any]:
            """Make fresh copies, so that the function cannot change what another sees or what is trained on."""
            return [copy.deepcopy(value) for _ in range(count)]

        def log_metric(name: str, value: float) -> None:
            call.scores.logged_metrics.append((str(name), float(value)))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if len(values) != count:
                raise ValueError(f"log_extra needs one value for each of the {count} completions")
            call.scores.logged_columns[str(column)] = list(values)

        completions: list[Any]
        if isinstance(call.row.prompt, str) and not call.responses[0].messages:
            completions = list(call.texts)
        else:
            completions = [copy.deepcopy(response.messages or [response.message]) for response in call.responses]
        columns = {name: repeated(value) for name, value in _columns_for(self.function, call.row).items()}
        arguments = {
            **columns,
            "prompts": repeated(call.row.prompt),
            **{name: list(values) for name, values in call.arguments.items()},
            "completions": completions,
            "completion_ids": [list(response.ids) for response in call.responses],
            "trainer_state": copy.copy(call.state),
            "log_metric": log_metric,
            "log_extra": log_extra,
        }
        return self.function(**accepted_arguments(self.function, arguments))

    def needed_columns(self) -> list[str]:
        return [name for name in required_names(self.function) if name not in (*TRL_ARGUMENTS, *PROMPT_ARGUMENTS)]


class VerlFunction(UserFunction):
    """A function in verl's convention. It scores one response.

    It may return a dict, whose `score` counts and whose other entries are logged.
    """

    arguments: ClassVar[tuple[str, ...]] = (*_VERL_ARGUMENTS, "prompt_str")
    scores_each = True

    def __call__(self, call: RewardCall) -> Any:
        columns = _columns_for(self.function, call.row)
        wanted = (*self.needed_columns(), *PROMPT_ARGUMENTS)
        shared = {name: columns[name] for name in wanted if name in columns}
        shared["data_source"] = columns.get("data_source") or call.row.layout
        shared["ground_truth"] = ground_truth(call.row)
        shared["extra_info"] = columns.get("extra_info") or {}
        results = self._call_function([{**copy.deepcopy(shared), "solution_str": text} for text in call.texts])
        if not inspect.isawaitable(results):
            return self._unpack(results, call.scores)

        async def await_results() -> list[Any]:
            return self._unpack(await results, call.scores)

        return await_results()

    def needed_columns(self) -> list[str]:
        return [name for name in required_names(self.function) if name not in (*_VERL_ARGUMENTS, *PROMPT_ARGUMENTS)]

    def _call_function(self, per_response: list[dict[str, Any]]) -> Any:
        """Return one result for each response's arguments, or an awaitable of them."""
        results = [self.function(**accepted_arguments(self.function, arguments)) for arguments in per_response]
        return _gathered(results) if inspect.isawaitable(results[0]) else results

    def _unpack(self, results: Iterable[Any], scores: Scores) -> list[Any]:
        """Return the score in each result. A dict's other entries are logged, and its numbers become metrics."""
        results = list(results)
        for index, result in enumerate(results):
            if not isinstance(result, Mapping):
                continue
            for key, value in result.items():
                if key == "score":
                    continue
                is_number = is_finite_number(value)
                if is_number and hasattr(value, "item"):  # numpy's or torch's
                    value = value.item()
                scores.logged_columns.setdefault(str(key), [None] * len(results))[index] = value
                if is_number:
                    scores.logged_metrics.append((f"rewards/{self.name}/{key}/mean", float(value)))
        return [_verl_score(result) for result in results]


class VerlBatchFunction(VerlFunction):
    """A function for verl's batch manager. It scores a group, and takes each argument as a list with a plural name."""

    arguments = tuple(f"{name}s" for name in VerlFunction.arguments)
    scores_each = False

    def needed_columns(self) -> list[str]:
        given = (*_VERL_ARGUMENTS, *PROMPT_ARGUMENTS)
        return [name for name in required_names(self.function) if name.removesuffix("s") not in given]

    def _call_function(self, per_response: list[dict[str, Any]]) -> Any:
        batched = {}
        for name in per_response[0]:
            parameter = f"{name}s" if name in _VERL_ARGUMENTS else name  # a column keeps its own name
            batched[parameter] = [arguments[name] for arguments in per_response]
        return self.function(**accepted_arguments(self.function, batched))


def from_function(name: str, setting: str, function: RewardFunction) -> Reward:
    """Wrap a user's function in the convention that its parameters, or else its name, point to."""
    parameters = set(parameter_names(function))
    if "solution_strs" in parameters:
        return VerlBatchFunction(name, setting, function)
    if "solution_str" in parameters or (name == VERL_NAME and parameters.isdisjoint(TRL_ARGUMENTS)):
        return VerlFunction(name, setting, function)
    return TrlFunction(name, setting, function)


def ground_truth(row: Row) -> Any:
    """Return a row's `ground_truth` for verl. Of a worked solution in GSM8K's form, verl keeps only the number."""
    explicit = look_up(row.columns, "ground_truth")
    if explicit is not None:
        return explicit
    return marked_answer(row.answer, row.decimal_mark) or row.answer


def _columns_for(function: RewardFunction, row: Row) -> dict[str, Any]:
    """Return a row's columns, and for each parameter the column that it spells in another case, or else the prompt."""
    by_plain_name = {plain_name(name): value for name, value in row.columns.items()}
    aliases = {}
    for name in parameter_names(function):
        if plain_name(name) in by_plain_name:
            aliases[name] = by_plain_name[plain_name(name)]
        elif name in PROMPT_ARGUMENTS:
            aliases[name] = "\n".join(row.texts) if "_str" in name else row.prompt
    return aliases | row.columns


def is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


async def _gathered(awaitables: list[Awaitable[Any]]) -> list[Any]:
    return [await awaitable for awaitable in awaitables]


def _verl_score(result: Any) -> Any:
    if isinstance(result, Mapping):
        return result.get("score", result)
    if isinstance(result, tuple | list) and result:
        return result[0]
    return result
