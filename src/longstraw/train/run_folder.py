"""The folder that a run writes. `docs/reference/run-folder.md` describes the format."""

import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any, Self

from longstraw.config.files import write_settings
from longstraw.config.runs import FORMAT_VERSION
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import RankFailure, UserError, exit_code
from longstraw.records.claim import claiming
from longstraw.records.ledger import Ledger
from longstraw.records.lines import keep_up_to, read_lines
from longstraw.records.log import Log, has_supervisor, logging_the_end
from longstraw.records.manifest import checkpoint_name
from longstraw.records.output import (
    append_lines,
    new_folder,
    remove,
    remove_partials,
    replace_json,
    replacing,
    sync,
    writing,
)
from longstraw.records.output_dir import IDENTITY, check_output_dir, run_path
from longstraw.records.secrets import hiding_secrets
from longstraw.records.spreadsheet import GrowingCsv
from longstraw.train.checkpoint.journal import cut_journal
from longstraw.train.setup.resuming import PreviousRun

FINAL, IMAGES = "final", "samples"
_EXPLAINED = (UserError, RankFailure, KeyboardInterrupt)
_LOGS = ("metrics.jsonl", "samples.jsonl", "evals.jsonl", "generations.jsonl")


class RunFolder:
    """Nothing but the claim is written before `opened`, so a run that is refused leaves the folder as it was."""

    def __init__(self, config: LongStrawConfig, started: float) -> None:
        check_output_dir(config)
        self.path = run_path(config)
        self._is_named, self._started, self._claim = config.output_dir is not None, started, ExitStack()
        self._config, self._is_claimed = config, False
        self.earlier: PreviousRun | None = None

    def __enter__(self) -> Self:
        if self._is_named and self.path.is_dir():
            with ExitStack() as claim:
                claim.enter_context(claiming(self.path))
                self.earlier = PreviousRun.find(self.path) if self._config.resume else None
                self._claim, self._is_claimed = claim.pop_all(), True
        return self

    def __exit__(self, *_details: object) -> None:
        self._claim.close()

    @contextmanager
    def opened(
        self, config: LongStrawConfig, identity: Mapping[str, Any], provenance: Mapping[str, Any], continues: bool
    ) -> Iterator[LongStrawConfig]:
        """Yields `config` with this folder. Unless it `continues` the earlier run, nothing of that is used."""
        self._make()
        config, earlier = config.updated({"output_dir": str(self.path)}), self.earlier
        self.log, self.csv = Log(self.path), GrowingCsv(self.path / "metrics.jsonl")
        if earlier:
            self._go_back(earlier, config, continues, provenance["model_was_loaded"])
        first = {"id": uuid.uuid4().hex, **provenance, "started": _now(), "resumes": []}
        if earlier and continues:
            first = {**earlier.record, "resumes": [*earlier.record["resumes"], {**provenance, "started": _now()}]}
            identity = {**earlier.identity, "settings": identity["settings"] | earlier.first_sizes(config)}
        names = {"name": config.name, "description": config.description, "pid": os.getpid()}
        names["launchers"] = provenance["launchers"]
        self.record = {
            "format_version": FORMAT_VERSION,
            **first,
            **names,
            "ended": None,
            "exit_code": None,
            "error": None,
        }
        replace_json(self.path / IDENTITY, identity)
        with replacing(self.path / "config.yaml") as partial:
            write_settings(config.updated({"resume": False}), partial)
        self._write_record("running")
        self.ledger = Ledger(self.path, self._started, earlier.step if earlier else 0)
        with logging_the_end(self.log):
            try:
                yield config
            except BaseException as error:
                self.note_end(error)
                raise
            self.note_end(None)

    def note_end(self, error: BaseException | None) -> None:
        self.ledger.mark("down" if error else "finished")
        self.record |= {"ended": _now(), "exit_code": exit_code(error) if error else 0}
        if error is None:
            self._write_record("finished")
            return
        text = str(error) if isinstance(error, _EXPLAINED) else f"{type(error).__name__}: {error}"
        self.record["error"] = hiding_secrets(text, os.environ) or None
        with suppress(UserError):  # the first fault is the one to report
            self._write_record("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")

    def note_abrupt_end(self, error: BaseException) -> None:
        """For an exit that unwinds nothing."""
        self.note_end(error)
        if not has_supervisor():
            self.log.write_exit(exit_code(error))

    def append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        append_lines(self.path / name, lines)

    def sync_logs(self) -> None:
        for path in (self.path / name for name in _LOGS):
            if path.exists():
                sync(path)

    def publish(self, name: str, write: Callable[[Path], None]) -> Path:
        """A folder that appears under its name only once it is whole."""
        with replacing(self.path / name) as partial:
            write(partial)
        return self.path / name

    def _make(self) -> None:
        if not self._is_claimed:
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                self.path = self.path if self._is_named else new_folder(self.path)
            self._claim.enter_context(claiming(self.path))
        if not self.earlier and (self.path / "run.json").exists():
            raise UserError(f"Another run took output_dir {self.path} while this one was starting. Choose another.")

    def _go_back(self, earlier: PreviousRun, config: LongStrawConfig, continues: bool, is_users_model: bool) -> None:
        """To just after its checkpoint. Being killed in here leaves a folder that can be resumed as well."""
        step, final = earlier.step, self.path / FINAL
        for folder in (self.path, self.path / "checkpoints"):
            remove_partials(folder)
        if final.exists() and step != earlier.settings["num_steps"]:
            self._set_aside(final)
        elif final.exists() and step != config.num_steps:
            remove(final)  # the checkpoint has the same weights
        for damaged in earlier.damaged:
            self._set_aside(self.path / checkpoint_name(damaged))
        for name in ("metrics.jsonl", "samples.jsonl", "evals.jsonl"):
            keep_up_to(self.path / name, lambda line: continues and line.get("step", 0) <= step)
        shown = {line.get("image") for line in read_lines(self.path / "samples.jsonl")}
        for image in self.path.glob(f"{IMAGES}/step-*.png"):
            if f"{IMAGES}/{image.name}" not in shown:
                remove(image)
        scored = {(line["step"], line["data"]) for line in read_lines(self.path / "evals.jsonl")}
        keep_up_to(self.path / "generations.jsonl", lambda line: (line.get("step"), line.get("data")) in scored)
        self.csv.rewrite()
        # Under another schedule, or from another random adapter, only the next step has the weights that it had.
        repeats = not earlier.changes_schedule(config) and bool(earlier.progress or not is_users_model)
        cut_journal(self.path, step, 0 if not continues else math.inf if repeats else 1)
        if not continues and (self.path / "base").exists():
            remove(self.path / "base")

    def _set_aside(self, path: Path) -> None:
        names = (self.path / "set-aside" / f"{path.name}.{number}" for number in count(1))
        place = next(name for name in names if not name.exists())
        with writing(self.path):
            place.parent.mkdir(exist_ok=True)
            path.rename(place)

    def _write_record(self, status: str) -> None:
        replace_json(self.path / "run.json", {**self.record, "status": status})


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
