"""Averaging the metrics of several steps."""

import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

_NOT_AVERAGED = ("step", "epoch", "num_tokens", "skipped_steps", "learning_rate", "loss_scale", "memory/")


class MetricWindow:
    """Collects the finite numbers among each step's metrics."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)

    def add(self, metrics: Mapping[str, Any]) -> None:
        for name, value in finite_numbers(metrics).items():
            self._values[name].append(value)

    def take(self) -> dict[str, float]:
        """Return each metric's mean, or the last value of one that counts up, and begin a new window."""
        numbers = {}
        for name, values in self._values.items():
            numbers[name] = values[-1] if name.startswith(_NOT_AVERAGED) else fmean(values)
        self._values.clear()
        return numbers


def finite_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in metrics.items():
        if isinstance(value, int | float) and math.isfinite(value):
            numbers[name] = float(value)
    return numbers
