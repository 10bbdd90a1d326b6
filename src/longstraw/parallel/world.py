"""All ranks of a run. Rank 0 has the data, the rewards and the run folder, and sends commands to the workers.

The ranks form `dp_size` data-parallel replicas. Each replica is one context-parallel group of `cp_size` consecutive
ranks, which divide the tokens of the same prompts.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import cached_property
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from longstraw.errors import RankFailure, Stopped
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.scheduler import Abandoned, CollectiveScheduler
from longstraw.parallel.signals import SignalHandler
from longstraw.parallel.watchdog import Watchdog
from longstraw.specs.parallel_layout import ParallelLayout

NO_TIMEOUT = timedelta(days=20)  # a rank may rightly wait for hours, and the watchdog tells that from a hang

# Takes each replica's request, or None for a replica that has no more, and returns one reply for each.
Rank0Handler = Callable[[list[Any]], list[Any]]


class PauseHandler(Protocol):
    """Takes part in the pauses of a command, and decides where a signal interrupts it."""

    def on_pause(self) -> None:
        """Do what the ranks have paused for. All call this together."""

    def serving(self) -> AbstractContextManager[None]:
        """Return the context in which rank 0 runs the user's code, while the others wait at a barrier."""


class World:
    """This process's view of all ranks. Without a watchdog it is a single rank, and nothing is ever sent."""

    def __init__(
        self, watchdog: Watchdog | None = None, device_type: str = "cpu", signals: SignalHandler | None = None
    ) -> None:
        self.watchdog = watchdog
        self._device_type = device_type
        self._signals = signals
        self._defers_signals = False
        self._pause_handler: PauseHandler | None = None
        self.world_group = self._new_group(range(dist.get_world_size())) if watchdog else RankGroup()
        self.cp_group = RankGroup()
        self.weights_group = RankGroup()  # all ranks again, so that no activation queues behind a prefetch
        self.layout = ParallelLayout()
        self.scheduler = CollectiveScheduler(self.world_group, self._deferred_signal, self._on_pause)
        self._cleanups: list[Callable[[], None]] = [self.scheduler.end_pass]
        self.is_in_sync = True  # false once a command has failed half way, after which no other can be run

    @property
    def is_rank0(self) -> bool:
        return self.world_group.rank == 0

    @property
    def dp_rank(self) -> int:
        """The number of this rank's replica."""
        return self.world_group.rank // self.layout.cp_size

    @property
    def has_unfinished_collective(self) -> bool:
        return any(group.has_unfinished_collective for group in (self.world_group, self.cp_group, self.weights_group))

    @cached_property
    def mesh(self) -> DeviceMesh:
        """The one-dimensional mesh of all ranks, over which weights are sharded."""
        return DeviceMesh.from_group(self.world_group.process_group, self._device_type)

    def set_layout(self, layout: ParallelLayout) -> None:
        """Divide the ranks into context-parallel groups. All ranks must call this together."""
        self.layout = layout
        if layout.dp_size == 1:
            self.cp_group = self.world_group
        elif layout.cp_size > 1:
            firsts = range(0, layout.dp_size * layout.cp_size, layout.cp_size)
            groups = [self._new_group(range(first, first + layout.cp_size)) for first in firsts]
            self.cp_group = groups[self.dp_rank]
        if layout.shards_weights:
            self.weights_group = self._new_group(range(layout.ranks))

    def defer_signals(self) -> None:
        """On rank 0, have a signal interrupt later commands only where all ranks can stop and stay in sync."""
        self._defers_signals = True

    def add_command_cleanup(self, cleanup: Callable[[], None]) -> None:
        """Call `cleanup` after every command, however it ends."""
        self._cleanups.append(cleanup)

    @contextmanager
    def command(self, name: str, *arguments: Any, is_timed: bool = True) -> Iterator[None]:
        """Wrap work that all ranks do together.

        On rank 0 this sends `name` and the JSON `arguments` to the workers, which then call their handler of that name.
        Work that is not timed is never taken for a hang.
        """
        if self.watchdog is None:
            yield
            return
        if not self.is_in_sync:
            raise RankFailure("The ranks were interrupted in the middle of their work.")
        with self._deferring_signals(), self.watchdog.working(is_timed):
            self.is_in_sync = False
            self.scheduler.was_abandoned = False
            try:
                if self.is_rank0:
                    self.world_group.broadcast_json([name, *arguments])
                yield
                self.is_in_sync = True
            except BaseException as error:
                self.is_in_sync = self.scheduler.was_abandoned or isinstance(error, Abandoned)
                raise
            finally:
                self.clean_up()

    def clean_up(self) -> None:
        """Leave nothing behind of a command's passes."""
        for cleanup in self._cleanups:
            cleanup()

    @contextmanager
    def pausing(self, handler: PauseHandler) -> Iterator[None]:
        """Allow `scheduler.pause` during the block. All ranks enter it together."""
        self._pause_handler = handler
        try:
            yield
        finally:
            self._pause_handler = None

    def next_command(self) -> tuple[str, list[Any]]:
        """On a worker, wait for rank 0's next command, and return its name and arguments."""
        name, *arguments = self.world_group.broadcast_json(None)
        return name, arguments

    def note_progress(self) -> None:
        """Tell the watchdog that this rank does not hang, and raise if the job has ended."""
        if self.watchdog:
            self.watchdog.note_progress()

    def all_gather_replicas(self, value: Any) -> list[Any]:
        """Return each replica's JSON `value`, once all have come this far. A replica's ranks give the same value."""
        if self.layout.dp_size == 1:
            return [value]
        self.scheduler.barrier()
        by_rank = self.world_group.all_gather_json(value if self.cp_group.rank == 0 else None)
        return by_rank[:: self.layout.cp_size]

    def sum_over_replicas(self, sums: Mapping[str, float]) -> dict[str, float]:
        """Add up the replicas' numbers by name."""
        total: dict[str, float] = {}
        for own in self.all_gather_replicas(dict(sums)):
            for name, value in own.items():
                total[name] = total.get(name, 0) + value
        return total

    def call_on_rank0(self, request: Any, handler: Rank0Handler) -> Any:
        """Send this replica's JSON `request` to rank 0, whose `handler` serves all replicas, and return the reply."""
        return self._call_on_rank0(request, handler)[self.dp_rank]

    def finish_calls_on_rank0(self, handler: Rank0Handler) -> None:
        """Take part in the other replicas' calls of `call_on_rank0`, until none has a request left."""
        while self._call_on_rank0(None, handler):
            pass

    def _call_on_rank0(self, request: Any, handler: Rank0Handler) -> list[Any]:
        requests = self.all_gather_replicas(request)
        if all(each is None for each in requests):
            return []
        replies = None
        if self.is_rank0:
            try:
                with self._pause_handler.serving() if self._pause_handler else nullcontext():
                    replies = handler(requests)
            except Exception:
                self.scheduler.abandon()
                raise
        self.scheduler.barrier()
        return self.world_group.broadcast_json(replies)

    def _on_pause(self) -> None:
        assert self._pause_handler is not None
        self._pause_handler.on_pause()

    def _deferring_signals(self) -> AbstractContextManager[None]:
        if self._signals and self._defers_signals:
            return self._signals.deferred()
        return nullcontext()

    def _deferred_signal(self) -> Stopped | None:
        if self._signals and self._defers_signals and not self._pause_handler:
            return self._signals.pending()
        return None

    def _new_group(self, ranks: range) -> RankGroup:
        """Create a group. Every rank must take part in creating it, and those outside it get a group of one."""
        assert self.watchdog is not None
        on_gpu = self._device_type == "cuda"
        with self.watchdog.working(is_timed=True), self.watchdog.collective():
            process_group = dist.new_group(list(ranks), NO_TIMEOUT, "cpu:gloo,cuda:nccl" if on_gpu else "gloo")
        if dist.get_rank() not in ranks:
            return RankGroup()
        assert isinstance(process_group, dist.ProcessGroup)  # only a rank outside the group gets a placeholder
        if on_gpu:
            # NCCL connects at its first use, which must not be in work that has no time limit.
            with self.watchdog.working(is_timed=True), self.watchdog.collective():
                dist.all_reduce(torch.zeros(1, device="cuda"), group=process_group)
                torch.cuda.synchronize()
            self.watchdog.abort_at_ending(process_group)
        return RankGroup(process_group, self.watchdog)
