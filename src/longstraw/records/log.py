"""Writing `train.log`, which holds a run's messages and how it ended."""

import faulthandler
import os
import signal
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from longstraw.errors import UserError, exit_code, printable
from longstraw.records.output import writing
from longstraw.records.secrets import hiding_secrets

LOG = "train.log"
SUPERVISOR = "LONGSTRAW_SUPERVISOR"  # an environment variable with the process id of the supervisor


class Log:
    """Appends timestamped lines, with secrets hidden. A failure to write never stops the run."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / LOG

    def write(self, message: str) -> None:
        text = printable(hiding_secrets(message, os.environ)).rstrip("\n")
        with suppress(OSError), self.path.open("a", encoding="utf-8") as file:
            file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S}  {text}\n")

    def write_exit(self, code: int) -> None:
        """Log the exit code. A negative code is that of a process which a signal killed."""
        message = f"exit code {shell_exit_code(code)}"
        if code < 0:
            message += f" (killed by signal {-code}: {signal.strsignal(-code)})"
        self.write(message)


def shell_exit_code(code: int) -> int:
    """Convert a return code of `subprocess`, which is -N after signal N, to a shell's, which is 128 + N."""
    return 128 - code if code < 0 else code


def has_supervisor() -> bool:
    """Return whether the parent is the supervisor of a detached run, which copies all output to the log."""
    return os.environ.get(SUPERVISOR) == str(os.getppid())


@contextmanager
def logging_the_end(log: Log) -> Iterator[None]:
    """Log how the block ends: its exit code, and the stack of any error.

    A supervisor logs those itself, except for the stack behind a `UserError`, which the command does not print.
    """
    is_only_writer = not has_supervisor()
    with ExitStack() as cleanup:
        if not faulthandler.is_enabled():  # it records a crash in native code
            with writing(log.path.parent):
                faulthandler.enable(cleanup.enter_context(log.path.open("a")))
            cleanup.callback(faulthandler.disable)
        try:
            yield
        except BaseException as error:
            if isinstance(error, UserError) or (is_only_writer and not isinstance(error, KeyboardInterrupt)):
                log.write(traceback.format_exc())
            if is_only_writer:
                log.write_exit(exit_code(error))
            raise
        if is_only_writer:
            log.write_exit(0)
