"""A JSON file: an array of rows, an object that holds one such array, or rows one after another."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

from longstraw.data.tables.jsonl import MAX_DEPTH, parse, parse_or_explain
from longstraw.data.tables.table import MAX_ROW_BYTES, IsRow, Place, Record, Spool, Values
from longstraw.data.tables.text import open_text
from longstraw.errors import UserError

_PIECE_CHARACTERS = 2**16
_LONGEST_LITERAL = 16  # an error this near the end of what has been read may be a value that is cut
_BLANK = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()


class JsonValues:
    unit = "line"

    def __init__(self, path: Path, spool: Spool, is_row: IsRow) -> None:
        self.name, self.path, self._spool, self._is_row = str(path), path.absolute(), spool, is_row

    def scan(self) -> Iterator[Record]:
        with open_text(self.path) as text:
            for line, row in self._rows(_Cursor(text.stream, self.name)):
                content = row.encode(errors="surrogateescape")
                yield Record(self._spool.add(line, content), parse_or_explain(content), text.share_done())

    def load(self, place: Place) -> Values:
        return parse(self._spool.read(place))

    def _rows(self, cursor: "_Cursor") -> Iterator[tuple[int, str]]:
        while first := cursor.peek():
            if first == "[":
                yield from cursor.items()
                continue
            line, (value, text) = cursor.line, cursor.take_value()
            wrapped = _wrapped(value) if isinstance(value, dict) and not self._is_row(value) else None
            yield from [(line, text)] if wrapped is None else self._unwrap(text, line, wrapped)

    def _unwrap(self, text: str, line: int, key: str) -> Iterator[tuple[int, str]]:
        cursor = _Cursor(None, self.name, text, line)
        while cursor.take("{,") and cursor.take_value()[0] != key:
            cursor.take(":")
            cursor.take_value()
        cursor.take(":")
        return cursor.items()


def _wrapped(value: Values) -> str | None:
    """The one key that holds an array of objects."""
    keys = [key for key, held in value.items() if isinstance(held, list) and held and isinstance(held[0], dict)]
    return keys[0] if len(keys) == 1 else None


class _Cursor:
    """Reads one value at a time, so that an array is never held whole."""

    def __init__(self, stream: IO[str] | None, name: str, text: str = "", line: int = 1) -> None:
        self._stream, self._name, self._text, self._at, self.line = stream, name, text, 0, line

    def peek(self) -> str:
        """The next character that is not blank; nothing at the end."""
        while True:
            blank = _BLANK.match(self._text, self._at)
            self._move(blank.end() if blank else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, expected: str) -> str:
        found = self.peek()
        if not found or found not in expected:
            self._fail(f"expected {' or '.join(map(repr, expected))}", self._at)
        self._move(self._at + 1)
        return found

    def take_value(self) -> tuple[Any, str]:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except RecursionError:
                self._fail(f"it nests deeper than {MAX_DEPTH} levels", self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_LITERAL
                if not (is_cut and self._read_more()):
                    self._fail(error.msg.removesuffix(" at"), error.pos)
            except ValueError as error:  # a number of thousands of digits
                self._fail(str(error), self._at)
        text = self._text[self._at : end]
        self._move(end)
        return value, text

    def items(self) -> Iterator[tuple[int, str]]:
        """The line and the text of each value of an array."""
        self.take("[")
        while self.peek() != "]":
            line = self.line
            yield line, self.take_value()[1]
            if self.peek() != "]":
                self.take(",")
        self.take("]")

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_ROW_BYTES:
            self._fail(f"the row is over {MAX_ROW_BYTES:,} characters", self._at)
        more = self._stream.read(max(_PIECE_CHARACTERS, held)) if self._stream else ""
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _fail(self, cause: str, at: int) -> NoReturn:
        line = self.line + self._text.count("\n", self._at, at)
        raise UserError(f"{self._name}, line {line}: not valid JSON ({cause}).") from None
