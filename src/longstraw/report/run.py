"""What the report shows of one run, read from a folder that may still be growing."""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from longstraw.config.files import read_settings
from longstraw.config.runs import is_run, read_record
from longstraw.errors import UserError
from longstraw.records.lines import Line, read_lines
from longstraw.records.status import RunStatus, run_status

SAMPLES_SHOWN = 4  # of the best, and of the worst

Series = list[tuple[float, float]]  # a step and a value


@dataclass(frozen=True)
class Run:
    status: RunStatus
    description: str | None
    settings: dict[str, Any]
    metrics: dict[str, Series]
    evals: dict[str, Series]  # the reward, by data set
    best: list[Line]
    worst: list[Line]

    @classmethod
    def read(cls, folder: Path) -> Self:
        status = run_status(folder)
        if not is_run(folder):
            raise UserError(f"{folder} is still starting, and has nothing to report yet.")
        metrics, evals = defaultdict(list), defaultdict(list)
        for line in read_lines(folder / "metrics.jsonl"):
            for name, value in line.items():
                if _is_number(value) and _is_number(line.get("step")):
                    metrics[name].append((line["step"], value))
        for line in read_lines(folder / "evals.jsonl"):
            if _is_number(line.get("reward")) and _is_number(line.get("step")):
                evals[str(line.get("data"))].append((line["step"], line["reward"]))
        description, settings = read_record(folder).get("description"), read_settings(folder / "config.yaml")
        return cls(status, description, settings, dict(metrics), dict(evals), *_extremes(folder / "samples.jsonl"))

    @property
    def name(self) -> str:
        return self.status.name or self.status.folder.resolve().name


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _extremes(path: Path) -> tuple[list[Line], list[Line]]:
    """Of equal rewards, the latest. A group gives at most one of each, since its responses tend to be alike."""
    heaps: dict[int, list[tuple[float, int, Line]]] = {1: [], -1: []}
    scored = (line for line in read_lines(path) if _is_number(line.get("reward")))
    for number, (_, group) in enumerate(groupby(scored, lambda line: (line.get("step"), line.get("row")))):
        ranked = sorted(group, key=lambda line: line["reward"])
        for sign, line in ((1, ranked[-1]), (-1, ranked[0])):
            add = heapq.heappush if len(heaps[sign]) < SAMPLES_SHOWN else heapq.heappushpop
            add(heaps[sign], (sign * line["reward"], number, line))
    best, worst = ([line for *_, line in sorted(heap, reverse=True)] for heap in heaps.values())
    return best, worst
