"""The report's charts, as SVG. No text of a user's goes into them: the page writes every legend."""

import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from longstraw.config.units import GIB
from longstraw.report.run import Run, Series

COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #6f4e9c #555555 #8c564b #a6a600".split()

_MOST_POINTS, _MOST_MARKED = 400, 30
_STYLES = {"solid": "-", "dashed": "--", "dotted": ":"}
_NOT_PHASES = ("time/step", "time/mfu")
_LOOK: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "longstraw",
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.formatter.useoffset": False,
}


@dataclass(frozen=True)
class Key:
    label: str
    style: str  # as CSS names it


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str | None  # None where no run has the figures
    keys: list[Key] = field(default_factory=list)


def charts(runs: Sequence[Run]) -> Iterator[Chart]:
    def of_metrics(title: str, names: Mapping[str, str], unit: float = 1, from_zero: bool = False) -> Chart:
        lines = [{label: run.metrics.get(name, []) for label, name in names.items()} for run in runs]
        return _lines(title, lines, unit, from_zero)

    def held_out(measure: str) -> Chart:
        return _lines(f"Held-out {measure}", [run.evals[measure] for run in runs])

    objectives = {run.settings.get("objective", "grpo") for run in runs}
    if "grpo" in objectives:
        yield of_metrics("Reward", {"": "reward"})
        yield held_out("reward")
    yield of_metrics("Loss", {"": "loss"})
    if objectives - {"grpo"}:
        yield from map(held_out, ("loss", "perplexity"))
        yield of_metrics("Learning rate", {"": "learning_rate"}, from_zero=True)
        yield of_metrics("Balancing loss", {"": "aux_loss"})
    yield of_metrics("Gradient norm", {"": "grad_norm"}, from_zero=True)
    if "grpo" in objectives:
        yield of_metrics("KL", {"": "kl"})
        yield of_metrics("Entropy", {"": "entropy"}, from_zero=True)
        lengths = {"mean": "completions/mean_length", "longest": "completions/max_length"}
        yield of_metrics("Response length, tokens", lengths, from_zero=True)
    yield of_metrics("Prompt tokens in a step", {"": "prompt_tokens"}, from_zero=True)
    memory = {"peak": "memory/peak_bytes", "budget": "memory/budget_bytes", "predicted": "memory/predicted_peak_bytes"}
    yield of_metrics("Memory, GiB", memory, GIB, from_zero=True)
    yield of_metrics("Time of a step, seconds", {"": "time/step"}, from_zero=True)
    yield _phases(runs)
    yield of_metrics("MFU, %", {"": "time/mfu"}, 0.01, from_zero=True)


def _lines(title: str, runs: Sequence[Mapping[str, Series]], unit: float = 1, from_zero: bool = False) -> Chart:
    """A colour for each run, and a style for each label."""
    styles = dict(zip(dict.fromkeys(label for run in runs for label, line in run.items() if line), cycle(_STYLES)))
    if not styles:
        return Chart(title, None)
    with matplotlib.rc_context(_LOOK):
        axes = _axes()
        for run, colour in zip(runs, cycle(COLOURS)):
            for label, line in ((label, line) for label, line in run.items() if line):
                steps, values = _thinned(line, np.max if label in ("peak", "longest") else np.mean).T
                marker = "o" if len(line) <= _MOST_MARKED and (styles[label] == "solid" or len(line) == 1) else None
                look = {"linestyle": _STYLES[styles[label]], "marker": marker, "markersize": 3, "linewidth": 1.4}
                axes.plot(steps, values / unit, color=colour, **look)  # type: ignore[arg-type]
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.grid(axis="y", color="#e5e5e5")
        if from_zero:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        return Chart(title, _svg(axes), [Key(label, style) for label, style in styles.items() if label])


def _phases(runs: Sequence[Run]) -> Chart:
    title = "Time by phase, mean seconds a step"
    means = [
        {
            name.removeprefix("time/"): fmean(value for _, value in line)
            for name, line in run.metrics.items()
            if name.startswith("time/") and name not in _NOT_PHASES
        }
        for run in runs
    ]
    phases = sorted(
        {phase for run in means for phase, mean in run.items() if mean},
        key=lambda phase: -sum(run.get(phase, 0) for run in means),
    )
    if not phases:
        return Chart(title, None)
    with matplotlib.rc_context(_LOOK):
        axes, height = _axes(), 0.8 / len(runs)
        for number, (run, colour) in enumerate(zip(means, cycle(COLOURS))):
            places = np.arange(len(phases)) - 0.4 + (number + 0.5) * height
            axes.barh(places, [run.get(phase, 0) for phase in phases], height, color=colour)
        axes.set_yticks(range(len(phases)), [re.sub(r"[^a-z_/ ]", "?", phase)[:20] for phase in phases])
        axes.invert_yaxis()
        return Chart(title, _svg(axes))


def _thinned(line: Series, join: Callable[..., np.ndarray]) -> np.ndarray:
    """A long run's steps are joined in equal parts."""
    points = np.array(line, dtype=float)
    return np.array([join(part, axis=0) for part in np.array_split(points, min(len(points), _MOST_POINTS))])


def _axes() -> Axes:
    return Figure(figsize=(4.6, 2.5), layout="constrained").add_subplot()


def _svg(axes: Axes) -> str:
    """Inside HTML it needs no prologue and no namespaces, and so names no address."""
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    return re.sub(r' xmlns(?::\w+)?="[^"]*"', "", svg[svg.index("<svg") :])
