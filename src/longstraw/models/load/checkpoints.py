"""Finding the checkpoints in a run folder, or in another trainer's folder of numbered ones."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from longstraw.config.runs import is_run, read_json, read_run_settings
from longstraw.config.shapes import BestShape
from longstraw.errors import UserError, brief
from longstraw.models.load.weight_files import SUFFIXES, is_shard, is_training_state
from longstraw.records.lines import read_lines

_INNER_FOLDERS = ("", "actor/lora_adapter", "actor/huggingface", "huggingface", "actor", "hf_model")  # verl's
_EPOCH = re.compile(r"(?i)epochs?[-_=.]?(\d{1,18})")
_STEP = re.compile(r"(?i)(?:step|iter|iteration)s?[-_=.]?(\d{1,18})")
_DECIMAL = re.compile(r"\d+\.\d+")  # such as the loss in `model3-loss0.35`
_AFTER_CHECKPOINT = re.compile(r"(?i)(?:checkpoint|ckpt)([-_]?\d[-_\d]*)")
_CHECKPOINT_NAME = re.compile(r"(?i)check|ckpt|step|epoch|iter|^\d+$")
_NO_STEP = -1  # no checkpoint has it


@dataclass(frozen=True)
class Checkpoint:
    """One saved model of a run. `path` is the file or folder that holds its weights."""

    name: str
    path: Path
    step: int | None


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Return the folder's checkpoints in numeric order. The folder of one model has none."""
    if not is_run(folder):
        return _numbered_checkpoints(folder)
    found = _numbered_checkpoints(folder / "checkpoints")
    if not (folder / "final").is_dir():
        return found
    last_step = read_run_settings(folder).get("num_steps")
    if found and found[-1].step != last_step:  # a callback may have stopped the run
        last_step = max((line["step"] for line in read_lines(folder / "metrics.jsonl")), default=last_step)
    earlier = [checkpoint for checkpoint in found if checkpoint.step != last_step]
    return [*earlier, Checkpoint("final", folder / "final", last_step)]


def choose_checkpoints(folder: Path, wanted: str) -> list[Checkpoint]:
    """Return the checkpoints that `wanted` means. It is `best`, `last`, `all`, a step, or a checkpoint's name."""
    found = list_checkpoints(folder)
    if not found:
        raise UserError(f"{folder} holds no checkpoints.")
    choice = wanted.lower()
    if choice == "all":
        return found
    if choice == "last":
        return found[-1:]
    step = _NO_STEP
    if choice == "best":
        step = _best_step(folder)
    elif re.fullmatch(r"\d{1,18}", choice, re.ASCII):
        step = int(choice)
    if chosen := [checkpoint for checkpoint in found if checkpoint.step == step or checkpoint.name == wanted]:
        return chosen
    steps = ", ".join(str(checkpoint.step) for checkpoint in found[-20:])
    raise UserError(f"{folder} has no checkpoint {brief(wanted)}. Give best, last, all, or one of the steps {steps}.")


def inner_folder(path: Path) -> Path:
    """Return the folder, inside one checkpoint's, that holds its weights."""
    for name in _INNER_FOLDERS:
        if _has_weights(path / name):
            return path / name
    return path


def _best_step(folder: Path) -> int:
    if (folder / "best.json").is_file():
        return read_json(folder / "best.json", BestShape)["step"]
    last = list_checkpoints(folder)[-1].path
    for state_file in (folder / "trainer_state.json", last / "trainer_state.json"):  # transformers' Trainer writes it
        if state_file.is_file():
            best = Path(str(read_json(state_file).get("best_model_checkpoint")))
            if counters := _counters(best.name):
                return counters[-1]
    raise UserError(f"{folder} records no best checkpoint. Score them with --checkpoint all.")


def _numbered_checkpoints(folder: Path) -> list[Checkpoint]:
    """Return the files and folders in `folder` that hold a model and have a number in their name, in order."""
    if not folder.is_dir():
        return []
    by_order = {}
    for path in folder.glob("[!.]*"):
        name = path.name if path.is_dir() else path.stem
        counters = _counters(name)
        if counters and _is_checkpoint(path):
            order = (tuple(counters), tuple(_integers(name)), path.name)
            by_order[order] = Checkpoint(path.name, inner_folder(path), counters[-1])
    return [by_order[order] for order in sorted(by_order)]


def _counters(name: str) -> list[int]:
    """Return the epoch and the step if the name says which of its numbers they are, or else its likeliest numbers."""
    labelled = []
    for pattern in (_EPOCH, _STEP):
        if matches := pattern.findall(name):
            labelled.append(int(matches[-1]))
    if labelled:
        return labelled
    after_checkpoint = _AFTER_CHECKPOINT.search(_DECIMAL.sub("", name))
    return _integers(after_checkpoint[1] if after_checkpoint else name)


def _integers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,18}", _DECIMAL.sub("", name))]


def _is_checkpoint(path: Path) -> bool:
    if path.suffix == ".partial":
        return False
    if path.is_dir():
        # A folder that is named like a checkpoint counts even if it is broken, so that its failure is reported.
        return bool(_CHECKPOINT_NAME.search(path.name)) or _has_weights(inner_folder(path))
    return path.suffix in SUFFIXES and not is_shard(path) and not is_training_state(path)


def _has_weights(folder: Path) -> bool:
    if not os.access(folder, os.R_OK | os.X_OK):
        return False
    return any(file.suffix in SUFFIXES and not is_training_state(file) for file in folder.glob("*"))
