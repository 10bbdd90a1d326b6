"""JSON Lines. A plain file is read again where it lies."""

import codecs
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longstraw.data.tables.table import MAX_ROW_BYTES, BadRow, Place, Record, Spool, Values
from longstraw.data.tables.text import is_text, open_text
from longstraw.errors import UserError, brief

MAX_DEPTH = 100


class JsonLines:
    unit = "line"

    def __init__(self, path: Path, spool: Spool) -> None:
        self.name, self.path, self._spool = str(path), path.absolute(), spool
        self._is_verbatim = True

    def scan(self) -> Iterator[Record]:
        with open_text(self.path, newline="") as text:
            offset, self._is_verbatim = 0, text.is_verbatim
            for number, line in enumerate(iter(lambda: text.stream.readline(MAX_ROW_BYTES + 1), ""), start=1):
                content = line.encode(errors="surrogateescape")
                place = Place(number, offset, len(content), zlib.crc32(content))
                offset += len(content)
                if len(content) > MAX_ROW_BYTES:
                    raise UserError(f"{self.name}, line {number}: the row is over {MAX_ROW_BYTES:,} bytes.")
                if content.removeprefix(codecs.BOM_UTF8).strip():
                    place = place if text.is_verbatim else self._spool.add(number, content)
                    yield Record(place, parse_or_explain(content), text.share_done())

    def load(self, place: Place) -> Values:
        if not self._is_verbatim:
            return parse(self._spool.read(place))
        try:
            with self.path.open("rb") as file:
                file.seek(place.offset)
                content = file.read(place.size)
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror}.") from None
        if zlib.crc32(content) != place.checksum:
            raise UserError(
                f"{self.name}, line {place.number} has changed since the run began. Leave the data as it is meanwhile."
            )
        return parse(content)


def parse_or_explain(content: bytes) -> Values | BadRow:
    try:
        return parse(content)
    except BadRow as error:
        return error


def parse(content: bytes) -> Values:
    try:
        row = _DECODER.decode(content.decode("utf-8-sig"))
        if not isinstance(row, dict):
            raise ValueError(f"it holds {brief(row, 40)}")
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


def _without_repeats(pairs: list[tuple[str, Any]]) -> Values:
    found: Values = {}
    for key, value in pairs:
        if (first := found.setdefault(key, value)) is not value and first != value:
            raise ValueError(f"{brief(key)} is given two values")
    return found


def _check_values(value: Any, depth: int) -> None:
    if isinstance(value, str) and not is_text(value):
        raise BadRow("a \\u escape is half of a surrogate pair, which is not text")
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_values(item, depth + 1)


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
