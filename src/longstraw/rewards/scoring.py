"""Scoring a group of responses with every reward."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, wait
from functools import partial
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.responses import Response, ResponseParser
from longstraw.data.row import Row
from longstraw.errors import UserError, brief
from longstraw.rewards.calling import Job, MainThread, RewardCaller
from longstraw.rewards.conventions import BEST_OF, Reward, RewardCall, Scores, TrainerState, is_finite_number
from longstraw.rewards.event_loop import BackgroundLoop

# Scoring that has begun. The thread that began it calls this once, which waits for the scores.
PendingScores = Callable[[], Scores]

_SECONDS_BETWEEN_CHECKS = 0.2
_SECONDS_TO_CLOSE = 2.0


class Scorer:
    """Calls a run's rewards, and weighs their scores by `reward_weights`. Close it to stop its event loop."""

    def __init__(self, rewards: Sequence[Reward], config: LongStrawConfig) -> None:
        self.state = TrainerState()  # the trainer keeps it up to date
        self.loop = BackgroundLoop()
        self.main_thread = MainThread()
        self._config = config
        self._parser: ResponseParser | None = None
        self._callers: list[RewardCaller] = []
        self._is_closed = False
        if rewards:
            self.set_rewards(rewards)

    @property
    def rewards(self) -> list[Reward]:
        return [caller.reward for caller in self._callers]

    @property
    def weights(self) -> list[float]:
        return list(self._config.reward_weights or [1.0] * len(self.rewards))

    def set_rewards(self, rewards: Sequence[Reward]) -> None:
        weights = self._config.reward_weights
        if weights is not None and len(weights) != len(rewards):
            raise UserError(f"There are {len(rewards)} rewards but {len(weights)} reward_weights. Give one each.")
        names = [reward.name for reward in rewards]
        for name in self._config.best_of_rewards or ():
            if name not in names:
                raise UserError(f"best_of_rewards has {brief(name)}, and the rewards' names are {', '.join(names)}.")
        self._callers = [RewardCaller(reward, self._config, self.loop, self.main_thread) for reward in rewards]

    def start(
        self, row: Row, completion_ids: Sequence[Sequence[int]], tokenizer: Any, prompt_end: str = ""
    ) -> PendingScores:
        """Parse a row's responses, and begin to score them. `prompt_end` is the end of the prompt's text."""
        if self._parser is None or self._parser.tokenizer is not tokenizer:
            self._parser = ResponseParser(tokenizer, self._config)
        tools = row.template_options.get("tools")
        return self.start_responses(row, [self._parser.parse(ids, prompt_end, tools) for ids in completion_ids])

    def start_responses(
        self, row: Row, responses: Sequence[Response], arguments: Mapping[str, list[Any]] | None = None
    ) -> PendingScores:
        """Begin to score. Concurrent rewards run from now on, and the others once the scores are asked for.

        `arguments` are further ones for a function in TRL's convention, each with a value for every response.
        """
        scores = Scores([response.text for response in responses])
        jobs = []
        for caller in self._callers:
            shown = responses
            if caller.reward.strips_thinking(self._config.strip_thinking):
                shown = [response.without_thinking() for response in responses]
            jobs.append(caller.start(RewardCall(row, shown, copy.copy(self.state), scores, arguments or {})))
        return partial(self._finish, scores, jobs)

    def close(self) -> None:
        self._is_closed = True
        closings = [self.loop.submit(reward.close()) for reward in self.rewards if reward.is_async]
        wait(closings, _SECONDS_TO_CLOSE)
        self.loop.close()

    def _finish(self, scores: Scores, jobs_by_reward: list[list[Job]]) -> Scores:
        self._wait([job for jobs in jobs_by_reward for job in jobs])
        count = len(scores.texts)
        for reward, jobs in zip(self.rewards, jobs_by_reward, strict=True):
            values: list[float | None] = []
            for job in jobs:
                part = job.future.result()
                scores.logged_metrics += part.logged_metrics
                for name, column in part.logged_columns.items():
                    whole = scores.logged_columns.setdefault(name, [None] * count)
                    whole[len(values) : len(values) + len(column)] = column
                values += part.totals
            scores.by_function[reward.name] = values
        scores.totals = self._totals(scores)
        return scores

    def _totals(self, scores: Scores) -> list[float | None]:
        """Return each response's weighted sum, and log the best of `best_of_rewards`."""
        weighted = {}
        for weight, (name, values) in zip(self.weights, scores.by_function.items(), strict=True):
            weighted[name] = [None if value is None else weight * value for value in values]
        rivals = [weighted.pop(name) for name in dict.fromkeys(self._config.best_of_rewards or ())]
        terms = list(weighted.values())
        if rivals:
            best = [combined(max, values) for values in zip(*rivals, strict=True)]
            scores.logged_columns[BEST_OF] = best
            scores.logged_metrics += [(f"rewards/{BEST_OF}/mean", value) for value in best if value is not None]
            terms.append(best)
        return [combined(sum, values) for values in zip(*terms, strict=True)]

    def _wait(self, jobs: list[Job]) -> None:
        """Wait for all jobs. The first failure is raised, and cancels the others."""
        try:
            for job in jobs:
                if job.work and self.main_thread.is_current:
                    job.run()
                    job.future.result()
            waiting = {job.future for job in jobs}
            while waiting:
                done, waiting = wait(waiting, _SECONDS_BETWEEN_CHECKS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                for caller in self._callers:
                    caller.require_responsive()
                if waiting and self._is_closed:
                    raise CancelledError
        finally:
            for job in jobs:
                job.future.cancel()


def combined(combine: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    """Combine those of a response's values that apply, or return None if none does."""
    known = [value for value in values if value is not None]
    return combine(known) if known else None


def as_score(value: Any, giver: str) -> float | None:
    """Return one score as a float or None, or raise `TypeError`."""
    if value is not None and not is_finite_number(value):
        raise TypeError(f"{giver} must return a finite number or None, not {brief(value)}")
    return None if value is None else float(value)
