"""Writing a job's files atomically, with one clear message if that fails."""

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

PARTIAL = ".partial"  # the suffix of a file or a folder while it is being written or removed


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn a failure to write inside the block into a `UserError` that names the folder."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write to the folder {folder}: {error}") from error


def append_lines(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    """Append to a JSON Lines file."""
    with writing(path.parent), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(as_json(line)) + "\n" for line in lines)


def replace_json(path: Path, content: Mapping[str, Any], durable: bool = True) -> None:
    """Write a JSON file atomically. `durable` is as for `replacing`."""
    with replacing(path, durable) as partial:
        partial.write_text(json.dumps(as_json(content), indent=2) + "\n", encoding="utf-8")


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path at which to write a file or a new folder, and rename it to `path` once it is complete.

    With `durable`, it is synced to disk first, so that even a loss of power leaves nothing incomplete under `path`.
    """
    partial = _partial(path)
    with writing(path.parent):
        try:
            _delete(partial)
            yield partial
            if durable:
                for written in (*partial.rglob("*"), partial):
                    sync(written)
            partial.replace(path)
        finally:
            _delete(partial)
        if durable:
            sync(path.parent)


def remove(path: Path) -> None:
    """Remove a file or a folder atomically. It is renamed first, so no part of it is ever left under its name."""
    with writing(path.parent):
        partial = _partial(path)
        _delete(partial)
        path.rename(partial)
        _delete(partial)


def remove_partials(folder: Path) -> None:
    """Delete what an interrupted write or removal has left in a folder."""
    with writing(folder):
        for path in folder.glob(f"*{PARTIAL}"):
            _delete(path)


def sync(path: Path) -> None:
    """Flush a file or a folder to disk. Windows cannot sync a folder, and needs write access to sync a file."""
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def new_folder(parent: Path) -> Path:
    """Create and return a folder that is named by the time, with a number after it if that name is taken."""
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
    """Convert a value to what strict JSON can hold. NaN and infinity become None, and any other object its text."""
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
