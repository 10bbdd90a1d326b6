"""Drawing the report's charts as SVG. No user's text goes into them: the page writes every legend, and escapes it."""

import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from longstraw.config.units import GIB
from longstraw.report.run import RunHistory, Series

COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #6f4e9c #555555 #8c564b #a6a600".split()

_MOST_POINTS = 400
_MOST_POINTS_WITH_MARKERS = 30
_STYLES = {"solid": "-", "dashed": "--", "dotted": ":"}  # matplotlib's line styles, by their names in CSS
_MAXIMA = ("peak", "longest")  # the labels of series that are thinned by their maximum, and not by their mean
_NOT_PHASES = ("time/step", "time/mfu", "time/restored")
_RC_PARAMS: Any = {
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
class LegendEntry:
    """The label of one line style in a chart."""

    label: str
    style: str  # the line's CSS border style


@dataclass(frozen=True)
class Chart:
    """One figure of the page."""

    title: str
    svg: str | None  # None if no run has recorded its metrics
    legend: list[LegendEntry] = field(default_factory=list)


def charts(runs: Sequence[RunHistory]) -> Iterator[Chart]:
    """Yield the charts in page order. What the runs' logs hold decides which there are."""

    def of_metrics(title: str, names: Mapping[str, str], unit: float = 1, from_zero: bool = False) -> Chart:
        """Chart several metrics. `names` maps each one's label in the legend to its name in the log."""
        series = []
        for run in runs:
            series.append({label: run.metrics[name] for label, name in names.items() if name in run.metrics})
        return _line_chart(title, series, unit, from_zero)

    def of_metric(title: str, name: str, unit: float = 1, from_zero: bool = False) -> Chart:
        return of_metrics(title, {"": name}, unit, from_zero)

    def held_out(measure: str) -> Chart:
        return _line_chart(f"Held-out {measure}", [run.evals[measure] for run in runs])

    has_responses = any(run.logs_responses for run in runs)
    if has_responses:
        yield of_metric("Reward", "reward")
        yield held_out("reward")
    yield of_metric("Loss", "loss")
    if any(run.logs_only_losses for run in runs):
        yield held_out("loss")
        yield held_out("perplexity")
        yield of_metric("Learning rate", "learning_rate", from_zero=True)
        yield of_metric("Balancing loss", "aux_loss")
    elif any(run.evals["loss"] for run in runs):
        yield held_out("loss")
    yield of_metric("Gradient norm", "grad_norm", from_zero=True)
    if has_responses:
        yield of_metric("KL", "kl")
        yield of_metric("Entropy", "entropy", from_zero=True)
        lengths = {"mean": "completions/mean_length", "longest": "completions/max_length"}
        yield of_metrics("Response length, tokens", lengths, from_zero=True)
    yield of_metric("Prompt tokens in a step", "prompt_tokens", from_zero=True)
    memory = {"peak": "memory/peak_bytes", "budget": "memory/budget_bytes", "predicted": "memory/predicted_peak_bytes"}
    yield of_metrics("Memory, GiB", memory, unit=GIB, from_zero=True)
    yield of_metric("Time of a step, seconds", "time/step", from_zero=True)
    yield _phase_chart(runs)
    yield of_metric("MFU, %", "time/mfu", unit=0.01, from_zero=True)


def _line_chart(title: str, runs: Sequence[Mapping[str, Series]], unit: float = 1, from_zero: bool = False) -> Chart:
    """Plot each run's series against the step, with a colour for each run and a line style for each label."""
    labels = dict.fromkeys(chain.from_iterable(runs))
    if not labels:
        return Chart(title, None)
    styles = dict(zip(labels, cycle(_STYLES)))
    with matplotlib.rc_context(_RC_PARAMS):
        axes = _axes()
        for run, colour in zip(runs, cycle(COLOURS)):
            for label, series in run.items():
                steps, values = _thinned(series, np.max if label in _MAXIMA else np.mean).T
                style = styles[label]
                marker = _marker(len(series), style)
                axes.plot(
                    steps, values / unit, color=colour, linestyle=_STYLES[style], linewidth=1.4, marker=marker, ms=3
                )
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.grid(axis="y", color="#e5e5e5")
        if from_zero:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        legend = [LegendEntry(label, style) for label, style in styles.items() if label]
        return Chart(title, _svg(axes), legend)


def _marker(points: int, style: str) -> str | None:
    """Mark the points of a short solid line, and a single point, which would otherwise not show."""
    if points == 1 or (style == "solid" and points <= _MOST_POINTS_WITH_MARKERS):
        return "o"
    return None


def _phase_chart(runs: Sequence[RunHistory]) -> Chart:
    """Draw a bar for each phase of each run, with the slowest phase first."""
    title = "Time by phase, mean seconds a step"
    means = [_mean_phase_seconds(run) for run in runs]
    totals: dict[str, float] = {}
    for run_means in means:
        for phase, seconds in run_means.items():
            if seconds:
                totals[phase] = totals.get(phase, 0) + seconds
    if not totals:
        return Chart(title, None)
    phases = sorted(totals, key=lambda phase: -totals[phase])
    bar_height = 0.8 / len(runs)
    with matplotlib.rc_context(_RC_PARAMS):
        axes = _axes()
        for number, (run_means, colour) in enumerate(zip(means, cycle(COLOURS))):
            centres = np.arange(len(phases)) - 0.4 + (number + 0.5) * bar_height
            axes.barh(centres, [run_means.get(phase, 0) for phase in phases], bar_height, color=colour)
        labels = [re.sub(r"[^a-z_/ ]", "?", phase)[:20] for phase in phases]  # the names come from a file
        axes.set_yticks(range(len(phases)), labels)
        axes.invert_yaxis()
        return Chart(title, _svg(axes))


def _mean_phase_seconds(run: RunHistory) -> dict[str, float]:
    means = {}
    for name, series in run.metrics.items():
        if name.startswith("time/") and name not in _NOT_PHASES:
            means[name.removeprefix("time/")] = fmean(value for _, value in series)
    return means


def _thinned(series: Series, reduce: Callable[..., np.ndarray]) -> np.ndarray:
    """Return [points, 2]. A long series is cut into `_MOST_POINTS` equal parts, and each is reduced to one point."""
    points = np.array(series, dtype=float)
    parts = np.array_split(points, min(len(points), _MOST_POINTS))
    return np.array([reduce(part, axis=0) for part in parts])


def _axes() -> Axes:
    return Figure(figsize=(4.6, 2.5), layout="constrained").add_subplot()


def _svg(axes: Axes) -> str:
    """Return the figure as inline SVG. Inside HTML it needs no prologue and no namespaces, and so holds no URL."""
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    return re.sub(r' xmlns(?::\w+)?="[^"]*"', "", svg[svg.index("<svg") :])
