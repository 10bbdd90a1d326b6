"""A run's output on stderr: messages, warnings and progress bars. It also times the phases."""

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
from longstraw.kernels.probing import synchronize

SECONDS_BETWEEN_LOG_LINES = 30.0  # a phase writes its first line after a sixth of that


class Terminal:
    """Shows a bar for each running phase. If stderr is not a terminal, a long phase writes a line now and then.

    `on_message` gets a copy of each message. `on_progress` is called whenever a phase advances, and may raise.
    """

    def __init__(
        self,
        on_message: Callable[[str], None] = lambda message: None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_message = on_message
        self._on_progress = on_progress
        self.device = torch.device("cpu")  # timings wait for its work; set it once the model has loaded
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

    def present_phase(self) -> dict[str, Any]:
        """Return the name and the progress of the outermost running phase, if any. Any thread may call this."""
        tasks = self._bars.tasks
        if not tasks:
            return {}
        task = tasks[0]
        done = task.percentage / 100
        return {"phase": task.description, "phase_done": done, "phase_seconds_left": task.time_remaining}

    @contextmanager
    def phase(self, name: str, total: int, unit: str = "tokens") -> Iterator[Callable[[int], None]]:
        """Time a phase and show its bar. Yield a function to call with each further count of units that are done."""
        task_id = self._bars.add_task(name, total=total, unit=unit)
        task = self._bars.tasks[-1]
        starts_display = len(self._bars.tasks) == 1 and not self._bars.disable  # the outermost phase does
        started, timed_before = time.perf_counter(), sum(self._seconds.values())
        last_line = started - SECONDS_BETWEEN_LOG_LINES * 5 / 6

        def advance(done: int) -> None:
            nonlocal last_line
            synchronize(self.device)  # or a GPU's bar would count work that is only queued
            self._bars.advance(task_id, done)
            self._on_progress()
            if self._bars.disable and time.perf_counter() - last_line >= SECONDS_BETWEEN_LOG_LINES:
                last_line = time.perf_counter()
                self.say(_progress_line(task))

        if starts_display:
            self._bars.start()
        try:
            with torch.profiler.record_function(name):
                yield advance
                synchronize(self.device)
            in_inner_phases = sum(self._seconds.values()) - timed_before
            self._seconds[name] += time.perf_counter() - started - in_inner_phases
        finally:
            if starts_display:
                self._bars.stop()
            self._bars.remove_task(task_id)

    def take_seconds(self) -> dict[str, float]:
        """Return the seconds spent in each phase since this was last called."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds

    def say(self, message: str, style: str | None = None) -> None:
        """Show a message, in a `rich` style if one is given."""
        self._on_message(message)
        self._console.print(printable(message), style=style)

    def warn(self, message: str) -> None:
        """Show a warning, unless the same one was shown before."""
        if message in self.warnings:
            return
        self.warnings.append(message)
        self.say(f"Warning: {message}", "yellow")

    def show_settings(self, settings: Mapping[str, str]) -> None:
        """Show names and values in two aligned columns."""
        width = max(map(len, settings))
        for name, value in settings.items():
            self.say(f"{name:<{width}}  {value}")

    def show_step(self, metrics: Mapping[str, Any], num_steps: int) -> None:
        """Show the line that sums up a training step."""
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
    """The column of a bar that reads "1,024/4,096  512 tokens/s"."""

    def render(self, task: Task) -> Text:
        unit = task.fields["unit"]
        rate = task.completed / task.elapsed if task.elapsed else 0.0
        decimals = 0 if rate >= 10 else 1
        return Text(f"{task.completed:,.0f}/{task.total:,.0f}  {rate:,.{decimals}f} {unit}/s")


def _progress_line(task: Task) -> str:
    """Return what a phase writes in place of its bar."""
    line = f"{task.description} {_CountAndRate().render(task)}"
    if task.time_remaining is not None:
        line += f"  {timedelta(seconds=int(task.time_remaining))} left"
    return line


def number(value: float | None, spec: str) -> str:
    """Format a metric that may be missing."""
    return "none" if value is None else format(value, spec)
