"""Calling a plain function with a time limit."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from types import FrameType
from typing import Any

# Rewards use SIGALRM for time limits of their own, as math-verify does. This signal is harmless if it comes late.
_SIGNAL = getattr(signal, "SIGURG", None)  # Windows has none
_SECONDS_BETWEEN_SIGNALS = 1.0  # a function with a bare `except` may swallow one


class TimeIsUp(BaseException):
    """The time limit has passed. It is no `Exception`, so that a function's own error handling lets it through."""


def call_within(seconds: float, function: Callable[[], Any]) -> Any:
    """Return the function's result, or raise `TimeIsUp`.

    In the main thread the function is interrupted by a signal, since it may need that thread for signals of its own.
    """
    if _SIGNAL is None or threading.current_thread() is not threading.main_thread():
        return _call_in_thread(seconds, function)
    has_returned, is_late = threading.Event(), threading.Event()

    def interrupt(_signal: int, _frame: FrameType | None) -> None:
        if is_late.is_set() and not has_returned.is_set():
            raise TimeIsUp

    def watch(main_thread: int, number: int) -> None:
        delay = seconds
        while not has_returned.wait(delay):
            is_late.set()
            signal.pthread_kill(main_thread, number)
            delay = _SECONDS_BETWEEN_SIGNALS

    previous_handler = signal.signal(_SIGNAL, interrupt)
    try:
        threading.Thread(target=watch, args=(threading.get_ident(), _SIGNAL), daemon=True).start()
        result = function()
    finally:
        has_returned.set()
        signal.signal(_SIGNAL, previous_handler or signal.SIG_DFL)
    if is_late.is_set():  # it caught the interruption, so its result is that of a failure
        raise TimeIsUp
    return result


def start_in_thread(function: Callable[[], Any]) -> Future[Any]:
    """Call the function in a thread that can be abandoned, as it does not keep the process alive."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _call_in_thread(seconds: float, function: Callable[[], Any]) -> Any:
    future = start_in_thread(function)
    if not wait([future], seconds).done:
        raise TimeIsUp
    return future.result()
