"""The folder that a run writes. `docs/reference/run-folder.md` describes the format."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from longstraw.config.files import write_settings
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.records.claim import claiming
from longstraw.records.output import append_lines, new_folder, replace_json, replacing, sync, writing
from longstraw.records.output_dir import IDENTITY, check_output_dir, run_path
from longstraw.records.spreadsheet import GrowingCsv
from longstraw.train.checkpoint.rewind import rewind_folder
from longstraw.train.logging.run_record import RunRecord, run_fields
from longstraw.train.setup.identity import Identity
from longstraw.train.setup.resuming import PreviousRun

_LINE_FILES = ("metrics.jsonl", "samples.jsonl", "evals.jsonl", "generations.jsonl")


class RunFolder:
    """A context in which this process has the only claim to a run's folder. Only rank 0 has one.

    Nothing but the claim is written before `opened`, so a run that is refused leaves the folder as it was.
    """

    csv: GrowingCsv  # set by `opened`

    def __init__(self, config: LongStrawConfig, record: RunRecord) -> None:
        check_output_dir(config)
        self.path = run_path(config)
        self.record = record
        self.previous_run: PreviousRun | None = None  # the run that the folder holds, if this one resumes it
        self._resumes = config.resume
        self._is_named_by_user = config.output_dir is not None
        self._claim = ExitStack()
        self._is_claimed = False

    def __enter__(self) -> Self:
        if self._is_named_by_user and self.path.is_dir():
            with ExitStack() as claim:
                claim.enter_context(claiming(self.path))
                if self._resumes:
                    self.previous_run = PreviousRun.find(self.path)
                self._claim = claim.pop_all()
                self._is_claimed = True
        return self

    def __exit__(self, *_details: object) -> None:
        self._claim.close()

    @contextmanager
    def opened(
        self, config: LongStrawConfig, identity: Identity, provenance: Mapping[str, Any], continues: bool
    ) -> Iterator[LongStrawConfig]:
        """Write the run's first files, and record how the block ends. Yields `config` with this `output_dir`.

        Unless this run `continues` the previous one, nothing of that run is used.
        """
        self._create()
        config = config.updated({"output_dir": str(self.path)})
        self.csv = GrowingCsv(self.path / "metrics.jsonl")
        previous = self.previous_run
        previous_fields = None
        if previous:
            rewind_folder(previous, config, continues, provenance)
            self.csv.rewrite()
        if previous and continues:
            previous_fields = previous.record
            identity = {**previous.identity, "settings": identity["settings"] | previous.first_sizes(config)}

        fields = run_fields(config, provenance, previous_fields)
        replace_json(self.path / IDENTITY, identity)
        with replacing(self.path / "config.yaml") as partial:
            write_settings(config.updated({"resume": False}), partial)
        with self.record.recording(self.path, fields, previous.step if previous else 0):
            yield config

    def append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        """Append lines to one of the folder's JSON Lines files."""
        append_lines(self.path / name, lines)

    def sync_lines(self) -> None:
        """Make the appended lines durable."""
        for name in _LINE_FILES:
            if (self.path / name).exists():
                sync(self.path / name)

    def publish(self, name: str, write: Callable[[Path], None]) -> Path:
        """Have `write` fill a subfolder, which appears under `name` only once it is complete."""
        with replacing(self.path / name) as partial:
            write(partial)
        return self.path / name

    def _create(self) -> None:
        if not self._is_claimed:
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                if not self._is_named_by_user:
                    self.path = new_folder(self.path)
            self._claim.enter_context(claiming(self.path))
        if not self.previous_run and (self.path / "run.json").exists():
            raise UserError(f"Another run took output_dir {self.path} while this one was starting. Choose another.")
