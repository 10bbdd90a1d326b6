"""The goodput ledger, which accounts for a run's time across restarts.

Each line of `ledger.jsonl` is a *mark*: what the run began to do, and when. That lasts until the next mark.
"""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

from longstraw.config.runs import read_json
from longstraw.config.shapes import HeartbeatShape
from longstraw.config.units import duration, table
from longstraw.errors import UserError
from longstraw.records.lines import Line, keep_up_to, read_lines
from longstraw.records.output import append_lines
from longstraw.records.snapshots import snapshot_summary

LEDGER = "ledger.jsonl"
HEARTBEAT = "status.json"
USES = {  # the label of each use of time
    "training": "training",
    "evaluating": "evaluating",
    "saving": "waiting for saves",
    "starting": "starting",
    "restarting": "restarting",
    "lost": "lost work",
    "down": "down",
}
_ENDINGS = ("down", "finished")

Activity = Literal["starting", "training", "saving", "evaluating", "down", "finished"]


class Ledger:
    """Appends marks to a run's ledger."""

    def __init__(self, folder: Path, started: float, step: int) -> None:
        """Open the ledger for a process that began at the time `started`, and that goes on after `step`."""
        self._path = folder / LEDGER
        keep_up_to(self._path, lambda line: True)  # drops a last line that is not whole
        marks = list(read_lines(self._path))
        if marks and marks[-1].get("doing") not in _ENDINGS:  # the previous process was killed
            self.mark("down", time=_last_sign_of_life(folder, marks))
        self.mark("starting", time=started, step=step)

    def mark(self, doing: Activity, **facts: Any) -> None:
        """Record that the run begins an activity. A "training" mark with `flops` says that its step is complete."""
        with suppress(UserError):  # a full disk is reported where it matters
            append_lines(self._path, [{"time": time.time(), "doing": doing, **facts}])


@dataclass(frozen=True)
class Totals:
    """The sums of a ledger."""

    seconds: dict[str, float]  # keyed by what the time was used for
    restarts: int
    flops: float  # the FLOPs of the steps that count
    peak_flops: float  # what the device could have done in the time of those steps
    snapshots: int = 0  # how many were taken inside steps
    restored_seconds: float = 0  # the training that snapshots have kept from being lost

    @classmethod
    def of(cls, folder: Path, is_alive: bool) -> Self:
        """Sum a run's ledger.

        A step counts once it is complete, unless a restart goes back to before it. So does what a snapshot has of it.
        """
        marks = list(read_lines(folder / LEDGER))
        end = {"time": _last_sign_of_life(folder, marks)}
        seconds: dict[str, float] = dict.fromkeys(USES, 0.0)
        step_seconds: dict[int, float] = {}
        lost: dict[int, float] = defaultdict(float)  # by step
        restored: dict[int, float] = {}  # by step
        completed: dict[int, Line] = {}  # the mark that completed each step
        starts = 0
        for mark, following in pairwise([*marks, end]):
            doing = mark["doing"]
            step = mark.get("step", 0)
            elapsed = max(0.0, following["time"] - mark["time"])
            if doing == "starting":
                for later in [later for later in step_seconds if later > step]:
                    lost[later] += step_seconds.pop(later)
                    completed.pop(later, None)
                    restored.pop(later, None)
                seconds["restarting" if starts else "starting"] += elapsed
                starts += 1
            elif doing == "training":
                if "restored_seconds" in mark:
                    restored[step] = min(mark["restored_seconds"], lost[step])
                    lost[step] -= restored[step]
                    elapsed += restored[step]
                step_seconds[step] = step_seconds.get(step, 0.0) + elapsed
                if "flops" in mark:
                    completed[step] = mark
            elif doing in seconds:
                seconds[doing] += elapsed
        for step, elapsed in step_seconds.items():
            if step in completed or is_alive:  # a live run may yet complete its step
                seconds["training"] += elapsed
            else:
                lost[step] += elapsed
        if not is_alive and (waiting := snapshot_summary(folder)):
            restored[waiting["step"]] = kept = min(waiting["seconds"], lost[waiting["step"]])
            lost[waiting["step"]] -= kept
            seconds["training"] += kept
        seconds["lost"] = sum(lost.values())
        return cls(
            seconds=seconds,
            restarts=max(0, starts - 1),
            flops=sum(mark["flops"] for mark in completed.values()),
            peak_flops=sum(step_seconds[step] * mark["peak_flops_per_second"] for step, mark in completed.items()),
            snapshots=sum(mark.get("snapshots", 0) for mark in marks),
            restored_seconds=sum(restored.values()),
        )

    @property
    def goodput(self) -> float | None:
        """The fraction of all time that went to training that was kept."""
        total = sum(self.seconds.values())
        return self.seconds["training"] / total if total else None

    @property
    def goodput_while_up(self) -> float | None:
        """The goodput over the time in which a process of the run was alive."""
        total = sum(self.seconds.values()) - self.seconds["down"]
        return self.seconds["training"] / total if total else None

    @property
    def mfu(self) -> float | None:
        """The model FLOPs utilization of the steps that count."""
        return self.flops / self.peak_flops if self.peak_flops else None

    def as_dict(self) -> dict[str, Any]:
        """Return the "ledger" object of `longstraw status --json`."""
        names = ("seconds", "restarts", "goodput", "goodput_while_up", "flops", "mfu", "snapshots", "restored_seconds")
        return {name: getattr(self, name) for name in names}

    def rows(self) -> list[list[str]]:
        """Return a row of text for each use: its label, its time and its percentage."""
        total = sum(self.seconds.values()) or 1
        return [[USES[use], duration(spent), f"{spent / total:.1%}"] for use, spent in self.seconds.items()]

    def summary(self) -> str:
        """Return one line with the restarts, the goodput and the MFU."""
        restarts = f"restarts {self.restarts}"
        if self.snapshots:
            restarts += f", snapshots {self.snapshots:,} (they kept {duration(self.restored_seconds)})"
        if self.goodput is None or self.mfu is None:
            return restarts
        goodput = f"goodput {self.goodput:.1%}"
        if self.seconds["down"]:
            goodput += f" ({self.goodput_while_up:.1%} while up)"
        return (
            f"{restarts}, {goodput}, {self.flops:.3g} FLOPs, MFU {self.mfu:.1%}, "
            f"MFU x goodput {self.mfu * self.goodput:.1%}"
        )

    def __str__(self) -> str:
        return "\n".join([*table(self.rows()), self.summary()])


def read_heartbeat(folder: Path) -> dict[str, Any]:
    """Return the last heartbeat that the run wrote, or an empty dict if none can be read."""
    with suppress(UserError):
        return read_json(folder / HEARTBEAT, HeartbeatShape)
    return {}


def _last_sign_of_life(folder: Path, marks: list[Line]) -> float:
    """Return the time at which the last mark ends, as far as is known."""
    if not marks:
        return 0.0
    last = marks[-1]
    if last["doing"] in _ENDINGS:
        return last["time"]
    return max(last["time"], read_heartbeat(folder).get("time", 0.0))
