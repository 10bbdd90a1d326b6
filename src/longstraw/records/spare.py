"""Disk space that is set aside in advance, so that a JSON file can be replaced once more when the disk is full."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from longstraw.records.output import as_json, writing


class SpareFile:
    """A file that holds room for a later version of `path`. Writing over it needs no new block and no new inode."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._spare = path.with_name(f"{path.name}.spare")

    def reserve(self, size: int) -> None:
        """Take `size` bytes of the disk."""
        with writing(self._path.parent):
            self._spare.write_bytes(os.urandom(size))  # a file system may compress anything else

    def use(self, content: Mapping[str, Any]) -> None:
        """Replace the JSON file atomically with `content`."""
        with writing(self._path.parent):
            with self._spare.open("r+b") as file:
                file.write(json.dumps(as_json(content), indent=2).encode() + b"\n")
                file.truncate()
            self._spare.replace(self._path)

    def release(self) -> None:
        """Give the space back, unless it was used."""
        with suppress(OSError):
            self._spare.unlink()
