"""A run's servers. A request goes to its own server if that is well, and is tried again until all have stayed away."""

import asyncio
import resource
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from longstraw.config.settings import LongStrawConfig
from longstraw.data.trajectory import Trajectory
from longstraw.errors import UserError
from longstraw.rewards.event_loop import BackgroundLoop
from longstraw.rollouts.vllm.protocol import Completion, FaultyReply
from longstraw.rollouts.vllm.server import Published, Server
from longstraw.rollouts.vllm.sharing import SharedWork
from longstraw.web import HttpError, back_off

T = TypeVar("T")

_MOST_FAULTY_REPLIES = 4  # to one request
_SECONDS_TO_AVOID = 30.0  # a server that gave no reply, while there are others
_SECONDS_TO_DROP = 1.0
_MOST_SOCKETS = 2**16
_MOST_WAIT_SECONDS = 5.0  # unless the server asks for more, so that one that is back is soon used


class ServersAway(UserError):
    """No server that could have taken a request has answered it for `vllm_server_timeout`."""


class ServerPool:
    """Any thread may use it. Close it when done."""

    def __init__(self, config: LongStrawConfig, vocabulary: int, warn: Callable[[str], None]) -> None:
        self.servers = [Server(url, config, vocabulary) for url in config.vllm_server_base_url or ()]
        self._config = config
        self._warn = warn
        self._loop = BackgroundLoop()
        self._takes_samples = True
        self._is_closed = False
        self._last_success = 0.0
        self._failed_at: dict[Server, float] = {}  # of those whose last request failed
        self._gives_raw: dict[Server, bool] = {}
        self._shared = SharedWork()
        _allow_many_sockets()

    def sample(
        self, completion: Completion, weights: Published, home: int, only_there: bool = False
    ) -> Future[list[Trajectory]]:
        """Begin to sample, at the server of the number `home` if that is well, so that its prefix cache is used."""

        async def attempt(server: Server) -> list[Trajectory]:
            if server not in self._gives_raw:
                await self._shared(server.url, partial(self._introduce, server, weights))
            trajectories = await server.complete(completion, weights)
            for trajectory in trajectories:
                trajectory.weights_version = weights.version
                trajectory.server, trajectory.has_raw_logprobs = self.servers.index(server), self._gives_raw[server]
            return trajectories

        if not self._takes_samples:
            raise CancelledError
        home %= len(self.servers)
        return self.submit(self.retrying(attempt, self.servers[home:] + self.servers[:home], only_there))

    def unload(self, weights: Published) -> Future[Any]:
        async def on_all() -> None:
            await asyncio.gather(*(server.unload(weights.name) for server in self.servers if weights.is_adapter))

        return self.submit(on_all())

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if self._is_closed:
            coroutine.close()
            raise CancelledError
        return self._loop.submit(coroutine)

    async def retrying(self, attempt: Callable[[Server], Awaitable[T]], servers: list[Server], only_first: bool) -> T:
        """Try the first of `servers` that is well. Give up once none has answered for `vllm_server_timeout`."""
        candidates = servers[:1] if only_first else servers
        server = candidates[0]
        faulty_replies = 0
        first_failure: float | None = None

        def gives_up(state: RetryCallState) -> bool:
            nonlocal first_failure
            error = state.outcome.exception() if state.outcome else None
            is_only_busy = isinstance(error, HttpError) and error.status in (429, 503) and server.requests_under_way
            if first_failure is None or is_only_busy:
                first_failure = time.monotonic()
            seconds = time.monotonic() - (first_failure if only_first else max(first_failure, self._last_success))
            has_tried_all = state.attempt_number >= len(candidates)
            return faulty_replies >= _MOST_FAULTY_REPLIES or (has_tried_all and seconds >= self._seconds)

        retrying = AsyncRetrying(
            stop=gives_up, wait=_wait, retry=retry_if_exception_type((HttpError, FaultyReply)), reraise=True
        )
        try:
            async for each_try in retrying:
                with each_try:
                    server = min(candidates, key=self._recent_failure)
                    try:
                        result = await attempt(server)
                    except (HttpError, FaultyReply) as error:
                        faulty_replies += isinstance(error, FaultyReply)
                        self._note_failure(server, error)
                        raise
        except FaultyReply as error:
            raise UserError(f"{server.url} cannot be trained from: its reply {error}.") from None
        except HttpError as error:
            waited = f" That has lasted {self._seconds:g} s, which is vllm_server_timeout." if self._seconds else ""
            raise ServersAway(f"{error}.{waited}") from None
        self._failed_at.pop(server, None)
        self._last_success = time.monotonic()
        return result

    def cancel_requests(self) -> None:
        """Give up all requests, and leave the servers a moment to drop them."""

        async def cancel() -> None:
            were_sampling = any(server.requests_under_way for server in self.servers)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.sleep(_SECONDS_TO_DROP if were_sampling else 0)

        self._takes_samples = False
        self._loop.submit(cancel()).result()

    def close(self) -> None:
        async def close_all() -> None:
            await asyncio.gather(*(server.close() for server in self.servers))

        self.cancel_requests()
        self._is_closed = True
        self._loop.submit(close_all()).result()
        self._loop.close()

    @property
    def _seconds(self) -> float:
        return self._config.vllm_server_timeout

    async def _introduce(self, server: Server, weights: Published) -> None:
        """Find out what its log-probabilities are of, and unload the adapters that this run left when it was killed."""
        of_this_run, of_this_start = (weights.name.rsplit("-", parts)[0] + "-" for parts in (2, 1))
        for name in (await server.describe()).adapters:
            if name.startswith(of_this_run) and not name.startswith(of_this_start):
                await server.unload(name)
        gives_raw = self._config.temperature != 1 and await server.gives_raw_logprobs()
        if set(self._gives_raw.values()) - {gives_raw}:
            raise UserError(f"{server.url} has another --logprobs-mode than the other servers. Give all the same.")
        if gives_raw and not self._gives_raw:
            self._warn(
                "The servers' log-probabilities are from before the temperature, so the importance weights are "
                "approximate. For exact ones, start them with --logprobs-mode processed_logprobs."
            )
        self._gives_raw[server] = gives_raw

    def _recent_failure(self, server: Server) -> float:
        failed_at = self._failed_at.get(server, 0.0)
        return failed_at if time.monotonic() - failed_at < _SECONDS_TO_AVOID else 0.0

    def _note_failure(self, server: Server, error: Exception) -> None:
        if server not in self._failed_at and self._seconds:
            problem = f"The reply of {server.url} {error}" if isinstance(error, FaultyReply) else str(error)
            self._warn(f"{problem}. Trying again.")
        self._failed_at[server] = time.monotonic()


def _allow_many_sockets() -> None:
    """Raise the limit on open files, which is often 1,024, as far as is allowed. Each request has a connection."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_SOCKETS if hard == resource.RLIM_INFINITY else min(_MOST_SOCKETS, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _wait(state: RetryCallState) -> float:
    return back_off(state, _MOST_WAIT_SECONDS)
