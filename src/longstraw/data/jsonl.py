"""JSON Lines files, checked once and then read a row at a time."""

import codecs
import json
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from longstraw.config.encoding import detect_encoding
from longstraw.errors import UserError, brief

MAX_ROW_BYTES = 2**30
MAX_DEPTH = 100
SUFFIXES = (".jsonl", ".ndjson")


@dataclass(frozen=True, slots=True)
class Line:
    """Where a row lies. Rows of millions of tokens are not kept in memory."""

    file: "JsonLinesFile"
    number: int
    offset: int
    size: int
    checksum: int

    def __str__(self) -> str:
        return f"{self.file.path}, line {self.number}"

    def load(self) -> dict[str, Any]:
        with self.file.open() as stream:
            stream.seek(self.offset)
            content = stream.read(self.size)
        if zlib.crc32(content) != self.checksum:
            raise UserError(f"{self} has changed since the run began. Leave the data as it is while training.")
        return _parse(content, self)


class JsonLinesFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._utf8_path = path.absolute()
        with self.open() as stream:
            encoding = detect_encoding(stream.read(4))
        if encoding != "utf-8-sig":
            self._copy = tempfile.TemporaryDirectory(prefix="longstraw-")
            self._utf8_path = Path(self._copy.name) / "rows.jsonl"
            _transcode(path, encoding, self._utf8_path)

    def open(self) -> IO[bytes]:
        try:
            return self._utf8_path.open("rb")
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from None

    def rows(self) -> Iterator[tuple[Line, dict[str, Any]]]:
        # Latin-1 maps each byte to one character, so offsets are exact while LF, CRLF and CR all end a line.
        with self._utf8_path.open(encoding="latin-1", newline="") as stream:
            offset = 0
            for number, text in enumerate(iter(lambda: stream.readline(MAX_ROW_BYTES + 1), ""), start=1):
                content = text.encode("latin-1")
                line = Line(self, number, offset, len(content), zlib.crc32(content))
                offset += len(content)
                if len(content) > MAX_ROW_BYTES:
                    raise UserError(f"{line}: the row is over {MAX_ROW_BYTES:,} bytes.")
                if content.removeprefix(codecs.BOM_UTF8).strip():
                    yield line, _parse(content, line)


def find_files(location: str, setting: str) -> list[Path]:
    path = Path(location).expanduser()
    if path.is_file():
        return [path]
    if path.exists() and not path.is_dir():
        raise UserError(f"{setting} {path} is not a regular file. Rows are read more than once, so save them first.")
    if not path.is_dir():
        raise UserError(f"{setting} {path} does not exist. Give a JSON Lines file, or a folder of them.")
    files = sorted(f for f in path.iterdir() if f.suffix.lower() in SUFFIXES and not f.name.startswith("."))
    if not files:
        raise UserError(f"{setting} {path} holds no .jsonl file.")
    return files


def _transcode(source: Path, encoding: str, target: Path) -> None:
    try:
        with source.open(encoding=encoding) as text, target.open("w", encoding="utf-8") as copy:
            shutil.copyfileobj(text, copy)
    except UnicodeError:
        raise UserError(f"{source} starts as {encoding} text but is not. Save it as UTF-8.") from None


def _parse(content: bytes, line: Line) -> dict[str, Any]:
    try:
        row = json.loads(content.decode("utf-8-sig"), object_pairs_hook=_without_repeats)
        if not isinstance(row, dict):
            raise ValueError(f"it holds {brief(row, 40)}")
        _check_values(row, depth=1)
        return row
    except UnicodeDecodeError:
        raise UserError(f"{line}: not UTF-8 text. The data must be JSON Lines, saved as UTF-8.") from None
    except UnicodeEncodeError:
        raise UserError(f"{line}: a \\u escape is half of a surrogate pair, which is not text.") from None
    except RecursionError:
        raise UserError(f"{line}: the row nests deeper than {MAX_DEPTH} levels.") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError as error:
        cause = str(error)
    raise UserError(f"{line}: not a valid row ({cause}). Each line must be one JSON object.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"{brief(key)} is given two values")
    return found


def _check_values(value: Any, depth: int) -> None:
    if isinstance(value, str):
        value.isascii() or value.encode()
    elif isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_values(item, depth + 1)
