"""Where a run keeps its snapshots, and their manifests. `docs/guides/snapshots.md` describes the format."""

import json
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from longstraw.records.manifest import json_checksum
from longstraw.records.output import replacing

FORMAT_VERSION = 1


class UnusableSnapshot(Exception):
    """A step cannot go on from its snapshot. The message completes "The snapshot ...", as "is damaged" does."""


def snapshot_folder(run: Path, step: int) -> Path:
    return run / f"snapshot-{step:06d}"


def rank_folder(snapshot: Path, rank: int) -> Path:
    return snapshot / f"rank-{rank}"


def manifest_path(folder: Path, number: int) -> Path:
    """Return the manifest of a step's snapshot with this number, from 1, in one rank's folder."""
    return folder / f"manifest-{number:06d}.json"


def snapshot_steps(run: Path) -> list[int]:
    return _numbers(run, r"snapshot-(\d{6,18})")


def manifest_numbers(folder: Path) -> list[int]:
    return _numbers(folder, r"manifest-(\d{6,18})\.json")


def remove_snapshots(run: Path, should_remove: Callable[[int], bool]) -> None:
    """Delete the snapshots of the steps for which `should_remove` holds. Two threads may do so at once."""
    for step in filter(should_remove, snapshot_steps(run)):
        folder = snapshot_folder(run, step)
        for manifest in list(folder.glob("rank-*/manifest-*")):  # first, so that what a kill leaves is no snapshot
            with suppress(OSError):
                manifest.unlink()
        shutil.rmtree(folder, ignore_errors=True)


def write_manifest(path: Path, content: dict[str, Any]) -> None:
    content = {"format_version": FORMAT_VERSION, **content}
    with replacing(path) as partial:
        partial.write_text(json.dumps({**content, "xxh128": json_checksum(content)}) + "\n", encoding="utf-8")


def read_manifest(path: Path) -> dict[str, Any]:
    """Return a manifest's content, or raise `UnusableSnapshot`."""
    name = f"{path.parent.name}/{path.name}"
    try:
        content = json.loads(path.read_bytes())
        version, checksum = content["format_version"], content.pop("xxh128")
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        raise UnusableSnapshot(f"is damaged: {name} cannot be read") from None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UnusableSnapshot(f"is in format {version}, and this longstraw reads up to {FORMAT_VERSION}")
    if checksum != json_checksum(content):
        raise UnusableSnapshot(f"is damaged: {name} does not match its checksum")
    return content


def snapshot_summary(run: Path, step: int | None = None) -> dict[str, Any] | None:
    """Return the summary in rank 0's newest manifest for `step`, or for the latest step. None if there is none."""
    with suppress(UnusableSnapshot, ValueError):
        folder = rank_folder(snapshot_folder(run, step or max(snapshot_steps(run))), 0)
        return read_manifest(manifest_path(folder, max(manifest_numbers(folder))))["summary"]
    return None


def _numbers(folder: Path, pattern: str) -> list[int]:
    try:
        matches = [re.fullmatch(pattern, path.name, re.ASCII) for path in folder.iterdir()]
    except OSError:  # it is missing, or is just being removed
        return []
    return sorted(int(match[1]) for match in matches if match)
