"""`train.log`: what a run said, and how it ended."""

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
SUPERVISOR = "LONGSTRAW_SUPERVISOR"  # the id of a process that copies its child's output to the log


class Log:
    def __init__(self, folder: Path) -> None:
        self.path = folder / LOG

    def write(self, message: str) -> None:
        text = printable(hiding_secrets(message, os.environ)).rstrip("\n")
        with suppress(OSError), self.path.open("a", encoding="utf-8") as file:
            file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S}  {text}\n")

    def write_exit(self, code: int) -> None:
        """A negative code is that of a process which a signal killed."""
        cause = f" (killed by signal {-code}: {signal.strsignal(-code)})" if code < 0 else ""
        self.write(f"exit code {128 - code if code < 0 else code}{cause}")


def has_supervisor() -> bool:
    return os.environ.get(SUPERVISOR) == str(os.getppid())


@contextmanager
def logging_the_end(log: Log) -> Iterator[None]:
    """A supervisor sees all but the stack behind a user's mistake, which the command does not print."""
    is_alone = not has_supervisor()
    with ExitStack() as undo:
        if not faulthandler.is_enabled():  # for a crash in native code
            with writing(log.path.parent):
                faulthandler.enable(undo.enter_context(log.path.open("a")))
            undo.callback(faulthandler.disable)
        try:
            yield
        except BaseException as error:
            if isinstance(error, UserError) or (is_alone and not isinstance(error, KeyboardInterrupt)):
                log.write(traceback.format_exc())
            if is_alone:
                log.write_exit(exit_code(error))
            raise
        if is_alone:
            log.write_exit(0)
