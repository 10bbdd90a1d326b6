"""All ranks of a run. The first is the leader: it has the data, the rewards and the run folder, and gives orders."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from longstraw.errors import RankFailure
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.scheduler import Abandoned, CollectiveScheduler
from longstraw.parallel.watchdog import Watchdog
from longstraw.specs.parallel_layout import ParallelLayout

NO_TIMEOUT = timedelta(days=20)  # a rank may rightly wait for hours. The watch tells that from a hang.

Answer = Callable[[list[Any]], list[Any]]


class World:
    """With no watch it is one rank alone."""

    def __init__(self, watch: Watchdog | None = None, device_type: str = "cpu") -> None:
        self.watchdog, self._device_type = watch, device_type
        self.world_group = self._new_group(range(dist.get_world_size())) if watch else RankGroup()
        self.cp_group, self.layout, self.scheduler = (
            RankGroup(),
            ParallelLayout(),
            CollectiveScheduler(self.world_group),
        )
        self.shield: Callable[[], AbstractContextManager[None]] = nullcontext  # the leader's, around each order
        self.after_command: list[Callable[[], None]] = []
        self.is_in_step = True
        if watch and device_type == "cuda":
            watch.on_ending = self._abort

    @property
    def is_rank0(self) -> bool:
        return self.world_group.rank == 0

    @property
    def dp_rank(self) -> int:
        return self.world_group.rank // self.layout.cp_size

    @cached_property
    def mesh(self) -> DeviceMesh:
        return DeviceMesh.from_group(self.world_group.group, self._device_type)

    def arrange(self, layout: ParallelLayout) -> None:
        self.layout, size = layout, layout.cp_size
        if layout.dp_size == 1:
            self.cp_group = self.world_group
        elif size > 1:
            self.cp_group = [self._new_group(range(i * size, (i + 1) * size)) for i in range(layout.dp_size)][
                self.dp_rank
            ]

    @contextmanager
    def command(self, name: str, *arguments: Any, is_timed: bool = True) -> Iterator[None]:
        """Around work that all ranks do. Here the leader has the others call what goes by `name`, with JSON."""
        if self.watchdog is None:
            yield
            return
        if not self.is_in_step:
            raise RankFailure("The ranks were interrupted in the middle of their work.")
        with self.shield(), self.watchdog.working(is_timed):
            self.is_in_step = self.scheduler.was_abandoned = False
            try:
                if self.is_rank0:
                    self.world_group.broadcast_json([name, *arguments])
                yield
                self.is_in_step = True
            except BaseException as error:
                self.is_in_step = self.scheduler.was_abandoned or isinstance(error, Abandoned)
                raise
            finally:
                for tidy in self.after_command:
                    tidy()

    def next_command(self) -> tuple[str, list[Any]]:
        name, *arguments = self.world_group.broadcast_json(None)
        return name, arguments

    def note_progress(self) -> None:
        if self.watchdog:
            self.watchdog.note_progress()

    def all_gather_replicas(self, value: Any) -> list[Any]:
        """Once all teams have come this far. The value is JSON, and the same on a team's ranks."""
        if self.layout.dp_size == 1:
            return [value]
        self.scheduler.meet()
        return self.world_group.all_gather_json(None if self.cp_group.rank else value)[:: self.layout.cp_size]

    def call_on_rank0(self, question: Any, answer: Answer) -> Any:
        """The leader's `answer` takes each team's question, or None for one with no more, and returns one for each."""
        return self._call_on_rank0(question, answer)[self.dp_rank]

    def finish_calls_on_rank0(self, answer: Answer) -> None:
        """Until no team has a question."""
        while self._call_on_rank0(None, answer):
            pass

    def _call_on_rank0(self, question: Any, answer: Answer) -> list[Any]:
        questions, answers = self.all_gather_replicas(question), None
        if all(each is None for each in questions):
            return []
        try:
            answers = answer(questions) if self.is_rank0 else None
        except Exception:
            self.scheduler.abandon()
            raise
        self.scheduler.meet()
        return self.world_group.broadcast_json(answers)

    def _new_group(self, ranks: range) -> RankGroup:
        assert self.watchdog is not None
        with self.watchdog.collective():
            backend = "cpu:gloo,cuda:nccl" if self._device_type == "cuda" else "gloo"
            group = dist.new_group(list(ranks), NO_TIMEOUT, backend)
        if dist.get_rank() not in ranks:
            return RankGroup()
        if self._device_type == "cuda":  # NCCL connects at its first use, which must not be in work that has no limit
            with self.watchdog.working(is_timed=True), self.watchdog.collective():
                dist.all_reduce(torch.zeros(1, device="cuda"), group=group)
                torch.cuda.synchronize()
        return RankGroup(group, self.watchdog)

    def _abort(self) -> None:
        """Or a GPU would wait for ever behind a collective that another rank never joins, and save nothing."""
        for group in {self.world_group.group, self.cp_group.group} - {None}:
            with suppress(RuntimeError):
                group.abort()
