"""One rank's files of one step's snapshots. A snapshot writes only the parts that the one before it lacks."""

import math
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import torch
from xxhash import xxh3_128

from longstraw.errors import UserError
from longstraw.records.output import sync, writing
from longstraw.records.snapshots import UnusableSnapshot, manifest_path, read_manifest, write_manifest
from longstraw.snapshots.record import Location, Part, Record, bytes_of

_BYTES_PER_READ = 2**20

RecordsByOwner = Mapping[str, Mapping[str, Record]]  # the records of one owner are outdated together


class SnapshotFiles:
    """Writes snapshots in the background, one at a time. A snapshot exists once its manifest has its name."""

    def __init__(self, folder: Path, is_alone: bool, note_progress: Callable[[], None]) -> None:
        """With other ranks, the last snapshot is kept until `keep_only_newest` says that all have a newer one.

        `note_progress` is called, from any thread, for each part that is written, checked or loaded.
        """
        self._folder = folder
        self._is_alone = is_alone
        self._note_progress = note_progress
        self._needed: set[Path] = set()  # the newest manifest, and the files that it names
        self._pending: Future[None] | None = None
        self._copying: list[Part] = []
        self.number = 0  # of the newest snapshot
        self.write_seconds: float | None = None  # how long the last one took, from its start until it was durable

    def load(self, number: int) -> tuple[dict[str, Any], dict[str, Record]]:
        """Return a snapshot's summary and records, or raise `UnusableSnapshot` if any byte of it has changed."""
        path = manifest_path(self._folder, number)
        manifest = read_manifest(path)
        records = {}
        self._needed = {path}
        for key, stored in manifest["records"].items():
            parts = {}
            for name, (file, *rest) in stored["parts"].items():
                location = Location(self._folder / Path(file).name, *rest)
                _verify(location)
                self._note_progress()
                self._needed.add(location.path)
                parts[name] = Part(None, location, on_load=self._note_progress)
            records[key] = Record(stored["facts"], parts, stored["has_gradient"])
        self.number = number
        return manifest["summary"], records

    def begin_writing(self, summary: dict[str, Any], records: RecordsByOwner) -> None:
        """Start the next snapshot. The last one must have been waited for."""
        by_file: dict[tuple[bool, str, str], list[Part]] = defaultdict(list)
        for owner, own_records in records.items():
            for record in own_records.values():
                for part in record.parts.values():
                    if part.location is None or part.location.path not in self._needed:
                        part.copied = threading.Event()
                        by_file[part.is_volatile, part.group, owner].append(part)
        # What the step will wait for first is written first. Parts with no group never change.
        files = [by_file[key] for key in sorted(by_file, reverse=True)]
        self._copying = [part for parts in files for part in parts]
        thread = ThreadPoolExecutor(1, "longstraw-snapshot")
        self._pending = thread.submit(self._write, summary, records, files)
        thread.shutdown(wait=False)

    def is_copying(self, seconds: float, only_volatile: bool) -> bool:
        """Wait a while for the writer to be done with the live tensors, and return whether it is not."""
        last = next((part for part in reversed(self._copying) if part.is_volatile or not only_volatile), None)
        return bool(last and last.copied and not last.copied.wait(seconds))

    def is_writing(self, seconds: float) -> bool:
        """Wait a while for the snapshot to be durable, and return whether it is not. A failure raises `UserError`."""
        try:
            if self._pending:
                self._pending.result(seconds)
        except TimeoutError:
            return True
        except Exception:
            self._pending = None
            raise
        self._pending = None
        return False

    def keep_only_newest(self) -> None:
        """Delete older snapshots, and whatever an interrupted write has left."""
        with writing(self._folder):
            # Manifests go first, so that none outlasts its files.
            for path in sorted(set(self._folder.glob("*")) - self._needed, reverse=True):
                path.unlink(missing_ok=True)

    def _write(self, summary: dict[str, Any], records: RecordsByOwner, files: list[list[Part]]) -> None:
        started, number = time.monotonic(), self.number + 1
        paths = [self._folder / f"data-{number:06d}-{secrets.token_hex(6)}.bin" for _ in files]
        try:
            with writing(self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
                for path, parts in zip(paths, files, strict=True):
                    with path.open("wb") as file:
                        for part in parts:
                            _append(part, path, file)
                            self._note_progress()
        except torch.OutOfMemoryError:
            raise UserError("The GPU has no room to copy its state") from None
        finally:
            for part in self._copying:
                assert part.copied is not None
                part.copied.set()
            self._copying = []
        with writing(self._folder):
            for path in (*paths, self._folder.parent, self._folder.parent.parent):
                sync(path)

        flat = {key: record for own_records in records.values() for key, record in own_records.items()}
        manifest = manifest_path(self._folder, number)
        write_manifest(manifest, {"summary": summary, "records": {key: _as_json(each) for key, each in flat.items()}})
        self._needed = {manifest, *(location.path for each in flat.values() for location in _locations(each))}
        self.number, self.write_seconds = number, time.monotonic() - started
        if self._is_alone:
            self.keep_only_newest()


def _append(part: Part, path: Path, file: BinaryIO) -> None:
    """Write a part at the end of a file, one tensor at a time, so that it takes little memory."""
    assert part.source is not None and part.copied is not None
    offset, checksum, dtypes_and_shapes = file.tell(), xxh3_128(), []
    for tensor in part.source():
        data = bytes_of(tensor.detach().cpu().contiguous())
        file.write(data)
        checksum.update(data)
        dtypes_and_shapes.append((str(tensor.dtype).removeprefix("torch."), list(tensor.shape)))
    part.location = Location(path, offset, dtypes_and_shapes, checksum.hexdigest())
    part.copied.set()


def _verify(location: Location) -> None:
    name = f"{location.path.parent.name}/{location.path.name}"
    left = sum(getattr(torch, dtype).itemsize * math.prod(shape) for dtype, shape in location.dtypes_and_shapes)
    checksum = xxh3_128()
    try:
        with location.path.open("rb", buffering=0) as file:
            file.seek(location.offset)
            while data := file.read(min(left, _BYTES_PER_READ)):
                checksum.update(data)
                left -= len(data)
    except OSError as error:
        raise UnusableSnapshot(f"is damaged: {name} cannot be read ({error.strerror})") from None
    if checksum.hexdigest() != location.checksum:
        raise UnusableSnapshot(f"is damaged: {name} does not match its checksum")


def _locations(record: Record) -> Iterable[Location]:
    for part in record.parts.values():
        assert part.location is not None
        yield part.location


def _as_json(record: Record) -> dict[str, Any]:
    places = ([path.name, *rest] for path, *rest in _locations(record))
    parts = dict(zip(record.parts, places, strict=True))
    return {"facts": record.facts, "has_gradient": record.has_gradient, "parts": parts}
