"""The errors that longstraw raises on purpose, and helpers for wording their messages."""

import re
import signal
from collections.abc import Iterable
from difflib import get_close_matches

MISSPELLING_CUTOFF = 0.8  # among many names, a lower similarity finds unrelated ones
HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none


class UserError(ValueError):
    """A mistake that the user can fix. The command prints its message alone and exits with 2."""


class UnsupportedModelError(UserError):
    """The engine cannot run this model exactly."""


class StalePagesError(RuntimeError):
    """A prompt was used after it was closed, or after the weights that read it changed."""


class UnsweptGradientError(RuntimeError):
    """A prompt was closed while it held gradient that had not reached the weights."""


class RankFailure(RuntimeError):
    """A rank died, hung or crashed. The command prints its message alone and exits with 1."""


class Stopped(KeyboardInterrupt):
    """A signal ended training. The last whole step was saved first."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}")
        self.signal_number = signal_number


def stop_signals() -> list[signal.Signals]:
    """Return the signals that stop a run. SIGHUP is one of them unless this process ignores it, as under `nohup`."""
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
    if HANG_UP and signal.getsignal(HANG_UP) != signal.SIG_IGN:
        numbers.append(HANG_UP)
    return numbers


def exit_code(error: BaseException) -> int:
    """Return the command's exit code when `error` ends it."""
    if isinstance(error, Stopped):
        return 128 + error.signal_number
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    return 2 if isinstance(error, UserError) else 1


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence that suggests the nearest known word, with a leading space, or "" if none is near."""
    nearest = get_close_matches(word.lower(), list(known), n=1, cutoff=cutoff)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def brief(value: object, limit: int = 80) -> str:
    """Return `repr(value)`, shortened to fit in a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_few(items: list[str], most: int) -> str:
    """Join at most `most` of these clauses for a message, and count the others."""
    shown = items[:most]
    if len(items) > most:
        shown.append(f"and {len(items) - most} more")
    return "; ".join(shown)


def printable(text: str) -> str:
    """Return `text` with its control characters spelled out, so that data cannot steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
