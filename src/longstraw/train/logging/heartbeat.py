"""`status.json`: what a live run is doing, written every few seconds by a thread of its own."""

import os
import platform
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Self

from longstraw.errors import UserError
from longstraw.monitor.terminal import Terminal
from longstraw.records.ledger import HEARTBEAT
from longstraw.records.lines import read_lines
from longstraw.records.output import replace_json
from longstraw.records.secrets import hiding_secrets
from longstraw.state.gauges import peak_bytes, used_bytes

_SECONDS_BETWEEN_BEATS, _STEPS_TO_AVERAGE, _WARNINGS_SHOWN = 2.0, 20, 3


class Heartbeat:
    def __init__(self, folder: Path, terminal: Terminal, budget_bytes: int, num_steps: int) -> None:
        self._path, self._terminal, self.budget_bytes = folder / HEARTBEAT, terminal, budget_bytes
        self._recent: deque[float] = deque(maxlen=_STEPS_TO_AVERAGE)
        self._estimate: tuple[float, float] | None = None  # when this step should end, and the time for the rest
        self._num_steps = num_steps
        for line in deque(read_lines(folder / "metrics.jsonl"), _STEPS_TO_AVERAGE):
            self.note_step(line["step"], line["time/step"])
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._beat_on, name="longstraw-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._beat()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def note_step(self, step: int, seconds: float) -> None:
        self._recent.append(seconds)
        mean, steps_left = fmean(self._recent), self._num_steps - step
        self._estimate = time.monotonic() + mean * min(1, steps_left), mean * max(0, steps_left - 1)

    def _beat_on(self) -> None:
        while not self._ended.wait(_SECONDS_BETWEEN_BEATS):
            self._beat()

    def _beat(self) -> None:
        device, estimate = self._terminal.device, self._estimate
        beat = {
            "time": time.time(),
            "host": platform.node(),
            "pid": os.getpid(),
            **self._terminal.present_phase(),
            "seconds_left": estimate and max(0.0, estimate[0] - time.monotonic()) + estimate[1],
            "memory_bytes": used_bytes(device),
            "peak_bytes": peak_bytes(device),
            "budget_bytes": self.budget_bytes,
            "warnings": [hiding_secrets(text, dict(os.environ)) for text in self._terminal.warnings[-_WARNINGS_SHOWN:]],
        }
        with suppress(UserError):  # a full disk is reported where it matters
            replace_json(self._path, beat, durable=False)
