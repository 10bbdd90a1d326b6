"""Reading a JSON Lines file that may still be growing, or whose writer was killed."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from longstraw.config.shapes import LINE_SHAPES, Shape
from longstraw.errors import UserError
from longstraw.records.output import writing

Line = dict[str, Any]


def read_lines(path: Path) -> Iterator[Line]:
    """Yield the complete lines, and skip any that is cut or damaged. A missing file has none."""
    return (line for line, _ in _lines_with_ends(path))


def keep_up_to(path: Path, keeps: Callable[[Line], bool]) -> None:
    """Truncate the file after the last complete line for which `keeps` is true."""
    end = max((end for line, end in _lines_with_ends(path) if keeps(line)), default=0)
    if path.exists():
        with writing(path.parent):
            os.truncate(path, end)


def _lines_with_ends(path: Path) -> Iterator[tuple[Line, int]]:
    """Yield each complete line that has the file's shape, with the byte offset at which it ends."""
    shape = LINE_SHAPES.get(path.name, Shape)
    end = 0
    try:
        with path.open("rb") as file:
            for text in file:
                end += len(text)
                try:
                    line = json.loads(text)
                except (ValueError, RecursionError):
                    continue
                if isinstance(line, dict) and text.endswith(b"\n") and shape.fits(line):
                    yield line, end
    except FileNotFoundError:
        return
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
