"""The reader of JSON Lines files, and the parser of one JSON record."""

import codecs
import json
import zlib
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from longstraw.data.tables.limit import RowLimit
from longstraw.data.tables.spool import Spool
from longstraw.data.tables.table import MAX_ROW_BYTES, BadRow, Locator, Record, Values
from longstraw.data.tables.text import is_text, open_text
from longstraw.errors import UserError, brief

MAX_DEPTH = 100


class JsonLines:
    """A JSON Lines file. Plain UTF-8 is read again from the file itself, and anything else from the spool."""

    unit = "line"

    def __init__(self, path: Path, spool: Spool, limit: RowLimit) -> None:
        self.name = str(path)
        self.path = path.absolute()
        self._spool = spool
        self._limit = limit
        self._is_verbatim = True

    def scan(self) -> Iterator[Record]:
        with open_text(self.path, newline="") as text:
            self._is_verbatim = text.is_verbatim
            offset = 0
            for number in count(1):
                content = self._read_line(text.stream, number)
                if not content:
                    return
                if content.removeprefix(codecs.BOM_UTF8).strip():
                    if text.is_verbatim:
                        locator = Locator(number, offset, len(content), zlib.crc32(content))
                    else:
                        locator = self._spool.add(number, content)
                    yield Record(locator, parse_or_explain(content), text.fraction_done())
                offset += len(content)

    def load(self, locator: Locator) -> Values:
        if not self._is_verbatim:
            return parse(self._spool.read(locator))
        try:
            with self.path.open("rb") as file:
                file.seek(locator.offset)
                content = file.read(locator.size)
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror}.") from None
        if zlib.crc32(content) != locator.checksum:
            raise UserError(
                f"{self.name}, line {locator.number} has changed since the run began. "
                "Leave the data as it is meanwhile."
            )
        return parse(content)

    def _read_line(self, stream: IO[str], number: int) -> bytes:
        """Return the next line in UTF-8. One that is too long is refused without being read to its end."""
        source = f"{self.name}, line {number}"
        line = stream.readline(self._limit.most_characters + 1)
        self._limit.check(source, line)
        content = line.encode(errors="surrogateescape")
        if len(content) > MAX_ROW_BYTES:
            raise UserError(f"{source}: the row is over {MAX_ROW_BYTES:,} bytes.")
        return content


def parse_or_explain(content: bytes) -> Values | BadRow:
    """Parse one record, and return the error instead of raising it."""
    try:
        return parse(content)
    except BadRow as error:
        return error


def parse(content: bytes) -> Values:
    """Parse one JSON object in UTF-8, or raise `BadRow`."""
    try:
        row = _DECODER.decode(content.decode("utf-8-sig"))
        if not isinstance(row, dict):
            raise ValueError(f"it holds {brief(row, 40)}")
        # Walking every value is slow, so it is skipped where the bytes show that it can find nothing.
        if b"\\u" in content or content.count(b"[") + content.count(b"{") > MAX_DEPTH:
            _check_values(row, depth=1)
        return row
    except BadRow:
        raise
    except UnicodeDecodeError:
        raise BadRow("not UTF-8 text. Save the file as UTF-8") from None
    except RecursionError:
        raise BadRow(f"the row nests deeper than {MAX_DEPTH} levels") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError as error:
        cause = str(error)
    raise BadRow(f"not a valid row ({cause}). Each must be one JSON object")


def _object_without_conflicts(pairs: list[tuple[str, Any]]) -> Values:
    """Build a JSON object. A key may be repeated only with the same value."""
    values: Values = {}
    for key, value in pairs:
        first = values.setdefault(key, value)
        if first is not value and first != value:
            raise ValueError(f"{brief(key)} is given two values")
    return values


def _check_values(value: Any, depth: int) -> None:
    """Refuse lone surrogates, and nesting deeper than `MAX_DEPTH`."""
    if isinstance(value, str) and not is_text(value):
        raise BadRow("a \\u escape is half of a surrogate pair, which is not text")
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise RecursionError
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            _check_values(item, depth + 1)


_DECODER = json.JSONDecoder(object_pairs_hook=_object_without_conflicts)
