"""What a run shows on stderr, and the time its phases take."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn, TimeRemainingColumn
from rich.text import Text

from longstraw.config.units import size
from longstraw.errors import printable
from longstraw.models.devices import synchronize

SECONDS_BETWEEN_LOG_LINES = 30.0  # the first comes after a sixth of that


class Terminal:
    """Shows a bar for each running phase. Where stderr is a file, a long phase writes a line now and then."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bars = Progress(
            TextColumn("{task.description:<9}"),
            BarColumn(),
            _CountAndRate(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=300,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._seconds: dict[str, float] = defaultdict(float)
        self.warnings: list[str] = []  # each is shown once
        self._said: list[str] = []
        self._copy: Callable[[str], None] = self._said.append
        self.on_progress: list[Callable[[], None]] = []

    def copy_to(self, write: Callable[[str], None]) -> None:
        """All that it has said, and will say."""
        self._copy = write
        while self._said:
            write(self._said.pop(0))

    def present_phase(self) -> dict[str, Any]:
        """The outermost. Any thread may ask."""
        for task in self._bars.tasks:
            done = task.percentage / 100
            return {"phase": task.description, "phase_done": done, "phase_seconds_left": task.time_remaining}
        return {}

    @contextmanager
    def phase(self, name: str, total: int, unit: str = "tokens") -> Iterator[Callable[[int], None]]:
        task_id = self._bars.add_task(name, total=total, unit=unit)
        task = self._bars.tasks[-1]
        outermost = len(self._bars.tasks) == 1
        started = time.perf_counter()
        last_line = started - SECONDS_BETWEEN_LOG_LINES * 5 / 6

        def advance(done: int) -> None:
            nonlocal last_line
            synchronize(self.device)  # or a GPU's bar would count work that is only queued
            self._bars.advance(task_id, done)
            for listener in self.on_progress:
                listener()
            if self._bars.disable and time.perf_counter() - last_line >= SECONDS_BETWEEN_LOG_LINES:
                last_line = time.perf_counter()
                left = "" if task.time_remaining is None else f"  {timedelta(seconds=int(task.time_remaining))} left"
                self.say(f"{name} {_CountAndRate().render(task)}{left}")

        if outermost and not self._bars.disable:
            self._bars.start()
        try:
            with torch.profiler.record_function(name):
                yield advance
                synchronize(self.device)
            self._seconds[name] += time.perf_counter() - started
        finally:
            if outermost and not self._bars.disable:
                self._bars.stop()
            self._bars.remove_task(task_id)

    def take_seconds(self) -> dict[str, float]:
        """The time in each phase since this was last called."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds

    def say(self, message: str, style: str | None = None) -> None:
        self._copy(message)
        self._console.print(printable(message), style=style)

    def warn(self, message: str) -> None:
        if message in self.warnings:
            return
        self.warnings.append(message)
        self.say(f"Warning: {message}", "yellow")

    def show_settings(self, settings: Mapping[str, str]) -> None:
        width = max(map(len, settings))
        for name, value in settings.items():
            self.say(f"{name:<{width}}  {value}")

    def show_step(self, metrics: Mapping[str, Any], num_steps: int) -> None:
        reward = f"reward {number(metrics['reward'], '.3f')}  " if "reward" in metrics else ""
        self.say(
            f"step {metrics['step']}/{num_steps}  {reward}"
            f"loss {metrics['loss']:z.4f}  grad_norm {metrics['grad_norm']:.3g}  {metrics['time/step']:.1f} s  "
            f"device {size(metrics['memory/peak_bytes'])} peak ({size(metrics['memory/predicted_peak_bytes'])} "
            f"predicted)  host {size(metrics['memory/host_bytes'])}"
        )
        if not math.isfinite(metrics["grad_norm"]):
            self.warn(f"The gradient was not finite, so this step was skipped ({metrics['skipped_steps']} so far).")


class _CountAndRate(ProgressColumn):
    def render(self, task: Task) -> Text:
        unit = task.fields["unit"]
        rate = task.completed / task.elapsed if task.elapsed else 0.0
        return Text(f"{task.completed:,.0f}/{task.total:,.0f}  {rate:,.{0 if rate >= 10 else 1}f} {unit}/s")


def number(value: float | None, spec: str) -> str:
    return "none" if value is None else format(value, spec)
