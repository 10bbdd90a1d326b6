"""The scheduler's rounds, among threads that stand for ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longstraw.parallel.scheduler import CollectiveScheduler

COLLECTIVES = 5


class Meeting:
    """The group of one rank. Every collective is an all-gather, which fails if a rank is elsewhere."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self._slots, self._barrier = rank, len(slots), slots, barrier
        self.host_collectives = 0

    def exchange(self, value):
        self._slots[self.rank] = value
        self._barrier.wait()
        values = list(self._slots)
        self._barrier.wait()
        return values

    def all_gather(self, tensor):
        self.host_collectives += 1
        return torch.stack(self.exchange(tensor))


def run_rank(group, passes):
    """Return the host collectives of each pass that came after its first request."""
    scheduler, inside = CollectiveScheduler(group, lambda: None), []

    def take_part(number, result=None):
        assert group.exchange(number) == [number] * group.size
        return result

    for number in range(COLLECTIVES):
        scheduler.register(partial(take_part, number))
    for kind, requests in passes:
        scheduler.begin_pass(kind)
        counts = []
        for number in requests:
            assert scheduler.run(number, partial(take_part, number, "own")) == "own"
            counts.append(group.host_collectives)
        inside.append(counts[-1] - counts[0])
    scheduler.barrier()
    return inside


def run_ranks(passes_by_rank):
    slots, barrier = [None] * len(passes_by_rank), threading.Barrier(len(passes_by_rank), timeout=5)
    groups = [Meeting(rank, slots, barrier) for rank in range(len(slots))]
    with ThreadPoolExecutor(len(groups)) as pool:
        return list(pool.map(run_rank, groups, passes_by_rank))


REQUESTS = st.lists(st.integers(0, COLLECTIVES - 1), min_size=1, max_size=6)


@given(st.lists(st.lists(st.tuples(st.sampled_from(["read", None]), REQUESTS), max_size=5), min_size=2, max_size=3))
def test_ranks_agree_on_every_collective_whatever_each_asks_for(passes_by_rank):
    assert list(map(len, run_ranks(passes_by_rank))) == list(map(len, passes_by_rank))


def test_only_the_first_pass_of_a_kind_has_a_round_inside_it():
    forward, backward = ("forward", [0, 1, 2]), ("backward", [2, 3, 1, 3, 0])
    first, second = run_ranks([[forward, forward, backward, forward, backward], [backward] * 3])
    assert [bool(count) for count in first] == [True, False, True, False, False] and second[1:] == [0, 0]


def test_a_pass_of_the_same_kind_can_follow_one_that_was_abandoned():
    errors = [None, KeyboardInterrupt()]
    scheduler = CollectiveScheduler(Meeting(0, [None], threading.Barrier(1)), errors.pop)
    scheduler.begin_pass("read")
    with pytest.raises(KeyboardInterrupt):
        scheduler.run(0, pytest.fail)
    scheduler.begin_pass("read")
    assert scheduler.run(0, lambda: "own") == "own"
