"""The on-disk cache of what is computed from a corpus, such as its tokens, keyed by a hash of the inputs."""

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
_MANIFEST = "entry.json"


def cached(
    config: LongStrawConfig, records: Records, recipe: Any, make: Callable[[Path], dict[str, Any]]
) -> tuple[Path, dict[str, Any]]:
    """Return the folder and the metadata of the cache entry for `records` and `recipe`.

    If the entry is missing or damaged, `make` is called to fill a folder and return the metadata. `recipe` must hold
    everything but the records that the result depends on. Both it and the metadata must be JSON.
    """
    root = _cache_root(config)
    key = [FORMAT_VERSION, _content_hashes(records), records.mapped, config.bad_rows, recipe]
    folder = root / xxh3_128(json.dumps(key).encode()).hexdigest()
    metadata = _verified_metadata(folder)
    if metadata is not None:
        return folder, metadata
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=root) as scratch:
            partial = Path(scratch) / "entry"
            partial.mkdir()
            metadata = make(partial)
            checksums = {path.name: _file_hash(path) for path in partial.iterdir()}
            (partial / _MANIFEST).write_text(json.dumps({"facts": metadata, "files": checksums}), encoding="utf-8")
            if _verified_metadata(folder) is None:  # another run may have made it meanwhile
                shutil.rmtree(folder, ignore_errors=True)
                partial.rename(folder)
    except OSError as error:
        metadata = _verified_metadata(folder)
        if metadata is None:
            raise UserError(f"Cannot write to {root}: {error.strerror}. Set cache_dir to another folder.") from None
    return folder, metadata


def _cache_root(config: LongStrawConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "longstraw"
    return Path(config.cache_dir or default).expanduser().absolute()


def _verified_metadata(folder: Path) -> dict[str, Any] | None:
    """Return an entry's metadata, or None unless every file of the entry matches its checksum."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        for name, checksum in manifest["files"].items():
            if _file_hash(folder / name) != checksum:
                return None
        return manifest["facts"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _content_hashes(records: Records) -> list[Any]:
    """Hash the data itself, since a file may change and keep its size and its modification time."""
    tables = records.table_set.tables
    paths = [table.path for table in tables if table.path]
    if paths:
        try:
            return [[path.name, _file_hash(path)] for path in paths]
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    hasher = xxh3_128()
    for table in tables:
        for record in table.scan():
            hasher.update(ascii(record.values).encode())
    return [hasher.hexdigest()]


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()
