"""Which process has a run folder. No second one may."""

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

_OWNER, _LOCK = "process.json", "run.lock"
_CLOCK_SLACK = 0.5  # seconds


@dataclass(frozen=True)
class Owner:
    """A process id alone may by now be another program's. Its start, counted from the boot, tells them apart."""

    host: str
    boot: str
    pid: int
    started_after_boot: float

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        """The last process that claimed the folder and has not given it back. It may be dead."""
        with suppress(UserError, KeyError, TypeError, ValueError, OverflowError):
            found = read_json(folder / _OWNER)
            return cls(str(found["host"]), str(found["boot"]), int(found["pid"]), float(found["started_after_boot"]))
        return None

    @property
    def is_here(self) -> bool:
        return self.host == platform.node()

    def process(self) -> psutil.Process | None:
        """If it is alive on this machine."""
        with suppress(psutil.Error, ValueError, OverflowError):
            found = psutil.Process(self.pid)
            gap = abs(_started_after_boot(found) - self.started_after_boot)
            is_same = self.is_here and self.boot == _boot() and gap < _CLOCK_SLACK
            return found if is_same and found.status() != psutil.STATUS_ZOMBIE else None
        return None


def require_unclaimed(folder: Path) -> None:
    if (owner := Owner.of(folder)) and owner.process():
        raise _in_use(folder)


@contextmanager
def claiming(folder: Path) -> Iterator[None]:
    """The system frees the lock when the process dies, and a process that it forks does not inherit it."""
    require_unclaimed(folder)
    with writing(folder):
        lock = (folder / _LOCK).open("ab")
    with lock:
        _lock(lock, folder)
        own = Owner(platform.node(), _boot(), os.getpid(), _started_after_boot(psutil.Process()))
        try:
            replace_json(folder / _OWNER, asdict(own), durable=False)
            yield
        finally:
            with suppress(OSError):
                (folder / _OWNER).unlink()


def _lock(file: IO[bytes], folder: Path) -> None:
    """Where a file system has no locks, the record of the owner is all that there is."""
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


def _boot() -> str:
    """Linux alone names each boot."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""
