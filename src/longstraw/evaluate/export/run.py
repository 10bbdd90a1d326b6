"""`export_run`: writing a folder that stock transformers loads, and proving it by loading it."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longstraw.errors import UserError
from longstraw.evaluate.export.card import write_card
from longstraw.evaluate.export.writers import TOLERANCES
from longstraw.evaluate.target import Target
from longstraw.models.devices import explaining_memory
from longstraw.models.load.loading import without_progress_bars
from longstraw.objectives.model_specs.base import find_model_spec
from longstraw.records.output import writing


@dataclass(frozen=True)
class Export:
    """What `export_run` wrote."""

    path: Path
    is_adapter: bool
    logit_error: float  # the error of the reloaded model's logits, relative to the trained model's in float32

    def __str__(self) -> str:
        kind = "the adapter" if self.is_adapter else "the whole model"
        return (
            f"Wrote {kind} to {self.path}. Reloaded by the stock classes, its outputs differ by {self.logit_error:.1e}."
        )


def export_run(
    run_or_model: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    merge: bool = False,
    checkpoint: str | int | None = None,
    dtype: str = "float32",
    **settings: Any,
) -> Export:
    """Export a run or a model to the folder `to`, which is written whole or not at all.

    Whole weights are written in `dtype`. In 16 bits, an update that is small beside its weight rounds away.
    """
    folder = Path(to).expanduser().absolute()
    if dtype not in TOLERANCES:
        raise UserError(f"dtype must be one of {', '.join(TOLERANCES)}.")
    with writing(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} exists and is not an empty folder. Choose another.")
    target = Target.find(run_or_model, checkpoint, settings)
    config = target.only().config
    source = find_model_spec(config, None).source
    config = source.settled(config).updated({"device": "cpu", "dtype": "float32"})
    is_adapter = source.adapter is not None and not merge
    write = config.objective_spec.model.write_export
    with writing(folder):
        home = folder if folder.exists() else folder.parent  # a mount, a link or the working folder cannot be replaced
        home.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}-", dir=home))
    try:
        with explaining_memory("Export where the host has room for the model in float32."), without_progress_bars():
            error = write(config, source, scratch / "model", folder, is_adapter, dtype)
        with writing(folder):
            write_card(scratch / "model", target.folder if target.trained_with else None, target.only().step)
            if home == folder:
                for entry in list((scratch / "model").iterdir()):
                    entry.rename(folder / entry.name)
            else:
                (scratch / "model").rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return Export(folder, is_adapter, error)
