"""Opening a text file however it was saved: compressed or not, in UTF-8, UTF-16 or UTF-32."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from longstraw.data.tables.table import MAX_ROW_BYTES
from longstraw.errors import UserError

BYTE_ORDER_MARK = "\ufeff"


@dataclass(frozen=True)
class Text:
    """A byte that is not UTF-8 comes as a lone surrogate, and UTF-8's byte order mark is left in."""

    stream: IO[str]
    is_verbatim: bool  # encoded again as UTF-8, it is the file's own bytes
    share_done: Callable[[], float]


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[Text]:
    try:
        with path.open("rb") as raw:
            size, is_packed = max(1, path.stat().st_size), raw.peek(2).startswith(b"\x1f\x8b")
            content: Any = gzip.GzipFile(fileobj=raw) if is_packed else raw
            encoding = json.detect_encoding(content.peek(4)[:4]).removesuffix("-sig")
            errors = "surrogateescape" if encoding == "utf-8" else "strict"
            with io.TextIOWrapper(content, encoding, errors, newline) as stream:
                yield Text(stream, encoding == "utf-8" and not is_packed, lambda: raw.tell() / size)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file: {error}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} starts as {encoding} text but is not. Save it as UTF-8.") from None


def read_text(path: Path) -> str:
    """A whole document, with its lines ended by a line feed."""
    with open_text(path) as text:
        pieces, count = [], 0
        while piece := text.stream.read(2**24):
            pieces.append(piece)
            if (count := count + len(piece)) > MAX_ROW_BYTES:
                raise UserError(f"{path} is over {MAX_ROW_BYTES:,} characters.")
    if not all(map(is_text, pieces)) or any("\0" in piece for piece in pieces):
        raise UserError(f"{path} is not UTF-8 text. Save it as plain text in UTF-8.")
    return "".join(pieces).removeprefix(BYTE_ORDER_MARK)


def is_text(text: str) -> bool:
    """False if it holds a lone surrogate."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
