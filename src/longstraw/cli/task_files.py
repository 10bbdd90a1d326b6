"""Writing the files of a built-in task."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from longstraw.errors import UserError


def require_new(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.exists():
            raise UserError(f"{path} exists. Remove it, or choose another folder.")


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write `rows` as JSON lines. The file appears under its name only once it is complete."""
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
