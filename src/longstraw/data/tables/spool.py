"""A scratch file for the records of formats that cannot be read from the middle, such as gzip and CSV."""

import tempfile
import threading
import weakref
from functools import cached_property
from typing import IO

from longstraw.data.tables.table import Locator
from longstraw.errors import UserError


class Spool:
    """An anonymous temporary file of uncompressed records. It is created on first use."""

    def __init__(self) -> None:
        self._end = 0
        self._lock = threading.Lock()

    def add(self, number: int, content: bytes) -> Locator:
        """Append the record of line or row `number`, and return where it is stored."""
        locator = Locator(number, self._end, len(content))
        try:
            self._file.seek(self._end)
            rest = memoryview(content)
            while rest:  # an unbuffered write may take only a part
                written = self._file.write(rest)
                rest = rest[written:]
        except OSError as error:
            raise UserError(
                f"Cannot unpack the data in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to another folder."
            ) from None
        self._end += len(content)
        return locator

    def read(self, locator: Locator) -> bytes:
        """Return a stored record. Any thread may call this."""
        with self._lock:
            self._file.seek(locator.offset)
            return self._file.read(locator.size)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0, prefix="longstraw-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file
