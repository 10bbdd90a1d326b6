"""Reading what the report shows of one run, from a folder that may still be growing."""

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

from longstraw.config.runs import is_run, read_record, read_run_settings
from longstraw.errors import UserError
from longstraw.records.lines import Line, read_lines
from longstraw.records.status import RunStatus, run_status

SAMPLES_SHOWN = 4  # the most that are shown of the best responses, of the worst, and of the image grids
_MEASURES = ("reward", "loss", "perplexity")
_MOST_IMAGE_BYTES = 2**25

Series = list[tuple[float, float]]  # each point is a step and a value


@dataclass(frozen=True)
class RunHistory:
    """All that the report shows of one run."""

    status: RunStatus
    description: str | None
    settings: dict[str, Any]
    metrics: dict[str, Series]
    evals: dict[str, dict[str, Series]]  # keyed by measure, and then by data set
    best: list[Line]  # the responses with the highest rewards
    worst: list[Line]
    previews: list[Line]  # samples of `sample_prompts`: the latest texts, or image grids with their "png" in base64

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a run's folder."""
        status = run_status(folder)
        if not is_run(folder):
            raise UserError(f"{folder} is still starting, and has nothing to report yet.")
        best, worst = _best_and_worst(folder / "samples.jsonl")
        return cls(
            status=status,
            description=read_record(folder).get("description"),
            settings=read_run_settings(folder),
            metrics=_read_metrics(folder / "metrics.jsonl"),
            evals=_read_evals(folder / "evals.jsonl"),
            best=best,
            worst=worst,
            previews=_previews(folder),
        )

    @property
    def name(self) -> str:
        return self.status.name or self.status.folder.resolve().name

    @property
    def logs_responses(self) -> bool:
        """Whether the logs hold rewards, or the lengths of responses."""
        return "reward" in self.metrics or "completions/mean_length" in self.metrics or bool(self.evals["reward"])

    @property
    def logs_only_losses(self) -> bool:
        """Whether the logs hold a loss, and nothing about responses."""
        return not self.logs_responses and ("loss" in self.metrics or bool(self.evals["loss"]))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _read_metrics(path: Path) -> dict[str, Series]:
    metrics = defaultdict(list)
    for line in read_lines(path):
        for name, value in line.items():
            if _is_number(value):
                metrics[name].append((line["step"], value))
    return dict(metrics)


def _read_evals(path: Path) -> dict[str, dict[str, Series]]:
    evals: dict[str, dict[str, Series]] = {measure: {} for measure in _MEASURES}
    for line in read_lines(path):
        for measure in _MEASURES:
            if _is_number(line.get(measure)):
                evals[measure].setdefault(line["data"], []).append((line["step"], line[measure]))
    return evals


def _best_and_worst(path: Path) -> tuple[list[Line], list[Line]]:
    """Return the samples with the highest rewards, and those with the lowest. Among equals, the latest win.

    A group gives at most one of each, since its responses tend to be alike.
    """
    best: list[tuple[float, int, Line]] = []
    worst: list[tuple[float, int, Line]] = []
    scored = (line for line in read_lines(path) if _is_number(line.get("reward")))
    groups = groupby(scored, key=lambda line: (line.get("step"), line.get("row")))
    for number, (_, group) in enumerate(groups):
        ranked = sorted(group, key=lambda line: line["reward"])
        _keep_largest(best, (ranked[-1]["reward"], number, ranked[-1]))
        _keep_largest(worst, (-ranked[0]["reward"], number, ranked[0]))
    return _largest_first(best), _largest_first(worst)


def _keep_largest(heap: list[tuple[float, int, Line]], entry: tuple[float, int, Line]) -> None:
    heapq.heappush(heap, entry)
    if len(heap) > SAMPLES_SHOWN:
        heapq.heappop(heap)


def _largest_first(heap: list[tuple[float, int, Line]]) -> list[Line]:
    return [line for _, _, line in sorted(heap, reverse=True)]


def _previews(folder: Path) -> list[Line]:
    """Return the texts that the last step sampled, and a few image grids from over the whole run."""
    lines = [line for line in read_lines(folder / "samples.jsonl") if "prompt" in line]
    previews = [line for line in lines if "completion" in line and line.get("step") == lines[-1].get("step")]
    grids = [line for line in lines if re.fullmatch(r"samples/step-\d+\.png", str(line.get("image")))]
    for grid in _evenly_spaced(grids):
        path = folder / grid["image"]
        with suppress(OSError):  # a resumed run may have just removed it
            if not path.is_symlink() and path.stat().st_size <= _MOST_IMAGE_BYTES:
                previews.append({**grid, "png": b64encode(path.read_bytes()).decode()})
    return previews


def _evenly_spaced(lines: list[Line]) -> list[Line]:
    """Pick at most `SAMPLES_SHOWN` lines, with the first and the last among them."""
    if len(lines) <= SAMPLES_SHOWN:
        return lines
    return [lines[(len(lines) - 1) * number // (SAMPLES_SHOWN - 1)] for number in range(SAMPLES_SHOWN)]
