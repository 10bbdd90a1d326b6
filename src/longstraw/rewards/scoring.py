"""Scoring a group of responses with every reward, and validating what each returns."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.responses import Response, ResponseParser
from longstraw.data.row import Row
from longstraw.errors import UserError, brief
from longstraw.rewards.conventions import Reward, RewardCall, Scores, TrainerState
from longstraw.rewards.event_loop import BackgroundLoop
from longstraw.rewards.time_limit import TimeIsUp, call_within
from longstraw.rewards.user_code import describe_exception


class Scorer:
    """Calls a run's rewards, and sums their scores by `reward_weights`. Close it to stop its event loop."""

    def __init__(self, rewards: Sequence[Reward], config: LongStrawConfig) -> None:
        self.state = TrainerState()  # the trainer keeps it up to date
        self.loop = BackgroundLoop()
        self._config = config
        self._parser: ResponseParser | None = None
        self.rewards = rewards
        if rewards:
            self.set_rewards(rewards)

    @property
    def weights(self) -> list[float]:
        return list(self._config.reward_weights or [1.0] * len(self.rewards))

    def set_rewards(self, rewards: Sequence[Reward]) -> None:
        weights = self._config.reward_weights
        if weights is not None and len(weights) != len(rewards):
            raise UserError(f"There are {len(rewards)} rewards but {len(weights)} reward_weights. Give one each.")
        self.rewards = rewards

    def score(self, row: Row, completion_ids: Sequence[Sequence[int]], tokenizer: Any, prompt_end: str = "") -> Scores:
        """Parse and score a row's responses. `prompt_end` is the end of the prompt's text."""
        if self._parser is None or self._parser.tokenizer is not tokenizer:
            self._parser = ResponseParser(tokenizer, self._config)
        tools = row.template_options.get("tools")
        return self.score_responses(row, [self._parser.parse(ids, prompt_end, tools) for ids in completion_ids])

    def score_responses(
        self, row: Row, responses: Sequence[Response], arguments: Mapping[str, list[Any]] | None = None
    ) -> Scores:
        """`arguments` are further ones for a function in TRL's convention, each with a value for every response."""
        scores = Scores([response.text for response in responses])
        results = []
        for reward in self.rewards:
            shown = responses
            if reward.strips_thinking(self._config.strip_thinking):
                shown = [response.without_thinking() for response in responses]
            try:
                call = RewardCall(row, shown, self.state, scores, arguments or {})
                results.append(call_within(self._config.reward_timeout, partial(reward, call)))
            except TimeIsUp:
                raise self._too_slow(reward, row) from None
            except (Exception, SystemExit) as error:
                raise _failure(reward, row, error) from error
        for reward, result in zip(self.rewards, self._await_all(results, row), strict=True):
            scores.by_function[reward.name] = _validated(result, len(responses), reward, row)
        for values in zip(*scores.by_function.values(), strict=True):
            terms = [weight * value for weight, value in zip(self.weights, values, strict=True) if value is not None]
            scores.totals.append(sum(terms) if terms else None)
        return scores

    def close(self) -> None:
        self.loop.close()

    def _await_all(self, results: list[Any], row: Row) -> list[Any]:
        """Replace each awaitable among the results by its value. They run concurrently, within `reward_timeout`."""
        futures = {}
        for index, result in enumerate(results):
            if inspect.isawaitable(result):
                coroutine = _await_reward(self.rewards[index], row, result)
                futures[index] = self.loop.submit(coroutine)
        if not futures:
            return results
        done, _ = wait(futures.values(), self._config.reward_timeout, FIRST_EXCEPTION)
        unfinished = []
        for index, future in futures.items():
            if future.cancel():
                unfinished.append(self.rewards[index])
        for future in done:
            future.result()  # a failure is why the others are unfinished, so it is raised first
        if unfinished:
            raise self._too_slow(unfinished[0], row)
        values = list(results)
        for index, future in futures.items():
            values[index] = future.result()
        return values

    def _too_slow(self, reward: Reward, row: Row) -> UserError:
        return UserError(
            f"The reward {reward.name} took over {self._config.reward_timeout:g} s on {row.source}. "
            "Mend it, or raise reward_timeout."
        )


def as_score(value: Any, giver: str) -> float | None:
    """Return one score as a float or None, or raise `TypeError`."""
    if value is not None and not _is_finite_number(value):
        raise TypeError(f"{giver} must return a finite number or None, not {brief(value)}")
    return None if value is None else float(value)


async def _await_reward(reward: Reward, row: Row, result: Awaitable[Any]) -> Any:
    try:
        return await result
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        raise _failure(reward, row, error) from error


def _failure(reward: Reward, row: Row, error: BaseException) -> UserError:
    return UserError(f"The reward {reward.name} failed on {row.source}: {describe_exception(error)}")


def _validated(result: Any, count: int, reward: Reward, row: Row) -> list[float | None]:
    """Return a reward's result as `count` floats or None. It may be a list, an array or a tensor."""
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
