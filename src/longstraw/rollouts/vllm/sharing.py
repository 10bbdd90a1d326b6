"""One try at a time of work that many requests wait for."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class SharedWork:
    """Callers that come while the work is under way share its outcome, so a dead server costs one timeout in all."""

    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def __call__(self, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if name not in self._tasks:
            self._tasks[name] = asyncio.create_task(work())
            self._tasks[name].add_done_callback(lambda task: self._forget(name, task))
        await asyncio.shield(self._tasks[name])

    def _forget(self, name: str, task: asyncio.Task[None]) -> None:
        del self._tasks[name]
        if not task.cancelled():
            task.exception()  # all callers may have left, and asyncio would then log it
