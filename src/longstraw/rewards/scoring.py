"""Scoring a group with every reward, and checking what each returns."""

import asyncio
import inspect
import math
import threading
import traceback
from collections.abc import Awaitable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from pathlib import Path
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.row import Row
from longstraw.errors import UserError, brief
from longstraw.rewards.conventions import Call, Format, Reward, Scores, TrainerState
from longstraw.rewards.thinking import with_marks, without_thinking


class Scorer:
    def __init__(self, rewards: Sequence[Reward], config: LongStrawConfig) -> None:
        weights = config.reward_weights
        if weights is not None and len(weights) != len(rewards):
            raise UserError(f"There are {len(rewards)} rewards but {len(weights)} reward_weights. Give one each.")
        self.rewards, self.weights, self._config = rewards, list(weights or [1.0] * len(rewards)), config
        self.state = TrainerState()
        self._loop: asyncio.AbstractEventLoop | None = None

    def score(
        self, row: Row, completion_ids: Sequence[Sequence[int]], tokenizer: Any, opens_thought: bool = False
    ) -> Scores:
        texts = [tokenizer.decode(ids, skip_special_tokens=True) for ids in completion_ids]
        answers = [without_thinking(ids, tokenizer, opens_thought) for ids in completion_ids]
        marked = [with_marks(ids, tokenizer) for ids in completion_ids]
        return self.score_texts(row, completion_ids, texts, answers, marked)

    def score_texts(
        self, row: Row, completion_ids: Sequence[Sequence[int]], texts: list[str], answers: list[str], marked: list[str]
    ) -> Scores:
        """`answers` are the `texts` without their thinking, and `marked` the same with its marks."""
        scores, results = Scores(texts), []
        for reward in self.rewards:
            whole = marked if isinstance(reward, Format) else texts
            shown = answers if reward.strips_thinking(self._config.strip_thinking) else whole
            try:
                results.append(reward(Call(row, shown, completion_ids, self.state, scores)))
            except (Exception, SystemExit) as error:
                raise _failure(reward, row, error) from error
        for reward, result in zip(self.rewards, self._await_all(results, row), strict=True):
            scores.by_function[reward.name] = _checked(result, len(texts), reward, row)
        for values in zip(*scores.by_function.values(), strict=True):
            terms = [weight * value for weight, value in zip(self.weights, values, strict=True) if value is not None]
            scores.totals.append(sum(terms) if terms else None)
        return scores

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    def _await_all(self, results: list[Any], row: Row) -> list[Any]:
        """Async rewards run together, on one loop for the whole run: their clients may be bound to it."""
        pending = {i: result for i, result in enumerate(results) if inspect.isawaitable(result)}
        if not pending:
            return results
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=(self._loop,), daemon=True).start()
        futures = {
            i: asyncio.run_coroutine_threadsafe(_await(self.rewards[i], row, result), self._loop)
            for i, result in pending.items()
        }
        done, _ = wait(futures.values(), self._config.reward_timeout, FIRST_EXCEPTION)
        late = [self.rewards[i].name for i, future in futures.items() if future.cancel()]
        for future in done:
            future.result()
        if late:
            raise UserError(
                f"The reward {late[0]} took over {self._config.reward_timeout:g} s on {row.source}. "
                "Mend it, or raise reward_timeout."
            )
        return [futures[i].result() if i in futures else result for i, result in enumerate(results)]


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # cancels what is left, and closes the loop
        loop.run_forever()


async def _await(reward: Reward, row: Row, result: Awaitable[Any]) -> Any:
    try:
        return await result
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        raise _failure(reward, row, error) from error


def _failure(reward: Reward, row: Row, error: BaseException) -> UserError:
    ours = (str(Path(__file__).parent), str(Path(asyncio.__file__).parent))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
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
