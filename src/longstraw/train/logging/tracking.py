"""Sending metrics and samples to the trackers. Each has a thread of its own, so none can stop or delay training."""

import math
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Any, Self

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError, brief, exit_code, printable
from longstraw.train.logging.trackers import CLIENTS, PROJECT_NAMES, SAMPLE_COLUMNS, Client, Samples, TrackedRun
from longstraw.train.logging.window import MetricWindow, finite_numbers

SECONDS_TO_START = 20.0  # after that, training begins and the tracker's messages wait in its queue
SECONDS_TO_CLOSE = {False: 60.0, True: 5.0}  # indexed by whether a signal ends the run
_MOST_FAILURES_IN_A_ROW = 5

Warn = Callable[[str], None]
Message = tuple[int, Mapping[str, float], Samples]  # the arguments of `Client.log`


def require_clients(config: LongStrawConfig) -> None:
    """Raise if a tracker in `report_to` is not installed, or would refuse the project's name."""
    for name in config.report_to or ():
        if not _is_installed(name):
            raise UserError(f"report_to has {name}, which is not installed. Install longstraw[{name}].")
        if config.project and name in PROJECT_NAMES and not re.fullmatch(PROJECT_NAMES[name], config.project):
            raise UserError(
                f"{name} refuses the project {brief(config.project)}. Use up to 100 letters, digits and -_."
            )


class Tracking:
    """A context in which the trackers run. A step's metrics are averaged over `logging_steps` before they are sent."""

    def __init__(self, config: LongStrawConfig, run_id: str, first_step: int, warn: Warn) -> None:
        self._config = config
        self._warn = warn
        self._window = MetricWindow()  # since the last message
        self._samples: Samples = ()  # the latest in the window
        run = TrackedRun(config, run_id, first_step)
        self._threads = [_TrackerThread(name, run, warn) for name in config.report_to or ()]

    def __enter__(self) -> Self:
        for thread in self._threads:  # one at a time, since importing in several threads can deadlock
            thread.start()
            thread.is_ready.wait(SECONDS_TO_START)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        deadline = time.monotonic() + SECONDS_TO_CLOSE[isinstance(error, KeyboardInterrupt)]
        self._send_window()
        self._send(exit_code(error) if error else 0)
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                self._warn(f"The tracker {thread.name} did not finish in time, and may lack the last steps.")

    def add_step(self, metrics: Mapping[str, Any], samples: Samples) -> None:
        if not self._threads:
            return
        self._window.add(metrics)
        self._samples = samples or self._samples
        if metrics["step"] % self._config.steps_of(self._config.logging_steps) == 0:
            self._send_window()

    def add_eval(self, step: int, data: str, summary: Mapping[str, Any]) -> None:
        """Send the summary of the held-out set that is named `data`."""
        numbers = {f"eval/{data}/{name}": value for name, value in finite_numbers(summary).items()}
        self._send((step, numbers, ()))

    def add_samples(self, step: int, samples: Samples) -> None:
        """Send the samples that an evaluator drew. Only text is sent, and images are not."""
        texts = [f"{sample['prompt']}\n=>\n{sample['completion']}" for sample in samples if "completion" in sample]
        rows = [{**dict.fromkeys(SAMPLE_COLUMNS), "row": row, "completion": text} for row, text in enumerate(texts)]
        if shown := _choose_samples(rows, self._config.report_samples):
            self._send((step, {}, shown))

    def _send_window(self) -> None:
        if numbers := self._window.take():
            step = int(numbers.pop("step"))
            self._send((step, numbers, _choose_samples(self._samples, self._config.report_samples)))
        self._samples = ()

    def _send(self, message: Message | int) -> None:
        for thread in self._threads:
            if thread.is_alive():
                thread.messages.put(message)


class _TrackerThread(threading.Thread):
    """Creates one tracker's client and passes `messages` to it. The last message is the run's exit code."""

    def __init__(self, name: str, run: TrackedRun, warn: Warn) -> None:
        super().__init__(name=name, daemon=True)
        self._run = run
        self._warn = warn
        self.is_ready = threading.Event()
        self.messages: SimpleQueue[Message | int] = SimpleQueue()

    def run(self) -> None:
        try:
            client = CLIENTS[self.name](self._run)
            self.is_ready.set()
            self._pass_messages(client)
        except BaseException as error:  # a client may even call exit
            self._warn(
                f"The tracker {self.name} failed, and the run goes on without it ({type(error).__name__}: {error})."
            )
        finally:
            self.is_ready.set()

    def _pass_messages(self, client: Client) -> None:
        failures_in_a_row = 0
        while True:
            message = self.messages.get()
            if isinstance(message, int):
                client.close(message)
                return
            try:
                client.log(*message)
                failures_in_a_row = 0
            except Exception as error:
                failures_in_a_row += 1
                if failures_in_a_row == _MOST_FAILURES_IN_A_ROW:
                    with suppress(Exception):
                        client.close(1)
                    raise
                self._warn(f"The tracker {self.name} missed a step ({type(error).__name__}: {error}).")


def _is_installed(package: str) -> bool:
    if package in sys.modules:
        return True
    spec = find_spec(package)
    return spec is not None and bool(spec.origin)  # a folder of logs with the package's name has no origin


def _choose_samples(samples: Samples, count: int) -> Samples:
    """Return at most `count` samples, evenly spaced from the highest reward to the lowest."""
    chosen = sorted(samples, key=lambda sample: math.inf if sample["reward"] is None else -sample["reward"])
    if count < len(chosen):
        indices = {round(number * (len(chosen) - 1) / max(1, count - 1)) for number in range(count)}
        chosen = [chosen[index] for index in sorted(indices)]
    return [{**sample, "completion": printable(sample["completion"])} for sample in chosen]
