"""Calling reward functions the way TRL does, and checking what they return."""

import asyncio
import copy
import inspect
import math
import threading
import traceback
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from longstraw.data.rows import Row, Rows
from longstraw.errors import UserError, brief
from longstraw.rewards.builtin import BuiltinReward
from longstraw.rewards.loading import Reward

_OUR_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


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


class Scorer:
    def __init__(self, rewards: Sequence[Reward], weights: Sequence[float] | None) -> None:
        if weights is not None and len(weights) != len(rewards):
            raise UserError(f"There are {len(rewards)} rewards but {len(weights)} reward_weights. Give one each.")
        self.rewards = rewards
        self.weights = list(weights or [1.0] * len(rewards))
        self.state = TrainerState()
        self._loop: asyncio.AbstractEventLoop | None = None

    def check(self, rows: Rows) -> list[str]:
        """Raise if these rows cannot be scored; return warnings."""
        for name in set(rows.columns) & set(_OUR_ARGUMENTS):
            raise UserError(f"{rows.location} has a column '{name}', a name that rewards already use. Rename it.")
        warnings = []
        for reward in self.rewards:
            for name in _required_arguments(reward):
                if name not in (*_OUR_ARGUMENTS, *rows.columns):
                    raise UserError(
                        f"The reward {reward.name} needs '{name}', which is not a column of {rows.location}. A reward "
                        f"is given {', '.join([*_OUR_ARGUMENTS[:3], *rows.columns])} by name, each as a list."
                    )
            if isinstance(reward.function, BuiltinReward):
                warnings += _check_answers(reward.name, reward.function, rows)
        return warnings

    def score(self, row: Row, completion_ids: Sequence[Sequence[int]], tokenizer: Any) -> Scores:
        scores = Scores([tokenizer.decode(ids, skip_special_tokens=True) for ids in completion_ids])
        calls = [
            self._call(reward, row, _arguments(row, completion_ids, scores, self.state)) for reward in self.rewards
        ]
        for reward, result in zip(self.rewards, self._await_all(calls, row), strict=True):
            scores.by_function[reward.name] = _checked(result, len(completion_ids), reward, row)
        for values in zip(*scores.by_function.values(), strict=True):
            terms = [weight * value for weight, value in zip(self.weights, values, strict=True) if value is not None]
            scores.totals.append(sum(terms) if terms else None)
        return scores

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    def _call(self, reward: Reward, row: Row, arguments: dict[str, Any]) -> Any:
        parameters = _parameters(reward)
        if parameters and not any(p.kind is p.VAR_KEYWORD for p in parameters):
            arguments = {p.name: arguments[p.name] for p in parameters if p.name in arguments}
        try:
            return reward.function(**arguments)
        except (Exception, SystemExit) as error:
            raise _failure(reward, row, error) from error

    def _await_all(self, results: list[Any], row: Row) -> list[Any]:
        """Async rewards run together, on one loop for the whole run: their clients may be bound to it."""
        pending = {i: result for i, result in enumerate(results) if inspect.isawaitable(result)}
        if pending and self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=(self._loop,), daemon=True).start()
        futures = {
            i: asyncio.run_coroutine_threadsafe(_await(self.rewards[i], row, result), self._loop)
            for i, result in pending.items()
            if self._loop
        }
        return [futures[i].result() if i in futures else result for i, result in enumerate(results)]


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # cancels what is left, and closes the loop
        loop.run_forever()


async def _await(reward: Reward, row: Row, result: Awaitable[Any]) -> Any:
    try:
        return await result
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        raise _failure(reward, row, error) from error


def _arguments(
    row: Row, completion_ids: Sequence[Sequence[int]], scores: Scores, state: TrainerState
) -> dict[str, Any]:
    """Fresh copies for each function, so that none can change what another sees or what is trained on."""
    count = len(completion_ids)
    chat = not isinstance(row.prompt, str)

    def log_extra(column: str, values: Sequence[Any]) -> None:
        if len(values) != count:
            raise ValueError(f"log_extra needs one value for each of the {count} completions")
        scores.logged_columns[str(column)] = list(values)

    return {
        **{name: [copy.deepcopy(value) for _ in range(count)] for name, value in row.columns.items()},
        "prompts": [copy.deepcopy(row.prompt) for _ in range(count)],
        "completions": [[{"role": "assistant", "content": text}] if chat else text for text in scores.texts],
        "completion_ids": [list(ids) for ids in completion_ids],
        "trainer_state": copy.copy(state),
        "log_metric": lambda name, value: scores.logged_metrics.append((str(name), float(value))),
        "log_extra": log_extra,
    }


def _parameters(reward: Reward) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(reward.function).parameters.values())
    except (TypeError, ValueError):  # a compiled function may have no signature
        return []


def _required_arguments(reward: Reward) -> list[str]:
    named = (p for p in _parameters(reward) if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
    return [p.name for p in named if p.default is p.empty]


def _check_answers(name: str, reward: BuiltinReward, rows: Rows) -> list[str]:
    hopeless = []
    for row in rows:
        try:
            if not reward.targets(row.columns["answer"]):
                hopeless.append(f"{row.source}: {brief(row.columns['answer'])}")
        except ValueError as error:
            raise UserError(f"{row.source}: for the reward {name}, {error}.") from None
    if not hopeless:
        return []
    need = (
        "a letter from A to J" if name == "choice" else "more than punctuation and articles (for letters, use choice)"
    )
    return [
        f"{name} can never score {len(hopeless):,} of {len(rows):,} rows: it needs an answer that is {need}. "
        f"The first is {hopeless[0]}."
    ]


def _failure(reward: Reward, row: Row, error: BaseException) -> UserError:
    frames = traceback.extract_tb(error.__traceback__)[1:]  # the first is our own call
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return UserError(f"The reward {reward.name} failed on {row.source}: {type(error).__name__}: {error}{place}")


def _checked(result: Any, count: int, reward: Reward, row: Row) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != count:
        raise UserError(
            f"The reward {reward.name} returned {brief(result)} for {row.source}. "
            f"It must return a list with one score for each of the {count} completions."
        )
    for value in values:
        if value is not None and not _is_finite_number(value):
            raise UserError(
                f"The reward {reward.name} returned {brief(value)} for {row.source}. "
                "A score must be a finite number, or None where the function does not apply."
            )
    return [None if value is None else float(value) for value in values]


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
