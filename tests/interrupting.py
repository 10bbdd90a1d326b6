"""Steps that are cut again and again, at rests that a seed chooses and not a clock."""

import random
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from longstraw import LongStrawConfig, LongStrawTrainer
from longstraw.train.checkpoint.snapshots import Snapshots
from tests.tiny import read_rows, varied


class Killed(BaseException):
    """Ends a step as SIGKILL would, with no last snapshot."""


@contextmanager
def at_rests(snapshots_at, act=lambda number, phase: None):
    """Number a run's rests from 1. Take a snapshot where `snapshots_at` holds, and call `act` before each."""
    rests, rest = [0], Snapshots.rest

    def counted(snapshots, phase):
        rests[0] += 1
        act(rests[0], phase)
        rest(snapshots, phase)

    def is_due(snapshots):
        return snapshots._can_write and snapshots_at(rests[0])

    with patch.object(Snapshots, "rest", counted), patch.object(Snapshots, "_is_due", is_due):
        yield rests


def kill_at(wanted):
    """Return an `act` that kills at the rest with this number, or at the first in the phase with this name."""

    def act(number, phase):
        if wanted in (number, phase):
            raise Killed(phase)

    return act


def kill_after(wanted):
    """Return an `act` that kills at the rest after the first in the phase with this name."""
    phases = []

    def act(number, phase):
        if wanted in phases:
            raise Killed(phase)
        phases.append(phase)

    return act


def count_rests(run):
    with at_rests(lambda _: False) as rests:
        run()
    return rests[0]


def run_with_kills(run, stride, seed=0):
    """Call `run` until it finishes. Each call takes two snapshots, and is killed about `stride` rests on.

    Returns the number of kills in each phase.
    """
    draw, phases = random.Random(seed), Counter()
    while True:
        last = draw.randint(max(3, stride // 2), max(5, 3 * stride // 2))
        try:
            with at_rests({draw.randint(1, last), last}.__contains__, kill_at(last + draw.randint(1, 2))):
                run()
            return phases
        except Killed as killed:
            phases[killed.args[0]] += 1
            assert phases.total() < 500, "the step makes no progress"


def trainer_of(settings, reward=varied):
    """Return a function that trains into a folder, or resumes the run in it."""

    def train(folder, **changes):
        config = LongStrawConfig(**{**settings, "output_dir": folder, "resume": True, **changes})
        return LongStrawTrainer(config, None if "objective" in settings else reward).train()

    return train


def kill_late(train, folder, rests_left=3, **changes):
    """Leave a run with a snapshot from so many rests before its end. Its uninterrupted twin is in `whole`."""
    rests = count_rests(lambda: train("whole", **changes))
    with pytest.raises(Killed), at_rests({rests - rests_left}.__contains__, kill_at(rests - rests_left + 1)):
        train(folder, **changes)


def restored_tokens(folder):
    return [line["tokens/restored"] for line in read_rows(Path(folder) / "metrics.jsonl")]
