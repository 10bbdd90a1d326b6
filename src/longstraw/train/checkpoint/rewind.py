"""Rewinding a run's folder to just after the checkpoint from which the run resumes."""

import math
from itertools import count
from pathlib import Path

from longstraw.config.settings import LongStrawConfig
from longstraw.models.load.locating import KEPT_BASE
from longstraw.records.lines import keep_up_to, read_lines
from longstraw.records.manifest import checkpoint_name
from longstraw.records.output import remove, remove_partials, writing
from longstraw.records.output_dir import FINAL, IMAGES, SET_ASIDE
from longstraw.train.checkpoint.journal import cut_journal
from longstraw.train.setup.resuming import PreviousRun


def rewind_folder(previous: PreviousRun, config: LongStrawConfig, continues: bool, is_users_model: bool) -> None:
    """Remove what the previous run wrote after its checkpoint, or all of its lines unless this run `continues` it.

    If the process is killed in here, the folder can still be resumed.
    """
    folder = previous.folder
    remove_partials(folder)
    remove_partials(folder / "checkpoints")

    final = folder / FINAL
    if final.exists() and previous.step != previous.settings["num_steps"]:
        _set_aside(folder, final)
    elif final.exists() and previous.step != config.num_steps:
        remove(final)  # the checkpoint has the same weights
    for damaged_step in previous.damaged:
        _set_aside(folder, folder / checkpoint_name(damaged_step))

    _rewind_lines(folder, previous.step, continues)

    # The journal's steps are valid only while they start from the weights that they had. Under another schedule, or
    # from a user's model with another random adapter, only the first of them does.
    has_same_start = previous.progress is not None or not is_users_model
    if not continues:
        journal_steps = 0.0
    elif has_same_start and not previous.changes_schedule(config.optimizer):
        journal_steps = math.inf
    else:
        journal_steps = 1
    cut_journal(folder, previous.step, journal_steps)

    if not continues and (folder / KEPT_BASE).exists():
        remove(folder / KEPT_BASE)


def _rewind_lines(folder: Path, step: int, continues: bool) -> None:
    """Cut the JSON Lines files after `step`, and drop the images and generations of the lines that were cut."""
    for name in ("metrics.jsonl", "samples.jsonl", "evals.jsonl"):
        keep_up_to(folder / name, lambda line: continues and line.get("step", 0) <= step)

    kept_images = {line.get("image") for line in read_lines(folder / "samples.jsonl")}
    for image in folder.glob(f"{IMAGES}/step-*.png"):
        if f"{IMAGES}/{image.name}" not in kept_images:
            remove(image)

    scored = {(line["step"], line["data"]) for line in read_lines(folder / "evals.jsonl")}
    keep_up_to(folder / "generations.jsonl", lambda line: (line.get("step"), line.get("data")) in scored)


def _set_aside(folder: Path, path: Path) -> None:
    """Move weights that are no longer part of the run out of its way. They may be the only copy."""
    candidates = (folder / SET_ASIDE / f"{path.name}.{number}" for number in count(1))
    destination = next(candidate for candidate in candidates if not candidate.exists())
    with writing(folder):
        destination.parent.mkdir(exist_ok=True)
        path.rename(destination)
