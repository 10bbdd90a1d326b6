"""The interface that the reader of every file format implements."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

MAX_ROW_BYTES = 2**30

Values = dict[str, Any]  # one record, by column name
IsRow = Callable[[Collection[str]], bool]  # whether a record with these columns fits some layout


class BadRow(ValueError):
    """A record cannot be used. The message gives only the cause: whoever catches it adds the file and the line."""


class Struct(dict[str, Any]):
    """A mapping that was read from an Arrow struct. There, None also stands for a field that only other rows have."""


class Locator(NamedTuple):
    """Where to find a record again. Records may have millions of tokens, so they are not kept in memory."""

    number: int  # the number of the record's line or row, from 1
    offset: int = 0  # the position in bytes, in the file or in the spool
    size: int = 0
    checksum: int = 0


class Record(NamedTuple):
    """One result of a scan. A faulty record carries its error, so that the caller can skip it and go on."""

    locator: Locator
    values: Values | BadRow
    fraction_done: float  # the share of the table that has been scanned


class Table(Protocol):
    """The records of one file, or of one object in Python."""

    name: str  # what messages call the table
    unit: str  # what a locator's number counts: "line", "row", or "" if there is only one record

    @property
    def path(self) -> Path | None:
        """The absolute path of the file, or None if the records do not come from a local file."""

    def scan(self) -> Iterator[Record]:
        """Yield every record, in order."""

    def load(self, locator: Locator) -> Values:
        """Read again a record that `scan` has yielded."""


def source_of(table: Table, locator: Locator) -> str:
    """Name a record in a message, as in "train.jsonl, line 3"."""
    if not table.unit:
        return table.name
    return f"{table.name}, {table.unit} {locator.number}"
