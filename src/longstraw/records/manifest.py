"""A checkpoint's `checkpoint.json`: its format, its files with their checksums, and the run's place."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from longstraw.config.runs import read_json
from longstraw.errors import UserError

FORMAT_VERSION = 1
MANIFEST, STATE = "checkpoint.json", "state"


class DamagedCheckpoint(UserError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {cause}.")


def checkpoint_name(step: int) -> str:
    return f"checkpoints/step-{step:06d}"


def saved_steps(run: Path) -> list[int]:
    """Oldest first."""
    names = (re.fullmatch(r"step-(\d{6,18})", path.name, re.ASCII) for path in run.glob("checkpoints/*"))
    return sorted(int(name[1]) for name in names if name)


def seal(folder: Path, progress: dict[str, Any]) -> None:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {p.relative_to(folder).as_posix(): {"bytes": p.stat().st_size, "xxh128": _of_file(p)} for p in paths}
    content = {"format_version": FORMAT_VERSION, "files": files, "progress": progress}
    (folder / MANIFEST).write_text(json.dumps({**content, "xxh128": _of_content(content)}) + "\n", encoding="utf-8")


def verified(folder: Path, with_state: bool = True) -> dict[str, Any]:
    """The progress that it was sealed with."""
    try:
        content = read_json(folder / MANIFEST)
    except UserError:
        raise DamagedCheckpoint(folder, f"{MANIFEST} is missing or cannot be read") from None
    if isinstance(version := content.get("format_version"), int) and version > FORMAT_VERSION:
        raise UserError(
            f"The checkpoint {folder} is in format {version}, and this longstraw reads up to {FORMAT_VERSION}. "
            "Use a newer longstraw for it."
        )
    if content.pop("xxh128", None) != _of_content(content):
        raise DamagedCheckpoint(folder, f"{MANIFEST} does not match its checksum")
    for name, wanted in content["files"].items():
        if (with_state or not name.startswith(f"{STATE}/")) and (fault := _fault(folder / name, wanted)):
            raise DamagedCheckpoint(folder, f"{name} {fault}")
    return content["progress"]


def _fault(path: Path, wanted: dict[str, Any]) -> str | None:
    try:
        if (size := path.stat().st_size) != wanted["bytes"]:
            return f"has {size:,} bytes, not {wanted['bytes']:,}"
        return None if _of_file(path) == wanted["xxh128"] else "does not match its checksum"
    except FileNotFoundError:
        return "is missing"
    except OSError as error:  # it may be whole, and readable again later
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def _of_content(content: dict[str, Any]) -> str:
    return xxh3_128(json.dumps(content).encode()).hexdigest()
