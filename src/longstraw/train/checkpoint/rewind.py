"""Rewinding a run's folder to just after the checkpoint from which the run resumes."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.models.load.locating import KEPT_BASE
from longstraw.records.lines import keep_up_to, read_lines
from longstraw.records.manifest import checkpoint_name
from longstraw.records.output import remove, remove_partials
from longstraw.records.output_dir import FINAL, IMAGES, set_aside
from longstraw.records.snapshots import remove_snapshots
from longstraw.rewards.code_digests import changed_rewards
from longstraw.train.checkpoint.journal import JOURNAL, cut_journal, drop_scores
from longstraw.train.setup.resuming import PreviousRun


def rewind_folder(previous: PreviousRun, config: LongStrawConfig, continues: bool, facts: Mapping[str, Any]) -> None:
    """Remove what the previous run wrote after its checkpoint, or all of its lines unless this run `continues` it.

    `facts` are this start's, for `run.json`. If the process is killed in here, the folder can still be resumed.
    """
    folder = previous.folder
    remove_partials(folder)
    remove_partials(folder / "checkpoints")
    remove_partials(folder / JOURNAL)

    final = folder / FINAL
    if final.exists() and previous.step != previous.settings["num_steps"]:
        set_aside(folder, final)
    elif final.exists() and previous.step != config.num_steps:
        remove(final)  # the checkpoint has the same weights
    for damaged_step in previous.damaged:
        set_aside(folder, folder / checkpoint_name(damaged_step))

    remove_snapshots(folder, lambda step: step <= previous.step)
    _rewind_lines(folder, previous.step, continues)
    _rewind_journal(previous, config, continues, facts)

    if not continues and (folder / KEPT_BASE).exists():
        remove(folder / KEPT_BASE)


def warn_of_changed_rewards(previous: PreviousRun, facts: Mapping[str, Any], warn: Callable[[str], None]) -> None:
    """Say which rewards have other code than when the run last started, and what follows from that."""
    names = _changed_rewards(previous, facts)
    if not names:
        return
    message = (
        f"The code of the reward {' and '.join(names)} has changed. Responses that were kept for step "
        f"{previous.step + 1} are scored again, and later steps sample new ones."
    )
    if previous.step:
        message += f" The weights of step {previous.step} were trained with the old code."
    if next(read_lines(previous.folder / "evals.jsonl"), None):
        message += " The held-out scores so far, and the best step among them, also come from the old code."
    warn(message)


def _changed_rewards(previous: PreviousRun, facts: Mapping[str, Any]) -> list[str]:
    last_start = [previous.record, *previous.record["resumes"]][-1]
    return changed_rewards(last_start.get("reward_code"), facts.get("reward_code"))


def _rewind_journal(previous: PreviousRun, config: LongStrawConfig, continues: bool, facts: Mapping[str, Any]) -> None:
    """Keep the journal's steps only as far as they start from the weights that sampled their responses.

    With other rewards, under another schedule, or from a user's model with another random adapter, only the first does.
    """
    has_new_rewards = bool(_changed_rewards(previous, facts))
    has_same_start = previous.progress is not None or not facts["model_was_loaded"]
    if not continues:
        journal_steps = 0.0
    elif has_same_start and not has_new_rewards and not previous.changes_schedule(config.optimizer):
        journal_steps = math.inf
    else:
        journal_steps = 1
    cut_journal(previous.folder, previous.step, journal_steps)
    if has_new_rewards:
        drop_scores(previous.folder, previous.step + 1)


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
