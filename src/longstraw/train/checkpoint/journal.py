"""What each step since the last checkpoint has sampled and scored. A resumed run does neither again."""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from longstraw.records.lines import read_lines
from longstraw.records.output import sync, writing
from longstraw.train.checkpoint.random_state import random_state, restore_random_state

JOURNAL = "journal"


class StepJournal:
    """A file for each step. Each line has some entries, and the random state once they had been worked out."""

    def __init__(self, run: Path, device: torch.device, warn: Callable[[str], None]) -> None:
        self._folder, self._device, self._warn = run / JOURNAL, device, warn
        self._step = self._saved_step = self._failed_step = 0
        self._entries: dict[str, Any] = {}
        self._random_states: dict[str, Any] = {}
        self._writes = True

    def forget_up_to(self, step: int) -> None:
        self._saved_step = step
        _forget(self._folder, lambda number: number <= step)

    def begin(self, step: int) -> None:
        self._step, lines = step, list(read_lines(_path(self._folder, step)))
        self._entries = {key: value for line in lines for key, value in line["entries"].items()}
        self._random_states = {key: line["random"] for line in lines for key in line["entries"]}
        self._writes = self._failed_step <= self._saved_step  # what follows a step with gaps would not hold
        self._append("")

    def recall(self, key: str) -> Any:
        if state := self._random_states.pop(key, None):
            restore_random_state(state, self._device)
        return self._entries.get(key)

    def entries(self, prefix: str) -> dict[str, Any]:
        return {key: value for key, value in self._entries.items() if key.startswith(prefix)}

    def keep(self, entries: Mapping[str, Any]) -> None:
        line = {"entries": entries, "random": random_state(self._device)}
        self._append(json.dumps({**line, "crc32": _checksum(line)}) + "\n")
        self._entries |= entries

    def _append(self, text: str) -> None:
        """The disk may be full only while a checkpoint is being tried."""
        try:
            if self._writes:
                self._folder.mkdir(exist_ok=True)
                with _path(self._folder, self._step).open("a", encoding="utf-8") as file:
                    file.write(text)
                sync(_path(self._folder, self._step))
        except OSError as error:
            self._writes, self._failed_step = False, self._step
            self._warn(f"Until the next checkpoint, a resumed run would sample and score again: {error}.")


def cut_journal(run: Path, step: int, most_steps: float) -> None:
    """Keep so many of the steps after `step`. Each holds only if all before it repeat, so a gap or fault ends them."""
    folder, last, faulty = run / JOURNAL, step, None
    with writing(folder):
        while faulty is None and last - step < most_steps and (path := _path(folder, last + 1)).is_file():
            with path.open("rb") as file:
                whole_bytes = sum(map(len, takewhile(_is_whole, file)))
            last, faulty = last + 1, path if whole_bytes < path.stat().st_size else None
        _forget(folder, lambda number: not step < number <= last)
        if faulty:
            os.truncate(faulty, whole_bytes)


def _path(folder: Path, step: int) -> Path:
    return folder / f"{step:06d}.jsonl"


def _forget(folder: Path, which: Callable[[int], bool]) -> None:
    with writing(folder):
        for path in sorted(folder.glob("*.jsonl"), reverse=True):
            if path.stem.isdecimal() and which(int(path.stem)):
                path.unlink()


def _is_whole(text: bytes) -> bool:
    try:
        line = json.loads(text)
        return text.endswith(b"\n") and line.pop("crc32") == _checksum(line)
    except (ValueError, KeyError, TypeError, AttributeError):
        return False


def _checksum(line: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(line).encode())
