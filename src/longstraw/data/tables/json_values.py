"""The reader of JSON files: an array of rows, an object that holds one such array, or rows one after another.

The standard library parses every value. The cursor here only cuts the stream into rows and counts lines. `ijson` (3.6)
cannot take its place:

- It gives no line for a value or for an error, so a faulty row could not be named.
- It refuses the whole file for a `NaN` or an `Infinity`, which Python's `json.dump` writes, and for one byte that is
  not UTF-8, where `bad_rows: skip` needs to skip one row.
- Its C backend silently turns a lone surrogate into "?", and with `use_float` refuses integers over 64 bits.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

from longstraw.data.tables.jsonl import MAX_DEPTH, parse, parse_or_explain
from longstraw.data.tables.limit import RowLimit
from longstraw.data.tables.spool import Spool
from longstraw.data.tables.table import MAX_ROW_BYTES, IsRow, Locator, Record, Values
from longstraw.data.tables.text import open_text
from longstraw.errors import UserError

_PIECE_CHARACTERS = 2**16
_LONGEST_LITERAL = 16  # an error this near the end of the buffer may only mean that the value is not all read yet
_BLANK = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()


class JsonValues:
    """A JSON file. The text of each row is copied to the spool."""

    unit = "line"

    def __init__(self, path: Path, spool: Spool, is_row: IsRow, limit: RowLimit) -> None:
        self.name = str(path)
        self.path = path.absolute()
        self._spool = spool
        self._is_row = is_row
        self._limit = limit

    def scan(self) -> Iterator[Record]:
        with open_text(self.path) as text:
            for line, row in self._rows(_Cursor(text.stream, self.name, self._limit)):
                content = row.encode(errors="surrogateescape")
                yield Record(self._spool.add(line, content), parse_or_explain(content), text.fraction_done())

    def load(self, locator: Locator) -> Values:
        return parse(self._spool.read(locator))

    def _rows(self, cursor: "_Cursor") -> Iterator[tuple[int, str]]:
        """Yield the first line and the text of each row."""
        while first := cursor.peek():
            if first == "[":
                yield from cursor.items()
                continue
            line = cursor.line
            value, text = cursor.take_value()
            key = None
            if isinstance(value, dict) and not self._is_row(value):
                key = _key_of_rows(value)
            if key is None:
                yield line, text
            else:
                yield from self._rows_under_key(text, line, key)

    def _rows_under_key(self, text: str, line: int, key: str) -> Iterator[tuple[int, str]]:
        """Go through the object `text`, which starts on `line`, a second time to find the lines of its rows."""
        cursor = _Cursor(None, self.name, self._limit, text, line)
        while True:
            cursor.take("{,")
            name, _ = cursor.take_value()
            cursor.take(":")
            if name == key:
                return cursor.items()
            cursor.take_value()


def _key_of_rows(wrapper: Values) -> str | None:
    """Return the key that holds an array of objects, if exactly one does."""
    keys = []
    for key, value in wrapper.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            keys.append(key)
    return keys[0] if len(keys) == 1 else None


class _Cursor:
    """A position in JSON text. It reads one value at a time, so that an array is never held whole."""

    def __init__(self, stream: IO[str] | None, name: str, limit: RowLimit, text: str = "", line: int = 1) -> None:
        self.line = line
        self._stream = stream
        self._name = name
        self._limit = limit
        self._buffer = text
        self._position = 0

    def peek(self) -> str:
        """Skip blanks and return the next character, or "" at the end."""
        while True:
            if blank := _BLANK.match(self._buffer, self._position):
                self._move_to(blank.end())
            if self._position < len(self._buffer):
                return self._buffer[self._position]
            if not self._read_more():
                return ""

    def take(self, expected: str) -> None:
        """Consume the next character, which must be one of those in `expected`."""
        character = self.peek()
        if not character or character not in expected:
            self._fail(f"expected {' or '.join(map(repr, expected))}", self._position)
        self._move_to(self._position + 1)

    def take_value(self) -> tuple[Any, str]:
        """Consume one JSON value, and return it with its text."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
                break
            except RecursionError:
                self._fail(f"it nests deeper than {MAX_DEPTH} levels", self._position)
            except json.JSONDecodeError as error:
                is_near_end = error.pos >= len(self._buffer) - _LONGEST_LITERAL
                may_be_incomplete = is_near_end or error.msg.startswith("Unterminated")
                if not (may_be_incomplete and self._read_more()):
                    self._fail(error.msg.removesuffix(" at"), error.pos)
            except ValueError as error:  # a number of thousands of digits
                self._fail(str(error), self._position)
        text = self._buffer[self._position : end]
        self._move_to(end)
        return value, text

    def items(self) -> Iterator[tuple[int, str]]:
        """Consume an array, and yield the first line and the text of each of its values."""
        self.take("[")
        while self.peek() != "]":
            line = self.line
            _, text = self.take_value()
            yield line, text
            if self.peek() != "]":
                self.take(",")
        self.take("]")

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Return whether there was more. The unread part doubles up to the limit, so a value is parsed few times."""
        unread = len(self._buffer) - self._position
        if unread > MAX_ROW_BYTES:
            self._fail(f"the row is over {MAX_ROW_BYTES:,} characters", self._position)
        if self._stream is None:
            return False
        rest = self._buffer[self._position :]
        self._limit.check(f"{self._name}, line {self.line}", rest)
        room = self._limit.most_characters - unread
        more = self._stream.read(max(_PIECE_CHARACTERS, min(unread, room)))
        if more:
            self._buffer = rest + more
            self._position = 0
        return bool(more)

    def _fail(self, cause: str, position: int) -> NoReturn:
        line = self.line + self._buffer.count("\n", self._position, position)
        raise UserError(f"{self._name}, line {line}: not valid JSON ({cause}).") from None
