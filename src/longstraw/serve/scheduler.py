"""The server's decoding loop. Calls with the same weights and sampling settings decode in one continuous batch."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from queue import Empty, SimpleQueue

from longstraw.budget.guard import Guard
from longstraw.context import RunContext
from longstraw.data.trajectory import Trajectory
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.episodes.sampler import Call, CallSampler
from longstraw.engine.span import no_progress
from longstraw.errors import UserError, brief
from longstraw.serve.prefix_cache import PrefixCache
from longstraw.serve.weights import Adapter, ServedWeights

_GATHERING_SECONDS = 0.01  # after the first request to an idle server, for those that were sent with it
_IDLE_SECONDS = 0.5


@dataclass(frozen=True)
class Mode:
    """What all calls of a batch have in common."""

    adapter: Adapter | None  # None is the served model itself
    sampling: Sampling


@dataclass(eq=False)
class Job:
    """One response to draw. Cancel its future to give it up."""

    mode: Mode
    call: Call
    future: Future[Trajectory] = field(default_factory=Future)


@dataclass(eq=False)
class _Command:
    """Work that waits for all earlier jobs, and for which all later ones wait."""

    work: Callable[[], None]
    future: Future[None] = field(default_factory=Future)


class Scheduler:
    """Any thread may submit to it. One thread runs it, and alone touches the model."""

    def __init__(self, context: RunContext, guard: Guard, weights: ServedWeights, cached_tokens: int) -> None:
        self._context = context
        self._guard = guard
        self._weights = weights
        self._cache = PrefixCache(context, cached_tokens)
        self._inbox: SimpleQueue[list[Job] | list[_Command]] = SimpleQueue()
        self._queue: deque[Job | _Command] = deque()
        self._running: dict[Call, Job] = {}
        self._requeued: list[Job] = []  # those that ran when memory last ran out
        self._mode: Mode | None = None
        self._sampler: CallSampler | None = None
        self._is_stopped = False

    def submit(self, jobs: list[Job]) -> None:
        self._inbox.put(jobs)

    def with_empty_cache(self, change: Callable[[ServedWeights], None]) -> Future[None]:
        """Change the weights between two batches. Pages belong to one version of them, so all are dropped."""
        command = _Command(partial(self._change_weights, change))
        self._inbox.put([command])
        return command.future

    def run(self) -> None:
        """Serve until `stop` is called, or until an exception that is no fault of a request."""
        try:
            while not self._is_stopped:
                if not self._receive(_IDLE_SECONDS) and not self._queue:
                    continue
                time.sleep(_GATHERING_SECONDS)
                try:
                    self._guard.retry_on_oom(self._context, self._work, undo=self._requeue)
                except UserError as error:
                    self._fail_running(error)
        finally:
            self._drop_pages()

    def stop(self) -> None:
        self._is_stopped = True
        self._inbox.put(list[Job]())

    def _work(self) -> None:
        while not self._is_stopped and (self._receive(0) or self._queue or self._running):
            self._drop_cancelled()
            self._admit()
            if self._running:
                assert self._sampler is not None
                for call in self._sampler.step():
                    self._sampler.end_episode(call.episode, trains=False)
                    future = self._running.pop(call).future
                    if future.set_running_or_notify_cancel():
                        future.set_result(call.response)
            self._context.counts.restart()

    def _receive(self, seconds: float) -> bool:
        """Move what has been submitted into the queue, waiting at most so long. Return whether there was any."""
        before = len(self._queue)
        with suppress(Empty):
            self._queue += self._inbox.get(timeout=seconds)
            while True:
                self._queue += self._inbox.get_nowait()
        return len(self._queue) > before

    def _admit(self) -> None:
        """Start the oldest jobs. A running batch takes only those at the queue's head, so that no mode starves."""
        while self._queue and not self._running and isinstance(command := self._queue[0], _Command):
            self._queue.popleft()
            self._do(command)
        waiting = takewhile(lambda item: isinstance(item, Job), self._queue)
        room = self._context.sizes.sample_batch_size - len(self._running)
        admitted: list[Job] = []
        mode = self._mode if self._running else None
        for job in waiting:
            assert isinstance(job, Job)
            mode = mode or job.mode
            if len(admitted) == room or (self._running and job.mode != mode):
                break
            if job.mode == mode and not job.future.done():
                admitted.append(job)
        if admitted:
            self._start(admitted)

    def _start(self, jobs: list[Job]) -> None:
        """Start as many of these jobs as the cache has room for. If none is running, that is at least one."""
        is_idle = not self._running
        if is_idle:
            self._running[jobs[0].call] = jobs[0]  # so that it is the one to fail if its weights do
            self._queue.remove(jobs[0])
            self._enter(jobs[0].mode)
        jobs = jobs[: self._cache.count_fitting([job.call.prompt for job in jobs], may_evict=is_idle)]
        if not jobs:
            return
        prompts = [job.call.prompt for job in jobs]
        for job in jobs:
            if job.call not in self._running:
                self._queue.remove(job)
                self._running[job.call] = job
        if is_idle and self._cache.lacks_room_for(prompts):
            self._close_sampler()
            self._cache.evict_for(prompts)
        self._sampler = self._sampler or self._new_sampler(jobs[0].mode)
        self._sampler.read_openings(prompts)
        self._cache.note_used(prompts)
        for job in jobs:
            self._sampler.submit(job.call)

    def _enter(self, mode: Mode) -> None:
        adapter = mode.adapter or self._weights.own
        if adapter is not self._weights.active:
            self._change_weights(lambda weights: weights.activate(adapter))
        elif mode != self._mode:
            self._close_sampler()
        self._mode = mode

    def _new_sampler(self, mode: Mode) -> CallSampler:
        slots, row_tokens = self._context.sizes.sample_batch_size, self._context.config.max_completion_length
        return CallSampler(self._cache.index, mode.sampling, slots, row_tokens, no_progress)

    def _do(self, command: _Command) -> None:
        if command.future.set_running_or_notify_cancel():
            try:
                command.work()
                command.future.set_result(None)
            except UserError as error:
                command.future.set_exception(error)
            except Exception as error:  # such as running out of memory
                command.future.set_exception(UserError(f"The weights could not be changed: {brief(error, 300)}"))
                raise

    def _change_weights(self, change: Callable[[ServedWeights], None]) -> None:
        self._drop_pages()
        try:
            change(self._weights)
        finally:
            self._context.model = self._weights.model

    def _drop_cancelled(self) -> None:
        while self._queue and self._queue[0].future.done():
            self._queue.popleft()
        for call in [call for call, job in self._running.items() if job.future.cancelled()]:
            assert self._sampler is not None
            self._sampler.end_episode(call.episode, trains=False)
            del self._running[call]

    def _requeue(self) -> None:
        """Have the running jobs begin again, as memory has run out."""
        self._drop_pages()
        self._requeued = list(self._running.values())
        self._running.clear()
        for job in self._requeued:
            job.call.response = Trajectory(truncated=True)
        self._queue.extendleft(reversed(self._requeued))

    def _fail_running(self, error: UserError) -> None:
        self._guard.warn(f"A request failed: {error}")
        self._drop_pages()
        for job in list(self._running.values()) or self._requeued:
            if not job.future.done() and job.future.set_running_or_notify_cancel():
                job.future.set_exception(error)
        self._running.clear()

    def _close_sampler(self) -> None:
        sampler, self._sampler = self._sampler, None
        if sampler:
            sampler.close()

    def _drop_pages(self) -> None:
        self._close_sampler()
        self._cache.clear()
