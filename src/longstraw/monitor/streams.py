"""Going on when nobody reads stdout or stderr any more, as after `| head` has ended or a terminal has closed."""

import errno
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


@contextmanager
def dropping_unread_output() -> Iterator[None]:
    """During the block, drop what is printed to a stream whose reader has gone, instead of raising.

    That includes what rewards and libraries print.
    """
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream is None:  # the process was started without it
                continue
            guarded: Any = _GuardedStream(stream)
            stack.enter_context(redirect(guarded))
            stack.callback(guarded.flush)  # or Python would meet the error as it exits
        yield


class _GuardedStream:
    """Stands in for a text stream, and points its file descriptor at the null device once its reader has gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._noticing_a_lost_reader():
            self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        with self._noticing_a_lost_reader():
            self._stream.flush()

    @contextmanager
    def _noticing_a_lost_reader(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not (isinstance(error, ConnectionError) or error.errno == errno.EIO):  # a closed terminal gives EIO
                raise
            with suppress(OSError), open(os.devnull, "wb") as null:  # noqa: PTH123
                os.dup2(null.fileno(), self._stream.fileno())
