"""What trackers are sent, and when. Each runs in a thread of its own, so none can stop or hold up training."""

import math
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from queue import SimpleQueue
from statistics import fmean
from typing import Any, Self

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError, brief, exit_code, printable
from longstraw.train.logging.trackers import CLIENTS, PROJECT_NAMES, SAMPLE_COLUMNS, Samples, Tracked

SECONDS_TO_START = 20.0  # after which training begins without it, and what it is sent waits
SECONDS_TO_CLOSE = {False: 60.0, True: 5.0}  # by whether a signal ends the run
_MOST_FAILURES_IN_A_ROW = 5
_NOT_AVERAGED = ("step", "epoch", "num_tokens", "skipped_steps", "learning_rate", "loss_scale", "memory/")

Warn = Callable[[str], None]
Message = tuple[int, Mapping[str, float], Samples]


def require_clients(config: LongStrawConfig) -> None:
    for name in config.report_to or ():
        if name not in sys.modules and not getattr(find_spec(name), "origin", None):  # a folder of its logs has none
            raise UserError(f"report_to has {name}, which is not installed. Install longstraw[{name}].")
        if config.project and not re.fullmatch(PROJECT_NAMES.get(name, "(?s).*"), config.project):
            raise UserError(
                f"{name} refuses the project {brief(config.project)}. Use up to 100 letters, digits and -_."
            )


class Tracking:
    def __init__(self, config: LongStrawConfig, run_id: str, first_step: int, warn: Warn) -> None:
        self._config, self._warn = config, warn
        self._window: dict[str, list[float]] = defaultdict(list)  # since the last message
        self._samples: Samples = ()
        self._couriers = [_Courier(name, Tracked(config, run_id, first_step), warn) for name in config.report_to or ()]

    def __enter__(self) -> Self:
        for courier in self._couriers:  # one at a time, since importing in several threads can deadlock
            courier.start()
            courier.is_ready.wait(SECONDS_TO_START)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        deadline = time.monotonic() + SECONDS_TO_CLOSE[isinstance(error, KeyboardInterrupt)]
        self._send_window()
        self._send(exit_code(error) if error else 0)
        for courier in self._couriers:
            courier.join(max(0.0, deadline - time.monotonic()))
            if courier.is_alive():
                self._warn(f"The tracker {courier.name} did not finish in time, and may lack the last steps.")

    def add_step(self, metrics: Mapping[str, Any], samples: Samples) -> None:
        if not self._couriers:
            return
        for name, value in _numbers(metrics).items():
            self._window[name].append(value)
        self._samples = samples or self._samples
        if metrics["step"] % self._config.steps_of(self._config.logging_steps) == 0:
            self._send_window()

    def add_eval(self, step: int, data: str, summary: Mapping[str, Any]) -> None:
        self._send((step, {f"eval/{data}/{name}": value for name, value in _numbers(summary).items()}, ()))

    def add_samples(self, step: int, samples: Samples) -> None:
        """Those of text that a supervised objective drew."""
        texts = [f"{one['prompt']}\n=>\n{one['completion']}" for one in samples if "completion" in one]
        rows = [{**dict.fromkeys(SAMPLE_COLUMNS), "row": row, "completion": text} for row, text in enumerate(texts)]
        if shown := _spread(rows, self._config.report_samples):
            self._send((step, {}, shown))

    def _send_window(self) -> None:
        found = {name: own[-1] if name.startswith(_NOT_AVERAGED) else fmean(own) for name, own in self._window.items()}
        if found:
            self._send((int(found.pop("step")), found, _spread(self._samples, self._config.report_samples)))
        self._window, self._samples = defaultdict(list), ()

    def _send(self, message: Message | int) -> None:
        for courier in self._couriers:
            if courier.is_alive():
                courier.messages.put(message)


class _Courier(threading.Thread):
    def __init__(self, name: str, run: Tracked, warn: Warn) -> None:
        super().__init__(name=name, daemon=True)
        self._run, self._warn, self.is_ready = run, warn, threading.Event()
        self.messages: SimpleQueue[Message | int] = SimpleQueue()  # the last is an exit code

    def run(self) -> None:
        try:
            client, failures = CLIENTS[self.name](self._run), 0
            self.is_ready.set()
            while not isinstance(message := self.messages.get(), int):
                try:
                    client.log(*message)
                    failures = 0
                except Exception as error:
                    if (failures := failures + 1) == _MOST_FAILURES_IN_A_ROW:
                        with suppress(Exception):
                            client.close(1)
                        raise
                    self._warn(f"The tracker {self.name} missed a step ({type(error).__name__}: {error}).")
            client.close(message)
        except BaseException as error:  # a client may even call exit
            self._warn(
                f"The tracker {self.name} failed, and the run goes on without it ({type(error).__name__}: {error})."
            )
        finally:
            self.is_ready.set()


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(v) for name, v in metrics.items() if isinstance(v, int | float) and math.isfinite(v)}


def _spread(samples: Samples, count: int) -> Samples:
    """Evenly by rank, from the best to the worst."""
    ranked = sorted(samples, key=lambda sample: math.inf if sample["reward"] is None else -sample["reward"])
    places = {round(i * (len(ranked) - 1) / max(1, count - 1)) for i in range(min(count, len(ranked)))}
    chosen = ranked if count >= len(ranked) else [ranked[place] for place in sorted(places)]
    return [{**sample, "completion": printable(sample["completion"])} for sample in chosen]
