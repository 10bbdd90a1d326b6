"""The journal: what each step since the last checkpoint has sampled and scored, so that a resumed run need not."""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from longstraw.records.journal import SCORES_PREFIX
from longstraw.records.lines import read_lines
from longstraw.records.output import replacing, sync, writing
from longstraw.train.checkpoint.random_state import random_state, restore_random_state

JOURNAL = "journal"


class StepJournal:
    """Keeps one file for each step. A line has some entries, and the random state just after they were computed."""

    def __init__(self, run: Path, device: torch.device, warn: Callable[[str], None]) -> None:
        self._folder = run / JOURNAL
        self._device = device
        self._warn = warn
        self._step = 0
        self._saved_step = 0  # the step of the last checkpoint
        self._failed_step = 0  # the last one whose file could not be written
        self._is_writing = True
        self._entries: dict[str, Any] = {}
        # The random state of each entry that was read from the file, under the entry's key.
        self._random_states: dict[str, Any] = {}

    def forget_up_to(self, step: int) -> None:
        """Remove the files that a checkpoint of `step` has made needless."""
        self._saved_step = step
        _remove_steps(self._folder, lambda number: number <= step)

    def begin(self, step: int) -> None:
        """Open the file of `step`, and read any entries that an interrupted run left in it."""
        self._step = step
        self._entries = {}
        self._random_states = {}
        for line in read_lines(_step_path(self._folder, step)):
            self._entries |= line["entries"]
            self._random_states |= dict.fromkeys(line["entries"], line["random"])
        # After a step with a gap, a resumed run may have other weights, so nothing is written until a checkpoint.
        self._is_writing = self._failed_step <= self._saved_step
        self._append("")  # a step with no entries has a file too, so that a missing file means a gap

    def recall(self, key: str) -> Any:
        """Return an entry, or None. The first time that a stored one is recalled, its random state is restored."""
        if state := self._random_states.pop(key, None):
            restore_random_state(state, self._device)
        return self._entries.get(key)

    def entries(self, prefix: str) -> dict[str, Any]:
        """Return this step's entries whose keys start with `prefix`."""
        return {key: value for key, value in self._entries.items() if key.startswith(prefix)}

    def stored(self, step: int) -> dict[str, Any]:
        """Return the entries that an earlier process kept for a step that may be yet to come."""
        entries: dict[str, Any] = {}
        for line in read_lines(_step_path(self._folder, step)):
            entries |= line["entries"]
        return entries

    def clear(self) -> None:
        """Drop the entries of this step and of all later ones."""
        _remove_steps(self._folder, lambda number: number >= self._step)
        self.begin(self._step)

    def keep(self, entries: Mapping[str, Any]) -> None:
        """Add entries to this step, and sync them to disk."""
        self._append(_as_line(entries, random_state(self._device)))
        self._entries |= entries

    def _append(self, text: str) -> None:
        """Add to the step's file. A failure only warns, as the disk may be full just while a checkpoint is written."""
        if not self._is_writing:
            return
        path = _step_path(self._folder, self._step)
        try:
            self._folder.mkdir(exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(text)
            sync(path)
        except OSError as error:
            self._is_writing = False
            self._failed_step = self._step
            self._warn(f"Until the next checkpoint, a resumed run would sample and score again: {error}.")


def cut_journal(run: Path, step: int, most_steps: float) -> None:
    """Keep at most `most_steps` of the steps after `step`, and remove all others.

    A step's entries are valid only if all steps before it repeat exactly, so nothing after a missing file or a damaged
    line is kept.
    """
    folder = run / JOURNAL
    last_kept = step
    intact_bytes = 0
    damaged: Path | None = None
    with writing(folder):
        while damaged is None and last_kept - step < most_steps:
            path = _step_path(folder, last_kept + 1)
            if not path.is_file():
                break
            last_kept += 1
            with path.open("rb") as file:
                intact_bytes = sum(len(line) for line in takewhile(_is_intact, file))
            if intact_bytes < path.stat().st_size:
                damaged = path
        # The later steps go first, so that being killed in between cannot hide the damage.
        _remove_steps(folder, lambda number: not step < number <= last_kept)
        if damaged:
            os.truncate(damaged, intact_bytes)


def drop_scores(run: Path, step: int) -> None:
    """Remove a step's scores and keep its responses. The random states go too, since the old rewards led to them."""
    path = _step_path(run / JOURNAL, step)
    if not path.is_file():
        return
    lines = []
    for line in read_lines(path):
        if entries := {key: value for key, value in line["entries"].items() if not key.startswith(SCORES_PREFIX)}:
            lines.append(_as_line(entries, None))
    with replacing(path) as partial:
        partial.write_text("".join(lines), encoding="utf-8")


def _as_line(entries: Mapping[str, Any], random: Mapping[str, Any] | None) -> str:
    line = {"entries": entries, "random": random}
    return json.dumps({**line, "crc32": _checksum(line)}) + "\n"


def _step_path(folder: Path, step: int) -> Path:
    return folder / f"{step:06d}.jsonl"


def _remove_steps(folder: Path, should_remove: Callable[[int], bool]) -> None:
    with writing(folder):
        for path in sorted(folder.glob("*.jsonl"), reverse=True):
            if path.stem.isdecimal() and should_remove(int(path.stem)):
                path.unlink()


def _is_intact(text: bytes) -> bool:
    try:
        line = json.loads(text)
        return text.endswith(b"\n") and line.pop("crc32") == _checksum(line)
    except (ValueError, KeyError, TypeError, AttributeError):
        return False


def _checksum(line: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(line).encode())
