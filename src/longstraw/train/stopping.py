"""Stopping a run on a signal: at once, but never between an update and its record."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Self

from longstraw.errors import HANG_UP, Stopped, stop_signals

# Signals that are closer together count as one, because a launcher may signal both a process and its group.
_SECONDS_OF_ONE_SIGNAL = 0.05


class Stopper:
    """A context in which the first stop signal raises `Stopped` in the main thread, and the second ends the process.

    `before_exit` is called with the cause when the process is about to exit without unwinding its stack.
    """

    def __init__(self, before_exit: Callable[[BaseException], None] = lambda cause: None) -> None:
        self.before_exit = before_exit
        self._own_signal = 0  # the number of the first signal to this process
        self._own_signal_time = 0.0
        self._forwarded_signal = 0  # the number of a signal to another rank
        self._defers = False
        self._has_handlers = False
        self._pid = os.getpid()
        self._restore_handlers = ExitStack()

    def __enter__(self) -> Self:
        self._has_handlers = threading.current_thread() is threading.main_thread()  # no other may set handlers
        if self._has_handlers:
            for number in stop_signals():
                previous_handler = signal.signal(number, self._handle) or signal.SIG_DFL
                self._restore_handlers.callback(signal.signal, number, previous_handler)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_handlers.close()

    def check(self) -> None:
        """Raise `Stopped` for a signal that was deferred, or whose exception other code has swallowed."""
        if not self._defers and (stopped := self.pending()):
            raise stopped

    def pending(self) -> Stopped | None:
        """Return the exception for a signal that has arrived, if one has. Any thread may call this."""
        number = self._own_signal or self._forwarded_signal
        return Stopped(number) if number else None

    def ask(self, number: int) -> None:
        """Note a signal that another rank received. It is not counted, as this rank may yet get the same one."""
        self._forwarded_signal = number

    def interrupt(self) -> None:
        """From another thread, wake a main thread that is stuck."""
        if self._has_handlers and hasattr(signal, "pthread_kill"):
            self._defers = False
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def deferred(self) -> AbstractContextManager[None]:
        """Only note a first signal during the block. The next `check` raises it."""
        return self._deferring(True)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Raise a signal as it comes during the block, or one that has come, even inside `deferred`."""
        with self._deferring(False):
            self.check()
            yield

    def defer_from_now(self) -> None:
        """Only note a first signal from now on."""
        self._defers = True

    @contextmanager
    def _deferring(self, defers: bool) -> Iterator[None]:
        was_deferring = self._defers
        self._defers = defers
        try:
            yield
        finally:
            self._defers = was_deferring

    def _handle(self, number: int, _frame: object) -> None:
        if os.getpid() != self._pid:  # this is a process that a reward function forked
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif not self._own_signal:
            self._own_signal, self._own_signal_time = number, time.monotonic()
            self.check()
        elif number == HANG_UP:  # a terminal that closes sends it more than once, and that is no wish to skip the save
            return
        elif time.monotonic() - self._own_signal_time > _SECONDS_OF_ONE_SIGNAL:
            try:
                self.before_exit(Stopped(number))
            finally:
                os._exit(128 + number)
