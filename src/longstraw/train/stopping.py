"""Ending a run on a signal: at once, but never between an update and its record."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from longstraw.errors import STOP_SIGNALS, Stopped

_SECONDS_OF_ONE_SIGNAL = 0.05  # a launcher may signal both a process and its group


class Stopper:
    """The first signal raises `Stopped` wherever the main thread is. The second ends the process."""

    def __init__(self) -> None:
        self.before_exit: Callable[[BaseException], None] = lambda error: None  # of an exit that unwinds nothing
        self.on_signal: Callable[[int], None] = lambda number: None
        self._signal, self._asked, self._time, self._defers = 0, 0, 0.0, False
        self._pid, self._undo = os.getpid(), ExitStack()

    def __enter__(self) -> Self:
        self._is_listening = threading.current_thread() is threading.main_thread()
        for number in STOP_SIGNALS if self._is_listening else ():
            self._undo.callback(signal.signal, number, signal.signal(number, self._handle) or signal.SIG_DFL)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def check(self) -> None:
        """For a signal that was deferred, or whose exception some other code swallowed."""
        if not self._defers and (stopped := self.pending()):
            raise stopped

    def pending(self) -> Stopped | None:
        return Stopped(number) if (number := self._signal or self._asked) else None

    def ask(self, number: int) -> None:
        """From any thread, for a signal that another rank was sent. This one may yet get its own."""
        self._asked = number

    def interrupt(self) -> None:
        """From another thread, for a main thread that is stuck."""
        if self._is_listening and hasattr(signal, "pthread_kill"):
            self._defers = False
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        before, self._defers = self._defers, True
        try:
            yield
        finally:
            self._defers = before

    def defer_from_now(self) -> None:
        self._defers = True

    def _handle(self, number: int, _frame: object) -> None:
        if os.getpid() != self._pid:  # a process that a reward forked
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif not self._signal:
            self._signal, self._time = number, time.monotonic()
            self.on_signal(number)
            self.check()
        elif time.monotonic() - self._time > _SECONDS_OF_ONE_SIGNAL:
            try:
                self.before_exit(Stopped(number))
            finally:
                os._exit(128 + number)
