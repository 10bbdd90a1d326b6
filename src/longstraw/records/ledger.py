"""Where a run's time went, across restarts. Each line says what it began to do, and when."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

from longstraw.config.runs import read_json
from longstraw.config.units import duration, table
from longstraw.errors import UserError
from longstraw.records.lines import Line, keep_up_to, read_lines
from longstraw.records.output import append_lines

LEDGER, HEARTBEAT = "ledger.jsonl", "status.json"
USES = {
    "training": "training",
    "evaluating": "evaluating",
    "saving": "waiting for saves",
    "starting": "starting",
    "restarting": "restarting",
    "lost": "lost work",
    "down": "down",
}

Doing = Literal["starting", "training", "saving", "evaluating", "down", "finished"]


class Ledger:
    def __init__(self, folder: Path, started: float, step: int) -> None:
        """For a process that began at the time `started`, and goes on after `step`."""
        self._path = folder / LEDGER
        keep_up_to(self._path, lambda line: True)
        marks = list(read_lines(self._path))
        if marks and marks[-1].get("doing") not in ("down", "finished"):
            self.mark("down", time=_last_sign_of_life(folder, marks))
        self.mark("starting", time=started, step=step)

    def mark(self, doing: Doing, **facts: Any) -> None:
        with suppress(UserError):  # a full disk is reported where it matters
            append_lines(self._path, [{"time": time.time(), "doing": doing, **facts}])


@dataclass(frozen=True)
class Totals:
    seconds: dict[str, float]  # by use
    restarts: int
    flops: float  # of the steps that count
    peak_flops: float  # what the device could have done in their time

    @classmethod
    def of(cls, folder: Path, is_alive: bool) -> Self:
        """A step counts once it is done, until a restart goes back to before it."""
        marks = list(read_lines(folder / LEDGER))
        seconds: dict[str, float] = dict.fromkeys(USES, 0.0)
        spent, done, starts = dict[int, float](), dict[int, Line](), Counter[str]()
        for mark, following in pairwise([*marks, {"time": _last_sign_of_life(folder, marks)}]):
            doing, step, length = mark["doing"], mark.get("step", 0), max(0.0, following["time"] - mark["time"])
            if doing == "starting":
                seconds["lost"] += sum(spent.pop(later) for later in list(spent) if later > step)
                done = {number: line for number, line in done.items() if number <= step}
                starts[doing := "restarting" if starts else doing] += 1
            if doing == "training":
                spent[step] = spent.get(step, 0.0) + length
                done |= {step: mark} if "flops" in mark else {}
            elif doing in seconds:
                seconds[doing] += length
        for step, length in spent.items():
            seconds["training" if step in done or is_alive else "lost"] += length
        peak_flops = sum(spent[step] * line["peak_flops_per_second"] for step, line in done.items())
        return cls(seconds, starts["restarting"], sum(line["flops"] for line in done.values()), peak_flops)

    @property
    def goodput(self) -> float | None:
        total = sum(self.seconds.values())
        return self.seconds["training"] / total if total else None

    @property
    def goodput_while_up(self) -> float | None:
        total = sum(self.seconds.values()) - self.seconds["down"]
        return self.seconds["training"] / total if total else None

    @property
    def mfu(self) -> float | None:
        return self.flops / self.peak_flops if self.peak_flops else None

    def as_dict(self) -> dict[str, Any]:
        names = ("seconds", "restarts", "goodput", "goodput_while_up", "flops", "mfu")
        return {name: getattr(self, name) for name in names}

    def rows(self) -> list[list[str]]:
        """Each use, its time and its share."""
        total = sum(self.seconds.values()) or 1
        return [[USES[use], duration(spent), f"{spent / total:.1%}"] for use, spent in self.seconds.items()]

    def summary(self) -> str:
        parts = [f"restarts {self.restarts}"]
        if self.goodput is not None and self.mfu is not None:
            while_up = f" ({self.goodput_while_up:.1%} while up)" * bool(self.seconds["down"])
            parts += [f"goodput {self.goodput:.1%}{while_up}", f"{self.flops:.3g} FLOPs", f"MFU {self.mfu:.1%}"]
            parts += [f"MFU x goodput {self.mfu * self.goodput:.1%}"]
        return ", ".join(parts)

    def __str__(self) -> str:
        return "\n".join([*table(self.rows()), self.summary()])


def read_heartbeat(folder: Path) -> dict[str, Any]:
    with suppress(UserError):
        return read_json(folder / HEARTBEAT)
    return {}


def _last_sign_of_life(folder: Path, marks: list[Line]) -> float:
    if not marks or marks[-1]["doing"] in ("down", "finished"):
        return marks[-1]["time"] if marks else 0.0
    return max(marks[-1]["time"], read_heartbeat(folder).get("time", 0.0))
