"""The checkpoints in a run folder, or in another trainer's folder of numbered ones."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from longstraw.config.files import read_settings
from longstraw.config.runs import is_run, read_json
from longstraw.errors import UserError, brief
from longstraw.models.load.weight_files import SUFFIXES, is_shard, is_training_state

_INNER_FOLDERS = ("", "actor/lora_adapter", "actor/huggingface", "huggingface", "actor", "hf_model")  # verl's
_EPOCH, _STEP = (re.compile(rf"(?i){word}s?[-_=.]?(\d{{1,18}})") for word in ("epoch", "(?:step|iter|iteration)"))
_FIGURE = re.compile(r"\d+\.\d+")  # such as the loss in `model3-loss0.35`
_AFTER_CHECKPOINT = re.compile(r"(?i)(?:checkpoint|ckpt)([-_]?\d[-_\d]*)")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    path: Path
    step: int | None


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """In numeric order. There are none in the folder of one model."""
    if not is_run(folder):
        return _numbered(folder) if folder.is_dir() else []
    found = _numbered(folder / "checkpoints") if (folder / "checkpoints").is_dir() else []
    if not (folder / "final").is_dir():
        return found
    steps = read_settings(folder / "config.yaml").get("num_steps")
    return [*(each for each in found if each.step != steps), Checkpoint("final", folder / "final", steps)]


def choose_checkpoints(folder: Path, wanted: str) -> list[Checkpoint]:
    """`wanted` is best, last, all, a step, or a checkpoint's name."""
    found, choice = list_checkpoints(folder), wanted.lower()
    if not found:
        raise UserError(f"{folder} holds no checkpoints.")
    if choice in ("all", "last"):
        return found if choice == "all" else found[-1:]
    step = (
        _best_step(folder) if choice == "best" else int(choice) if re.fullmatch(r"\d{1,18}", choice, re.ASCII) else -1
    )
    if chosen := [each for each in found if each.step == step or each.name == wanted]:
        return chosen
    steps = ", ".join(str(each.step) for each in found[-20:])
    raise UserError(f"{folder} has no checkpoint {brief(wanted)}. Give best, last, all, or one of the steps {steps}.")


def inner_folder(path: Path) -> Path:
    """Where in one checkpoint's folder its weights are."""
    return next((path / name for name in _INNER_FOLDERS if _has_weights(path / name)), path)


def _best_step(folder: Path) -> int:
    if (folder / "best.json").is_file():
        return read_json(folder / "best.json").get("step", -1)
    last = list_checkpoints(folder)[-1].path
    for state in (folder / "trainer_state.json", last / "trainer_state.json"):  # transformers' Trainer writes it
        if state.is_file() and (numbers := _counts(Path(str(read_json(state).get("best_model_checkpoint"))).name)):
            return numbers[-1]
    raise UserError(f"{folder} records no best checkpoint. Score them with --checkpoint all.")


def _numbered(folder: Path) -> list[Checkpoint]:
    found = []
    for path in folder.glob("[!.]*"):
        name = path.name if path.is_dir() else path.stem
        counts = _counts(name)
        if counts and path.suffix != ".partial" and (_holds_model(path) if path.is_dir() else _is_weights(path)):
            found.append(((counts, _numbers(name), path.name), Checkpoint(path.name, inner_folder(path), counts[-1])))
    return [checkpoint for _, checkpoint in sorted(found, key=lambda pair: pair[0])]


def _counts(name: str) -> list[int]:
    """The epoch and the step, where the name says which of its numbers they are."""
    if counted := [int(found[-1]) for pattern in (_EPOCH, _STEP) if (found := pattern.findall(name))]:
        return counted
    after = _AFTER_CHECKPOINT.search(_FIGURE.sub("", name))
    return _numbers(after[1] if after else name)


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,18}", _FIGURE.sub("", name))]


def _is_weights(file: Path) -> bool:
    return file.suffix in SUFFIXES and not is_shard(file) and not is_training_state(file)


def _holds_model(folder: Path) -> bool:
    """One that is named like a checkpoint counts even if it is broken, so that its failure is reported."""
    return bool(re.search(r"(?i)check|ckpt|step|epoch|iter|^\d+$", folder.name)) or _has_weights(inner_folder(folder))


def _has_weights(folder: Path) -> bool:
    files = folder.glob("*") if os.access(folder, os.R_OK | os.X_OK) else ()
    return any(file.suffix in SUFFIXES and not is_training_state(file) for file in files)
