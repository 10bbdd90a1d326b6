"""Writing a job's files, with one message if that fails."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from longstraw.errors import UserError


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write to the folder {folder}: {error}") from error


def append_lines(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    with writing(path.parent), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(_finite(line), default=str) + "\n" for line in lines)


def replace_json(path: Path, content: Mapping[str, Any]) -> None:
    """The file is whole at every moment."""
    partial = path.with_name(f"{path.name}.partial")
    with writing(path.parent):
        partial.write_text(json.dumps(_finite(content), indent=2) + "\n", encoding="utf-8")
        partial.replace(path)


def new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    for attempt in count(1):
        path = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they are written as null."""
    if isinstance(value, Mapping):
        return {str(key): _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
