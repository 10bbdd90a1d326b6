"""The names in a run's `output_dir`, and checking that a run may write there."""

import os
from itertools import count
from pathlib import Path

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.records.claim import require_unclaimed
from longstraw.records.output import writing

IDENTITY = "identity.json"  # the first file that a run writes
FINAL = "final"  # the folder of the weights after the last step
IMAGES = "samples"  # the folder of the images that a run has drawn
PUBLISHED = "published-weights"  # the folder from which servers load the weights, while the run lasts
SET_ASIDE = "set-aside"  # the folder of the weights and snapshots that a resumed run does not use

_RUN_ENTRIES = (
    "run.json metrics.jsonl metrics.csv samples.jsonl evals.jsonl checkpoints final base best.json generations.jsonl "
    f"config.yaml ledger.jsonl status.json journal {PUBLISHED} {IDENTITY}"
).split()


def run_path(config: LongStrawConfig) -> Path:
    """Return `output_dir` as an absolute path or, if it is unset, the folder in which the run will get a new one."""
    return Path(config.output_dir or "runs").expanduser().absolute()


def set_aside(run: Path, path: Path) -> Path:
    """Move what is no longer part of a run out of its way, and return where to. It may be the only copy."""
    candidates = (run / SET_ASIDE / f"{path.name}.{number}" for number in count(1))
    destination = next(candidate for candidate in candidates if not candidate.exists())
    with writing(run):
        destination.parent.mkdir(exist_ok=True)
        path.rename(destination)
    return destination


def check_output_dir(config: LongStrawConfig) -> None:
    """Refuse an `output_dir` that cannot be written, or that holds what a run would overwrite. Nothing is created."""
    if config.resume and config.output_dir is None:
        raise UserError("resume is true, but output_dir is not set. Give the folder of the run.")
    path = run_path(config)
    taken: list[str] = []
    try:
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
        if config.output_dir and nearest == path:
            taken = [name for name in _RUN_ENTRIES if (path / name).exists()]
    except OSError as error:
        raise UserError(f"Cannot use {path} as output_dir: {error.strerror}.") from None
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write a run under {nearest}: it is not a writable folder. Choose another output_dir.")
    require_unclaimed(path)
    was_killed_while_starting = IDENTITY in taken and set(taken) <= {IDENTITY, "config.yaml"}
    if config.resume and ("run.json" in taken or was_killed_while_starting):
        return
    if "run.json" in taken:
        raise UserError(f"output_dir {path} already holds a run. Set resume to go on with it, or choose another.")
    if taken:
        raise UserError(
            f"output_dir {path} already holds {taken[0]}, which a run would overwrite. Choose another output_dir."
        )
