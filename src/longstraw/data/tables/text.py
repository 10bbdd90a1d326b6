"""Opening a text file however it was saved: gzipped or not, in UTF-8, UTF-16 or UTF-32."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from longstraw.data.tables.table import MAX_ROW_BYTES, BadRow
from longstraw.errors import UserError

BYTE_ORDER_MARK = "\ufeff"

_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class TextFile:
    """An open text file.

    In UTF-8, an invalid byte is read as a lone surrogate and the byte order mark is left in. So a reader can name the
    line that is faulty, and can count byte offsets.
    """

    stream: IO[str]
    is_verbatim: bool  # encoding the text as UTF-8 gives the file's own bytes
    fraction_done: Callable[[], float]


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextFile]:
    """Open a text file. A failure to read, decompress or decode it inside the block becomes a `UserError`."""
    try:
        with path.open("rb") as raw:
            size = max(1, path.stat().st_size)
            is_gzipped = raw.peek(2).startswith(_GZIP_MAGIC)
            content: Any = gzip.GzipFile(fileobj=raw) if is_gzipped else raw
            encoding = json.detect_encoding(content.peek(4)[:4]).removesuffix("-sig")
            is_utf8 = encoding == "utf-8"
            errors = "surrogateescape" if is_utf8 else "strict"
            with io.TextIOWrapper(content, encoding, errors, newline) as stream:
                yield TextFile(stream, is_utf8 and not is_gzipped, lambda: raw.tell() / size)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file: {error}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} starts as {encoding} text but is not. Save it as UTF-8.") from None


def read_text(path: Path) -> str:
    """Read a whole document. Every line ending becomes a line feed."""
    pieces = []
    characters = 0
    with open_text(path) as text:
        while piece := text.stream.read(2**24):
            pieces.append(piece)
            characters += len(piece)
            if characters > MAX_ROW_BYTES:
                raise UserError(f"{path} is over {MAX_ROW_BYTES:,} characters.")
    for piece in pieces:
        if not is_text(piece) or "\0" in piece:
            raise UserError(f"{path} is not UTF-8 text. Save it as plain text in UTF-8.")
    return "".join(pieces).removeprefix(BYTE_ORDER_MARK)


def is_text(text: str) -> bool:
    """Return whether the string is valid Unicode, which it is not if it holds a lone surrogate."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def require_text(text: str, subject: str = "it") -> None:
    """Raise `BadRow` unless the string is valid Unicode. `subject` names it in the message."""
    if not is_text(text):
        raise BadRow(f"{subject} holds half of a surrogate pair, which is not text")
