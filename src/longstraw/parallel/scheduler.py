"""Schedules the collectives of all ranks that data-parallel replicas need at different times.

Replicas with prompts of unequal length make different passes, yet each pass needs every rank's shard of the weights.
So no rank begins such a collective unannounced. In a round, each rank announces the collectives that it expects to
need, in order, or says that it waits. Then all ranks take part in the first of each list, in the second of each, and so
on. No order of requests can deadlock.

A round is a collective of the hosts. A rank expects a pass to need what the last one of its kind did, so there is one
round before each pass, and none inside it. Where the expectation is wrong, the rank serves the rest of its own list as
it does the others', and another round follows.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from longstraw.compat.autograd import call_after_backward
from longstraw.parallel.groups import RankGroup

# A request is a registered collective's number, or one of these.
_WAIT = -1
_ABANDON = -2
_PAUSE = -3


class Abandoned(Exception):
    """Rank 0 has given up the current command. The ranks are still in sync, and can run another."""


class CollectiveScheduler:
    """Runs registered collectives in rounds. If `pending_error` returns an error, the next round raises it."""

    def __init__(
        self,
        world_group: RankGroup,
        pending_error: Callable[[], BaseException | None],
        on_pause: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_pause = on_pause
        self._world_group = world_group
        self._pending_error = pending_error
        self._collectives: list[Callable[[], object]] = []
        self._turns: deque[Sequence[int]] = deque()  # what is left of the round: each rank's request in each turn
        self._last_passes: dict[Hashable, list[int]] = {}  # their requests, by their kind and their first request
        self._kind: Hashable = None  # of the present pass
        self._requests: list[int] = []  # of the present pass, so far
        self._rows = 0
        self.most_rows = 0  # that any rank's pass has announced in this round
        self.is_in_backward = False
        self.was_abandoned = False

    def register(self, take_part: Callable[[], object]) -> int:
        """Register how this rank takes part in a collective, and return the collective's number.

        All ranks must register the same collectives in the same order.
        """
        self._collectives.append(take_part)
        return len(self._collectives) - 1

    def begin_pass(self, kind: Hashable, rows: int = 0) -> None:
        """Say that a pass begins, with so many `rows` if it decodes. Inside a backward pass it is a part of that."""
        if not self.is_in_backward:
            self._kind, self._requests, self._rows = kind, [], rows

    def begin_backward(self) -> None:
        """Say that a backward pass is under way, which may have been said before."""
        if not self.is_in_backward:
            self.begin_pass("backward")
            self.is_in_backward = True
            call_after_backward(self.end_pass)

    def end_pass(self) -> None:
        self.is_in_backward = False
        self.begin_pass(None)

    def run(self, number: int, own_part: Callable[[], Any]) -> Any:
        """Request a collective. `own_part` runs in place of the registered function, and gives the result."""
        rank = self._world_group.rank
        if not self._requests:
            expected = self._last_passes.get((self._kind, number)) or [number]  # an abandoned pass leaves none
            if self._kind is not None:
                self._last_passes[self._kind, number] = self._requests
            self._round(expected)
        elif not any(turn[rank] == number for turn in self._turns):
            self._round([number])
        self._requests.append(number)
        while self._turns[0][rank] != number:
            self._take_turn()
        return self._take_turn(own_part)

    def barrier(self) -> None:
        """Take part in the other ranks' collectives until all ranks have reached a barrier."""
        while _PAUSE in self._wait_for_all(_WAIT):
            self._on_pause()

    def pause(self) -> None:
        """Have all ranks call `on_pause` together, once each has paused too or is at a barrier, where it then stays."""
        self._wait_for_all(_PAUSE)
        self._on_pause()

    def abandon(self) -> None:
        """Make all other ranks raise `Abandoned`. Call this only where a round is the next thing that they do."""
        self._finish_round()
        self._world_group.all_gather(torch.tensor([_ABANDON, 0, 0]))
        self.was_abandoned = True

    def _wait_for_all(self, request: int) -> Sequence[int]:
        """Take part in the other ranks' collectives until none needs any, and return why each of them waits."""
        self.end_pass()
        while self._world_group.size > 1:
            self._round([request])
            if set(self._turns[0]) <= {_WAIT, _PAUSE}:
                return self._turns.popleft()
        return [request]

    def _round(self, requests: Sequence[int]) -> None:
        """Finish the last round, and announce `requests` for a new one."""
        self._finish_round()
        if error := self._pending_error():
            self.abandon()
            raise error
        group = self._world_group
        firsts, lengths, rows = group.all_gather(torch.tensor([requests[0], len(requests), self._rows])).T.tolist()
        if _ABANDON in firsts:
            raise Abandoned
        self.most_rows = max(rows)
        if max(lengths) == 1:
            self._turns.append(firsts)
        else:
            padded = pad(torch.tensor(requests), (0, max(lengths) - len(requests)), value=_WAIT)
            self._turns.extend(group.all_gather(padded).T.tolist())

    def _finish_round(self) -> None:
        while self._turns:
            self._take_turn()

    def _take_turn(self, own_part: Callable[[], Any] | None = None) -> Any:
        """Take part in each collective of the next turn, and return the result of `own_part`."""
        turn = self._turns.popleft()
        result = None
        for number in sorted(set(turn) - {_WAIT, _PAUSE}):
            if own_part and number == turn[self._world_group.rank]:
                result = own_part()
            else:
                self._collectives[number]()
        return result
