"""The folder that a run writes. `docs/run-folder.md` describes the format."""

import os
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from longstraw.config.files import write_settings
from longstraw.config.runs import FORMAT_VERSION
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.runtime.output import append_lines, new_folder, replace_json, writing

_RUN_ENTRIES = (
    "run.json",
    "metrics.jsonl",
    "samples.jsonl",
    "evals.jsonl",
    "checkpoints",
    "final",
    "base",
    "best.json",
    "generations.jsonl",
    "config.yaml",
)


def check_output_dir(output_dir: str | None) -> None:
    """Refuse a folder that holds a run or cannot be written, without making anything yet."""
    path = Path(output_dir or "runs").expanduser().absolute()
    try:
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
        taken = [name for name in _RUN_ENTRIES if output_dir and nearest == path and (path / name).exists()]
    except OSError as error:
        raise UserError(f"Cannot use {path} as output_dir: {error.strerror}.") from None
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write a run under {nearest}: it is not a writable folder. Choose another output_dir.")
    if taken:
        what = "a run" if "run.json" in taken else f"{taken[0]}, which a run would overwrite"
        raise UserError(f"output_dir {path} already holds {what}. Choose another output_dir.")


class RunFolder:
    def __init__(self, config: LongStrawConfig, provenance: Mapping[str, Any]) -> None:
        self.path = Path(config.output_dir or "runs").expanduser().absolute()
        self._record = {"format_version": FORMAT_VERSION, **provenance, "started": _now(), "ended": None}
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            if config.output_dir is None:
                self.path = new_folder(self.path)
            (self.path / "run.json").touch(exist_ok=False)  # of two runs started together, one gets the folder
            self._write_record("running")
            self.config = config.updated({"output_dir": str(self.path)})
            write_settings(self.config, self.path / "config.yaml")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_details: object) -> None:
        self._record["ended"] = _now()
        self._write_record("finished" if kind is None else "interrupted" if kind is KeyboardInterrupt else "failed")

    def append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        append_lines(self.path / name, lines)

    def save_model(self, name: str, save: Callable[[Path], None]) -> Path:
        """The folder appears under its name only once it is whole."""
        target = self.path / name
        partial = target.with_name(f"{target.name}.partial")
        with writing(self.path):
            save(partial)
            return partial.rename(target)

    def _write_record(self, status: str) -> None:
        replace_json(self.path / "run.json", {**self._record, "status": status})


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
