"""What the watchdog and the commands need from this process's handler of stop signals."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from longstraw.errors import Stopped


class SignalHandler(Protocol):
    """Turns a signal such as SIGTERM into `Stopped` in the main thread. The trainer's `Stopper` implements it."""

    def ask(self, number: int) -> None:
        """Note a signal that another rank received. Any thread may call this."""

    def pending(self) -> Stopped | None:
        """Return the exception for a signal that has arrived, if one has. Any thread may call this."""

    def deferred(self) -> AbstractContextManager[None]:
        """Return a context in which a signal is only noted, and raises nothing."""

    def at_once(self) -> AbstractContextManager[None]:
        """Return a context in which a signal raises, even inside `deferred`."""

    def interrupt(self) -> None:
        """From another thread, wake a main thread that is stuck."""

    @property
    def before_exit(self) -> Callable[[BaseException], None]:
        """The function that records why the process is about to exit without unwinding its stack."""
