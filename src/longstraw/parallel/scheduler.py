"""Collectives of all ranks, which teams need at different times.

Teams with prompts of unequal length make different passes, yet each pass needs every rank's part of the weights. So no
rank begins such a collective unasked. In a round, each names the one that it needs, or says that it waits, and then all
take part in every one that was named. No order of requests can deadlock.
"""

from collections.abc import Callable
from typing import Any

import torch

from longstraw.parallel.groups import RankGroup

_WAIT, _ABANDON = -1, -2


class Abandoned(Exception):
    """The first rank has given up the work in hand. The ranks are still in step, and can do other work."""


class CollectiveScheduler:
    def __init__(self, world_group: RankGroup) -> None:
        self._world_group = world_group
        self._services: list[Callable[[], object]] = []
        self.interruption: Callable[[], BaseException | None] = lambda: None
        self.was_abandoned = False

    def offer(self, serve: Callable[[], object]) -> int:
        """`serve` takes part for another rank's sake. All ranks offer the same ones in the same order."""
        self._services.append(serve)
        return len(self._services) - 1

    def run(self, number: int, act: Callable[[], Any] | None = None) -> Any:
        """`act` takes the place of this rank's `serve`."""
        return self._round(number, act)[1]

    def meet(self) -> None:
        """Serve the others until all are here."""
        while self._world_group.size > 1 and self._round(_WAIT)[0] != {_WAIT}:
            pass

    def abandon(self) -> None:
        """Only where a round is the next thing that all other ranks do."""
        self._world_group.all_gather(torch.tensor(_ABANDON))
        self.was_abandoned = True

    def _round(self, own: int, act: Callable[[], Any] | None = None) -> tuple[set[int], Any]:
        if error := self.interruption():
            self.abandon()
            raise error
        named, result = set(self._world_group.all_gather(torch.tensor(own)).tolist()), None
        if _ABANDON in named:
            raise Abandoned
        for number in sorted(named - {_WAIT}):
            if number == own and act:
                result = act()
            else:
                self._services[number]()
        return named, result
