"""The heartbeat, `status.json`, which says what a live run is doing."""

import os
import platform
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

from longstraw.errors import UserError
from longstraw.monitor.terminal import Terminal
from longstraw.records.ledger import HEARTBEAT
from longstraw.records.lines import read_lines
from longstraw.records.output import replace_json
from longstraw.records.secrets import hiding_secrets
from longstraw.state.gauges import peak_bytes, used_bytes

_SECONDS_BETWEEN_BEATS = 2.0
_STEPS_TO_AVERAGE = 20
_WARNINGS_SHOWN = 3


class _Estimate(NamedTuple):
    """How long the run still takes. It is replaced as a whole, because another thread reads it."""

    end_of_this_step: float  # a time on the monotonic clock
    seconds_of_later_steps: float

    def seconds_left(self) -> float:
        return max(0.0, self.end_of_this_step - time.monotonic()) + self.seconds_of_later_steps


class Heartbeat:
    """A context in which a thread rewrites `status.json` every few seconds."""

    def __init__(self, folder: Path, terminal: Terminal, budget_bytes: int, num_steps: int) -> None:
        self._path = folder / HEARTBEAT
        self._terminal = terminal
        self._budget_bytes = budget_bytes
        self._num_steps = num_steps
        self._recent_seconds: deque[float] = deque(maxlen=_STEPS_TO_AVERAGE)
        self._estimate: _Estimate | None = None
        for line in deque(read_lines(folder / "metrics.jsonl"), _STEPS_TO_AVERAGE):  # a resumed run's last steps
            if "time/step" in line:
                self.note_step(line["step"], line["time/step"] + line.get("time/restored", 0))
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._beat_until_ended, name="longstraw-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._beat()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def note_step(self, step: int, seconds: float) -> None:
        """Estimate the time that is left, now that `step` has taken `seconds`."""
        self._recent_seconds.append(seconds)
        mean = fmean(self._recent_seconds)
        steps_left = self._num_steps - step
        self._estimate = _Estimate(time.monotonic() + mean * min(1, steps_left), mean * max(0, steps_left - 1))

    def _beat_until_ended(self) -> None:
        while not self._ended.wait(_SECONDS_BETWEEN_BEATS):
            self._beat()

    def _beat(self) -> None:
        device, estimate = self._terminal.device, self._estimate
        beat = {
            "time": time.time(),
            "host": platform.node(),
            "pid": os.getpid(),
            **self._terminal.present_phase(),
            "seconds_left": estimate.seconds_left() if estimate else None,
            "memory_bytes": used_bytes(device),
            "peak_bytes": peak_bytes(device),
            "budget_bytes": self._budget_bytes,
            "warnings": [hiding_secrets(text, dict(os.environ)) for text in self._terminal.warnings[-_WARNINGS_SHOWN:]],
        }
        with suppress(UserError):  # a full disk is reported where it matters
            replace_json(self._path, beat, durable=False)
