"""What every format of file gives, and the scratch file for those that cannot be read from the middle."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from longstraw.errors import UserError

MAX_ROW_BYTES = 2**30

Values = dict[str, Any]
IsRow = Callable[[Collection[str]], bool]  # whether a record with these columns is a row of some layout


class BadRow(ValueError):
    """Its message is the cause alone. Whoever catches it knows the place."""


class Place(NamedTuple):
    """Where a record lies. Records of millions of tokens are not kept in memory."""

    number: int  # of its line or row, from 1
    offset: int = 0
    size: int = 0
    checksum: int = 0


class Record(NamedTuple):
    place: Place
    values: Values | BadRow
    share_done: float  # of the table


class Table(Protocol):
    name: str
    unit: str  # what a place's number counts

    @property
    def path(self) -> Path | None: ...

    def scan(self) -> Iterator[Record]: ...

    def load(self, place: Place) -> Values: ...


class Spool:
    """A nameless file, which holds records unpacked."""

    def __init__(self) -> None:
        self._end, self._lock = 0, threading.Lock()

    def add(self, number: int, content: bytes) -> Place:
        place = Place(number, self._end, len(content))
        try:
            self._file.seek(self._end)
            rest = memoryview(content)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise UserError(
                f"Cannot unpack the data in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to another folder."
            ) from None
        self._end += len(content)
        return place

    def read(self, place: Place) -> bytes:
        """From any thread."""
        with self._lock:
            self._file.seek(place.offset)
            return self._file.read(place.size)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0, prefix="longstraw-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def source_of(table: Table, place: Place) -> str:
    return f"{table.name}, {table.unit} {place.number}" if table.unit else table.name
