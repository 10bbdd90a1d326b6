"""Writing a job's files, with one message if that fails."""

import errno
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from longstraw.errors import UserError

PARTIAL = ".partial"


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write to the folder {folder}: {error}") from error


def append_lines(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    with writing(path.parent), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(as_json(line)) + "\n" for line in lines)


def replace_json(path: Path, content: Mapping[str, Any], durable: bool = True) -> None:
    with replacing(path, durable) as partial:
        partial.write_text(json.dumps(as_json(content), indent=2) + "\n", encoding="utf-8")


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields where to write a file, or a folder that is new. It appears under `path` only once it is whole.

    If `durable`, that holds through a loss of power too.
    """
    partial = _partial(path)
    with writing(path.parent):
        try:
            _delete(partial)
            yield partial
            for each in (*partial.rglob("*"), partial) if durable else ():
                sync(each)
            partial.replace(path)
        finally:
            _delete(partial)
        if durable:
            sync(path.parent)


def remove(path: Path) -> None:
    """No part of it is ever left under its name."""
    with writing(path.parent):
        _delete(_partial(path))
        _delete(path.rename(_partial(path)))


def remove_partials(folder: Path) -> None:
    with writing(folder):
        for path in folder.glob(f"*{PARTIAL}"):
            _delete(path)


def sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if os.name != "nt" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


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


def as_json(value: Any) -> Any:
    """JSON has no NaN or infinity; they are written as null. Any other object is written as its text."""
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def _partial(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
