"""Calling one reward: within a time limit, again after a failure, and so many calls at once."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from tenacity import AsyncRetrying, Retrying, retry_if_exception, stop_after_attempt

from longstraw.config.settings import LongStrawConfig
from longstraw.data.row import Row
from longstraw.errors import UserError, brief
from longstraw.rewards.conventions import Reward, RewardCall, Scores, is_finite_number
from longstraw.rewards.event_loop import BackgroundLoop
from longstraw.rewards.time_limit import TimeIsUp, call_within, start_in_thread
from longstraw.rewards.user_code import describe_exception
from longstraw.web import back_off

_ASYNC_CONCURRENCY = 64
_GRACE_SECONDS = 1.0  # after its time limit, a call that has not been cancelled must be blocking the event loop


@dataclass(frozen=True)
class Job:
    """One call of a user's function. A reward's result is a `Scores` whose totals are that reward's own values."""

    future: Future[Any] = field(default_factory=Future)
    work: Callable[[], Any] | None = None  # what the main thread has yet to do for it

    def run(self) -> None:
        """Do the work, unless there is none or it has been done or cancelled."""
        if self.work and not self.future.done() and self.future.set_running_or_notify_cancel():
            try:
                self.future.set_result(self.work())
            except Exception as error:
                self.future.set_exception(error)


class MainThread:
    """The thread that made this object. Plain functions run there, as many set alarms, which no other thread can."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._jobs: SimpleQueue[Job] = SimpleQueue()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def hand_over(self, job: Job) -> None:
        self._jobs.put(job)

    def run_jobs(self) -> None:
        """Run all that has been handed over, if this is the main thread."""
        while self.is_current and (job := self.next_job()):
            job.run()

    def next_job(self, seconds: float = 0) -> Job | None:
        """Return a job that another thread has handed over, after waiting at most so long for one."""
        try:
            return self._jobs.get(timeout=seconds)
        except Empty:
            return None


class RewardCaller:
    """Starts the calls of one reward, from any thread. Each failure of theirs is a `UserError`."""

    def __init__(self, reward: Reward, config: LongStrawConfig, loop: BackgroundLoop, main_thread: MainThread) -> None:
        self.reward = reward
        self._loop = loop
        self._main_thread = main_thread
        self._seconds = config.reward_timeout
        self._retries = reward.default_retries if config.reward_retries is None else config.reward_retries
        concurrency = config.reward_concurrency or (_ASYNC_CONCURRENCY if reward.is_async else 1)
        self._is_concurrent = reward.is_async or (concurrency > 1 and reward.is_thread_safe)
        self._slots = asyncio.Semaphore(concurrency)
        self._running: dict[object, tuple[float, Row]] = {}  # when each try on the event loop began

    def start(self, call: RewardCall) -> list[Job]:
        """Return a job for the group, or one for each response. If this is the main thread, it must run them."""
        calls = [call]
        if self.reward.scores_each:
            calls = [replace(call, responses=[response]) for response in call.responses]
        if self._is_concurrent:
            return [Job(self._loop.submit(self._call_on_loop(each))) for each in calls]
        jobs = [Job(work=partial(self._call_here, each)) for each in calls]
        if not self._main_thread.is_current:
            for job in jobs:
                self._main_thread.hand_over(job)
        return jobs

    def require_responsive(self) -> None:
        for began, row in list(self._running.values()):
            if time.monotonic() - began > self._seconds + _GRACE_SECONDS:
                raise self._failure(row, TimeIsUp(), tries=1)

    def _call_here(self, call: RewardCall) -> Scores:
        retrying = Retrying(**self._retry_rules())
        try:
            value, logged = retrying(self._try_here, call)
        except (Exception, SystemExit, TimeIsUp) as error:
            raise self._failure(call.row, error, retrying.statistics["attempt_number"]) from error
        return self._result(call, value, logged, retrying.statistics["attempt_number"])

    def _try_here(self, call: RewardCall) -> tuple[Any, Scores]:
        call = replace(call, scores=Scores(call.texts))  # what a failed try has logged is dropped

        def finish() -> Any:
            value = self.reward(call)
            return self._loop.submit(_awaited(value)).result() if inspect.isawaitable(value) else value

        return call_within(self._seconds, finish), call.scores

    async def _call_on_loop(self, call: RewardCall) -> Scores:
        retrying = AsyncRetrying(**self._retry_rules())
        async with self._slots:  # held between tries too, so that a server which is too busy gets fewer requests
            try:
                outcome: tuple[Any, Scores] = await retrying(self._try_on_loop, call)
            except (Exception, TimeIsUp) as error:
                raise self._failure(call.row, error, retrying.statistics["attempt_number"]) from error
        return self._result(call, *outcome, retrying.statistics["attempt_number"])

    async def _try_on_loop(self, call: RewardCall) -> tuple[Any, Scores]:
        call = replace(call, scores=Scores(call.texts))
        self._running[id(call)] = (time.monotonic(), call.row)
        try:
            async with asyncio.timeout(self._seconds) as limit:
                if self.reward.is_async:
                    value = self.reward(call)
                else:
                    value = await _awaited(asyncio.wrap_future(start_in_thread(partial(self.reward, call))))
                return await _awaited(value) if inspect.isawaitable(value) else value, call.scores
        except TimeoutError:
            if limit.expired():
                raise TimeIsUp from None
            raise
        finally:
            del self._running[id(call)]

    def _retry_rules(self) -> dict[str, Any]:
        def is_worth_retrying(error: BaseException) -> bool:
            return isinstance(error, Exception | TimeIsUp) and self.reward.may_succeed_after(error)

        stop = stop_after_attempt(1 + self._retries)
        return {"stop": stop, "wait": back_off, "retry": retry_if_exception(is_worth_retrying), "reraise": True}

    def _result(self, call: RewardCall, value: Any, logged: Scores, tries: int) -> Scores:
        logged.totals = _validated(value, len(call.responses), self.reward, call.row)
        if self._retries:
            logged.logged_metrics.append((f"rewards/{self.reward.name}/retries", tries - 1))
        return logged

    def _failure(self, row: Row, error: BaseException, tries: int) -> UserError:
        subject = f"The reward {self.reward.name}"
        where = row.source if tries == 1 else f"{row.source}, in the last of {tries} tries"
        if isinstance(error, TimeIsUp):
            return UserError(f"{subject} took over {self._seconds:g} s on {where}. Mend it, or raise reward_timeout.")
        if isinstance(error, _Escaped):
            error = error.__cause__ or error
        return UserError(f"{subject} failed on {where}: {describe_exception(error)}")


class _Escaped(Exception):
    """Stands for its cause, which would have ended the event loop or passed for a cancellation."""


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise _Escaped from error


def _validated(result: Any, count: int, reward: Reward, row: Row) -> list[float | None]:
    """Return a reward's result as `count` floats or None. It may be a list, an array or a tensor."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != count:
        raise UserError(
            f"The reward {reward.name} returned {brief(result)} for {row.source}. "
            f"It must return a list with one score for each of the {count} completions."
        )
    for value in values:
        if value is not None and not is_finite_number(value):
            raise UserError(
                f"The reward {reward.name} returned {brief(value)} for {row.source}. "
                "A score must be a finite number, or None where the function does not apply."
            )
    return [None if value is None else float(value) for value in values]
