"""What the report shows of one run, read from a folder that may still be growing."""

import heapq
import math
import re
from base64 import b64encode
from collections import defaultdict
from contextlib import suppress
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
_MEASURES = ("reward", "loss", "perplexity")
_MOST_IMAGE_BYTES = 2**25

Series = list[tuple[float, float]]  # a step and a value


@dataclass(frozen=True)
class Run:
    status: RunStatus
    description: str | None
    settings: dict[str, Any]
    metrics: dict[str, Series]
    evals: dict[str, dict[str, Series]]  # by measure, and then by data set
    best: list[Line]
    worst: list[Line]
    drawn: list[Line]  # by a supervised objective: the latest texts, or some grids with their "png" in base64

    @classmethod
    def read(cls, folder: Path) -> Self:
        status = run_status(folder)
        if not is_run(folder):
            raise UserError(f"{folder} is still starting, and has nothing to report yet.")
        metrics, evals = defaultdict(list), {name: defaultdict[str, Series](list) for name in _MEASURES}
        for line in read_lines(folder / "metrics.jsonl"):
            for name, value in line.items():
                if _is_number(value) and _is_number(line.get("step")):
                    metrics[name].append((line["step"], value))
        for line in read_lines(folder / "evals.jsonl"):
            for name in (name for name in _MEASURES if _is_number(line.get(name)) and _is_number(line.get("step"))):
                evals[name][str(line.get("data"))].append((line["step"], line[name]))
        description, settings = read_record(folder).get("description"), read_settings(folder / "config.yaml")
        samples = (*_extremes(folder / "samples.jsonl"), _drawn(folder))
        return cls(status, description, settings, dict(metrics), {name: dict(evals[name]) for name in evals}, *samples)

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


def _drawn(folder: Path) -> list[Line]:
    lines = [line for line in read_lines(folder / "samples.jsonl") if "prompt" in line]
    grids = [line for line in lines if re.fullmatch(r"samples/step-\d+\.png", str(line.get("image")))]
    found = [line for line in lines if line.get("step") == lines[-1].get("step") and "completion" in line]
    for place in sorted({(len(grids) - 1) * i // (SAMPLES_SHOWN - 1) for i in range(SAMPLES_SHOWN)}) if grids else ():
        path = folder / grids[place]["image"]
        with suppress(OSError):  # a resumed run may have just removed it
            if not path.is_symlink() and path.stat().st_size <= _MOST_IMAGE_BYTES:
                found.append({**grids[place], "png": b64encode(path.read_bytes()).decode()})
    return found
