"""Claiming a run folder for one process, so that no second run can write to it."""

import errno
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Self

import psutil

from longstraw.config.runs import read_json
from longstraw.errors import UserError
from longstraw.records.output import replace_json, writing

_OWNER_FILE = "process.json"
_LOCK_FILE = "run.lock"
_CLOCK_SLACK_SECONDS = 0.5


@dataclass(frozen=True)
class Owner:
    """The process that has claimed a run folder. The fields are the keys of `process.json`.

    A process id alone may by now be another program's. The start time, counted from the boot, tells the two apart.
    """

    host: str
    boot: str
    pid: int
    started_after_boot: float

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        """Return the last process that claimed the folder and has not released it. It may be dead."""
        with suppress(UserError, KeyError, TypeError, ValueError, OverflowError):
            saved = read_json(folder / _OWNER_FILE)
            return cls(str(saved["host"]), str(saved["boot"]), int(saved["pid"]), float(saved["started_after_boot"]))
        return None

    @property
    def is_here(self) -> bool:
        """Whether the process was started on this machine."""
        return self.host == platform.node()

    def process(self) -> psutil.Process | None:
        """Return the process if it is alive on this machine."""
        if not self.is_here or self.boot != _boot_id():
            return None
        with suppress(psutil.Error, ValueError, OverflowError):
            process = psutil.Process(self.pid)
            is_same = abs(_started_after_boot(process) - self.started_after_boot) < _CLOCK_SLACK_SECONDS
            if is_same and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


def require_unclaimed(folder: Path) -> None:
    """Raise if a live process on this machine has claimed the folder."""
    owner = Owner.of(folder)
    if owner and owner.process():
        raise _in_use(folder)


@contextmanager
def claiming(folder: Path) -> Iterator[None]:
    """Claim the folder for the duration of the block.

    The system frees the lock when the process dies, and a forked child does not inherit it.
    """
    require_unclaimed(folder)
    with writing(folder):
        lock = (folder / _LOCK_FILE).open("ab")
    with lock:
        _lock(lock, folder)
        owner = Owner(platform.node(), _boot_id(), os.getpid(), _started_after_boot(psutil.Process()))
        try:
            replace_json(folder / _OWNER_FILE, asdict(owner), durable=False)
            yield
        finally:
            with suppress(OSError):
                (folder / _OWNER_FILE).unlink()


def _lock(file: IO[bytes], folder: Path) -> None:
    """Lock the file, or raise if another run has. Where there are no locks, only `process.json` guards the folder."""
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise _in_use(folder) from None


def _in_use(folder: Path) -> UserError:
    owner = Owner.of(folder)
    who = f" (process {owner.pid} on {owner.host})" if owner else ""
    return UserError(f"{folder} is in use by another run{who}. End that with `longstraw stop`, or choose another.")


def _started_after_boot(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def _boot_id() -> str:
    """Return the id of the current boot, which only Linux has."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""
