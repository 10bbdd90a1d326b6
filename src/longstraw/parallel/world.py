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
from longstraw.parallel.rounds import Abandoned, Rounds
from longstraw.parallel.team import Team
from longstraw.parallel.watch import Watch
from longstraw.plan.layout import Layout

NO_TIMEOUT = timedelta(days=20)  # a rank may rightly wait for hours. The watch tells that from a hang.

Answer = Callable[[list[Any]], list[Any]]


class World:
    """With no watch it is one rank alone."""

    def __init__(self, watch: Watch | None = None, device_type: str = "cpu") -> None:
        self.watch, self._device_type = watch, device_type
        self.everyone = self._team_of(range(dist.get_world_size())) if watch else Team()
        self.team, self.layout, self.rounds = Team(), Layout(), Rounds(self.everyone)
        self.shield: Callable[[], AbstractContextManager[None]] = nullcontext  # the leader's, around each order
        self.after_order: list[Callable[[], None]] = []
        self.is_in_step = True
        if watch and device_type == "cuda":
            watch.on_ending = self._abort

    @property
    def is_leader(self) -> bool:
        return self.everyone.rank == 0

    @property
    def team_number(self) -> int:
        return self.everyone.rank // self.layout.team_size

    @cached_property
    def mesh(self) -> DeviceMesh:
        return DeviceMesh.from_group(self.everyone.group, self._device_type)

    def arrange(self, layout: Layout) -> None:
        self.layout, size = layout, layout.team_size
        if layout.teams == 1:
            self.team = self.everyone
        elif size > 1:
            self.team = [self._team_of(range(i * size, (i + 1) * size)) for i in range(layout.teams)][self.team_number]

    @contextmanager
    def order(self, name: str, *arguments: Any, is_timed: bool = True) -> Iterator[None]:
        """Around work that all ranks do. Here the leader has the others call what goes by `name`, with JSON."""
        if self.watch is None:
            yield
            return
        if not self.is_in_step:
            raise RankFailure("The ranks were interrupted in the middle of their work.")
        with self.shield(), self.watch.working(is_timed):
            self.is_in_step = self.rounds.was_abandoned = False
            try:
                if self.is_leader:
                    self.everyone.first([name, *arguments])
                yield
                self.is_in_step = True
            except BaseException as error:
                self.is_in_step = self.rounds.was_abandoned or isinstance(error, Abandoned)
                raise
            finally:
                for tidy in self.after_order:
                    tidy()

    def next_order(self) -> tuple[str, list[Any]]:
        name, *arguments = self.everyone.first(None)
        return name, arguments

    def note_progress(self) -> None:
        if self.watch:
            self.watch.note_progress()

    def of_each_team(self, value: Any) -> list[Any]:
        """Once all teams have come this far. The value is JSON, and the same on a team's ranks."""
        if self.layout.teams == 1:
            return [value]
        self.rounds.meet()
        return self.everyone.each(None if self.team.rank else value)[:: self.layout.team_size]

    def consult(self, question: Any, answer: Answer) -> Any:
        """The leader's `answer` takes each team's question, or None for one with no more, and returns one for each."""
        return self._consult(question, answer)[self.team_number]

    def finish_consulting(self, answer: Answer) -> None:
        """Until no team has a question."""
        while self._consult(None, answer):
            pass

    def _consult(self, question: Any, answer: Answer) -> list[Any]:
        questions, answers = self.of_each_team(question), None
        if all(each is None for each in questions):
            return []
        try:
            answers = answer(questions) if self.is_leader else None
        except Exception:
            self.rounds.abandon()
            raise
        self.rounds.meet()
        return self.everyone.first(answers)

    def _team_of(self, ranks: range) -> Team:
        assert self.watch is not None
        with self.watch.collective():
            backend = "cpu:gloo,cuda:nccl" if self._device_type == "cuda" else "gloo"
            group = dist.new_group(list(ranks), NO_TIMEOUT, backend)
        if dist.get_rank() not in ranks:
            return Team()
        if self._device_type == "cuda":  # NCCL connects at its first use, which must not be in work that has no limit
            with self.watch.working(is_timed=True), self.watch.collective():
                dist.all_reduce(torch.zeros(1, device="cuda"), group=group)
                torch.cuda.synchronize()
        return Team(group, self.watch)

    def _abort(self) -> None:
        """Or a GPU would wait for ever behind a collective that another rank never joins, and save nothing."""
        for group in {self.everyone.group, self.team.group} - {None}:
            with suppress(RuntimeError):
                group.abort()
