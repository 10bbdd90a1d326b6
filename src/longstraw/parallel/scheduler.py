"""Schedules the collectives of all ranks that data-parallel replicas need at different times.

Replicas with prompts of unequal length make different passes, yet each pass needs every rank's shard of the weights.
So no rank begins such a collective unannounced. In a round, each rank requests the collective that it needs, or says
that it waits, and then all ranks take part in every one that was requested. No order of requests can deadlock.
"""

from collections.abc import Callable
from typing import Any

import torch

from longstraw.parallel.groups import RankGroup

# A request is a registered collective's number, or one of these.
_WAIT = -1
_ABANDON = -2


class Abandoned(Exception):
    """Rank 0 has given up the current command. The ranks are still in sync, and can run another."""


class CollectiveScheduler:
    """Runs registered collectives in rounds. If `pending_error` returns an error, the next round raises it."""

    def __init__(self, world_group: RankGroup, pending_error: Callable[[], BaseException | None]) -> None:
        self._world_group = world_group
        self._pending_error = pending_error
        self._collectives: list[Callable[[], object]] = []
        self.was_abandoned = False

    def register(self, take_part: Callable[[], object]) -> int:
        """Register how this rank takes part in a collective, and return the collective's number.

        All ranks must register the same collectives in the same order.
        """
        self._collectives.append(take_part)
        return len(self._collectives) - 1

    def run(self, number: int, own_part: Callable[[], Any] | None = None) -> Any:
        """Request a collective. If given, `own_part` runs in place of the registered function and gives the result."""
        _, result = self._round(number, own_part)
        return result

    def barrier(self) -> None:
        """Take part in the other ranks' collectives until all ranks have reached a barrier."""
        while self._world_group.size > 1:
            requests, _ = self._round(_WAIT)
            if requests == {_WAIT}:
                return

    def abandon(self) -> None:
        """Make all other ranks raise `Abandoned`. Call this only where a round is the next thing that they do."""
        self._world_group.all_gather(torch.tensor(_ABANDON))
        self.was_abandoned = True

    def _round(self, request: int, own_part: Callable[[], Any] | None = None) -> tuple[set[int], Any]:
        """Run one round, and return all ranks' requests and the result of `own_part`."""
        if error := self._pending_error():
            self.abandon()
            raise error
        requests = set(self._world_group.all_gather(torch.tensor(request)).tolist())
        if _ABANDON in requests:
            raise Abandoned
        result = None
        for number in sorted(requests - {_WAIT}):
            if number == request and own_part:
                result = own_part()
            else:
                self._collectives[number]()
        return requests, result
