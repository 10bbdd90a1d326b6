"""Calling users' plain and async functions within a time limit, away from the thread that decodes."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from longstraw.rewards.calling import Job, MainThread
from longstraw.rewards.event_loop import BackgroundLoop
from longstraw.rewards.signatures import accepted_arguments, parameter_names


class Caller:
    """Calls plain functions one after another in one thread, as an environment's connections may need. Close it."""

    def __init__(self, loop: BackgroundLoop, seconds: float, main_thread: MainThread | None = None) -> None:
        """With a `main_thread`, that is the one."""
        self._main_thread = main_thread
        self._loop = loop
        self._seconds = seconds
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] | None = None
        self.has_hung = False

    def __call__(self, function: Callable[[], Any]) -> Any:
        """Return the function's result, awaited if need be. Raise `TimeoutError` past the limit."""
        value = self.wait_for(self.start(function))
        return self.wait_for(self.schedule(value)) if inspect.isawaitable(value) else value

    def start(self, function: Callable[[], Any]) -> Future[Any]:
        if self._main_thread:
            job = Job(work=function)
            self._main_thread.hand_over(job)
            self._main_thread.run_jobs()
            return job.future
        if self._jobs is None:
            self._jobs = SimpleQueue()
            # A daemon, so that a function which never returns cannot keep the process alive.
            threading.Thread(target=_work, args=(self._jobs,), name="longstraw-tool", daemon=True).start()
        future: Future[Any] = Future()
        self._jobs.put((function, future))
        return future

    def schedule(self, awaitable: Awaitable[Any]) -> Future[Any]:
        return self._loop.submit(_awaited(awaitable))

    def wait_for(self, future: Future[Any], seconds: float | None = None) -> Any:
        """Return the result of `start` or of `schedule`, within the limit or within `seconds`."""
        if not wait([future], self._seconds if seconds is None else seconds).done:
            self.give_up(future)
            raise TimeoutError(f"It took more than {self._seconds:g} seconds.")
        return future.result()

    def give_up(self, future: Future[Any]) -> None:
        """Cancel an async function. A plain one cannot be stopped, so later calls get another thread."""
        self.has_hung = True
        if not future.cancel():
            self.close()

    def close(self) -> None:
        if self._jobs:
            self._jobs.put(None)
        self._jobs = None


def arguments_for(function: Callable[..., Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a row's columns that a function takes."""
    return accepted_arguments(function, dict(columns)) if parameter_names(function) else {}


def _work(jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]) -> None:
    while job := jobs.get():
        function, future = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(_as_exception(error))


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:  # the first two would end the loop
        raise _as_exception(error) from error


def _as_exception(error: BaseException) -> Exception:
    return error if isinstance(error, Exception) else RuntimeError(f"It raised {error!r}.")
