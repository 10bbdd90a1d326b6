"""What is worked out from a corpus once and kept, under a digest of all that it depends on."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from longstraw.config.settings import LongStrawConfig
from longstraw.data.supervised.records import Records
from longstraw.errors import UserError

FORMAT_VERSION = 1
_ENTRY = "entry.json"


def cached(
    config: LongStrawConfig, records: Records, recipe: Any, make: Callable[[Path], dict[str, Any]]
) -> tuple[Path, dict[str, Any]]:
    """The folder that `make` filled from these records by this `recipe`, and what it returned. Both are JSON."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "longstraw"
    top = Path(config.cache_dir or usual).expanduser().absolute()
    key = [FORMAT_VERSION, _content(records), records.mapped, config.bad_rows, recipe]
    folder = top / xxh3_128(json.dumps(key).encode()).hexdigest()
    if (facts := _facts_if_whole(folder)) is not None:
        return folder, facts
    try:
        top.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=top) as scratch:
            (partial := Path(scratch) / "entry").mkdir()
            facts = make(partial)
            entry = {"facts": facts, "files": {path.name: _of_file(path) for path in partial.iterdir()}}
            (partial / _ENTRY).write_text(json.dumps(entry), encoding="utf-8")
            if _facts_if_whole(folder) is None:  # or another run has made it meanwhile
                shutil.rmtree(folder, ignore_errors=True)
                partial.rename(folder)
    except OSError as error:
        if _facts_if_whole(folder) is None:
            raise UserError(f"Cannot write to {top}: {error.strerror}. Set cache_dir to another folder.") from None
    assert facts is not None
    return folder, facts


def _facts_if_whole(folder: Path) -> dict[str, Any] | None:
    try:
        entry = json.loads((folder / _ENTRY).read_bytes())
        return entry["facts"] if all(_of_file(folder / name) == own for name, own in entry["files"].items()) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _content(records: Records) -> list[Any]:
    """By the bytes, since a file may change and keep its size and its time."""
    tables = records.found.tables
    if paths := [table.path for table in tables if table.path]:
        try:
            return [[path.name, _of_file(path)] for path in paths]
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    found = xxh3_128()
    for record in (record for table in tables for record in table.scan()):
        found.update(ascii(record.values).encode())
    return [found.hexdigest()]


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()
