"""Writing and verifying a checkpoint's `checkpoint.json`: its format, its files' checksums and the run's progress."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from longstraw.config.runs import read_json
from longstraw.errors import UserError

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
STATE = "state"  # the subfolder that only resuming needs


class DamagedCheckpoint(UserError):
    """A checkpoint's files do not match its manifest."""

    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {cause}.")


def checkpoint_name(step: int) -> str:
    """Return the path of a step's checkpoint, relative to the run folder."""
    return f"checkpoints/step-{step:06d}"


def saved_steps(run: Path) -> list[int]:
    """Return the steps of a run's checkpoints, oldest first."""
    steps = []
    for path in run.glob("checkpoints/*"):
        if match := re.fullmatch(r"step-(\d{6,18})", path.name, re.ASCII):
            steps.append(int(match[1]))
    return sorted(steps)


def seal(folder: Path, progress: dict[str, Any]) -> None:
    """Write the manifest of a checkpoint whose other files are complete."""
    files = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            files[path.relative_to(folder).as_posix()] = {"bytes": path.stat().st_size, "xxh128": _file_checksum(path)}
    content = {"format_version": FORMAT_VERSION, "files": files, "progress": progress}
    manifest = {**content, "xxh128": json_checksum(content)}
    (folder / MANIFEST).write_text(json.dumps(manifest) + "\n", encoding="utf-8")


def verified(folder: Path, with_state: bool = True) -> dict[str, Any]:
    """Check a checkpoint's files against its manifest, and return the progress that it was sealed with.

    Without `with_state`, the files that only resuming needs are not checked.
    """
    try:
        content = read_json(folder / MANIFEST)
    except UserError:
        raise DamagedCheckpoint(folder, f"{MANIFEST} is missing or cannot be read") from None
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"The checkpoint {folder} is in format {version}, and this longstraw reads up to {FORMAT_VERSION}. "
            "Use a newer longstraw for it."
        )
    checksum = content.pop("xxh128", None)
    if checksum != json_checksum(content):
        raise DamagedCheckpoint(folder, f"{MANIFEST} does not match its checksum")
    for name, expected in content["files"].items():
        if name.startswith(f"{STATE}/") and not with_state:
            continue
        if damage := _find_damage(folder / name, expected):
            raise DamagedCheckpoint(folder, f"{name} {damage}")
    return content["progress"]


def _find_damage(path: Path, expected: dict[str, Any]) -> str | None:
    """Describe how a file differs from its entry in the manifest, or return None if it matches."""
    try:
        size = path.stat().st_size
        if size != expected["bytes"]:
            return f"has {size:,} bytes, not {expected['bytes']:,}"
        if _file_checksum(path) != expected["xxh128"]:
            return "does not match its checksum"
    except FileNotFoundError:
        return "is missing"
    except OSError as error:  # it may be intact, and readable again later
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    return None


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def json_checksum(content: dict[str, Any]) -> str:
    return xxh3_128(json.dumps(content).encode()).hexdigest()
