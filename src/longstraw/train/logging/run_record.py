"""The files that say how a run began, went and ended: `run.json`, `train.log` and the ledger."""

import json
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from longstraw.config.runs import FORMAT_VERSION
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import RankFailure, UserError, exit_code
from longstraw.records.ledger import Ledger
from longstraw.records.log import Log, has_supervisor, logging_the_end
from longstraw.records.output import as_json, replace_json
from longstraw.records.secrets import hiding_secrets
from longstraw.records.spare import SpareFile

_SELF_EXPLANATORY_ERRORS = (UserError, RankFailure, KeyboardInterrupt)
_BYTES_FOR_THE_END = 2**15  # what `run.json` may grow by on a full disk
_ERROR_CHARACTERS_ON_A_FULL_DISK = 2000  # JSON writes one in up to 12 bytes


class RunRecord:
    """Records one run. It exists from the run's first moment, but writes nothing until `recording` names a folder."""

    ledger: Ledger  # set by `recording`
    _spare: SpareFile  # set by `recording`

    def __init__(self) -> None:
        self._started = time.time()
        self._folder = Path()
        self._fields: dict[str, Any] = {}  # the contents of `run.json`
        self._log: Log | None = None
        self._early_messages: list[str] = []
        self._logs_messages = not has_supervisor()  # a supervisor copies all output to the log itself

    @property
    def run_id(self) -> str:
        """Return the run's id, which is the same through every restart."""
        return self._fields["id"]

    @property
    def kernels(self) -> dict[str, str]:
        """Return the kernel that the run has used for each fast path and case."""
        return self._fields.get("kernels", {})

    def note_kernels(self, kernels: Mapping[str, str]) -> None:
        self._fields["kernels"] = {**self.kernels, **kernels}
        self._write_status("running")

    def log(self, message: str) -> None:
        """Write a message to `train.log`, or keep it until there is one."""
        if self._log is None:
            self._early_messages.append(message)
        elif self._logs_messages:
            self._log.write(message)

    @contextmanager
    def recording(self, folder: Path, fields: Mapping[str, Any], steps_done: int) -> Iterator[None]:
        """Record the run as running during the block, and then record how the block ended."""
        self._folder = folder
        self._fields = dict(fields)
        self._spare = SpareFile(folder / "run.json")
        log = Log(folder)
        with ExitStack() as stack:
            # All that may fail for lack of room comes before the run is called running.
            stack.enter_context(logging_the_end(log))
            stack.callback(self._spare.release)
            self._spare.reserve(len(json.dumps(as_json(fields), indent=2)) + _BYTES_FOR_THE_END)
            self._write_status("running")
            self.ledger = Ledger(folder, self._started, steps_done)
            try:
                self._log = log
                while self._early_messages:
                    self.log(self._early_messages.pop(0))
                yield
            except BaseException as error:
                self._note_end(error)
                raise
            self._note_end(None)

    def note_abrupt_end(self, error: BaseException) -> None:
        """Record the end of a process that is about to exit without unwinding its stack."""
        if self._log is None:
            return
        self._note_end(error)
        if not has_supervisor():
            self._log.write_exit(exit_code(error))

    def _note_end(self, error: BaseException | None) -> None:
        if error is None:
            self.ledger.mark("finished")
            self._fields |= {"ended": _now(), "exit_code": 0}
            self._write_last_status("finished")
            return
        self.ledger.mark("down")
        text = str(error) if isinstance(error, _SELF_EXPLANATORY_ERRORS) else f"{type(error).__name__}: {error}"
        self._fields |= {"ended": _now(), "exit_code": exit_code(error)}
        self._fields["error"] = hiding_secrets(text, os.environ) or None
        with suppress(UserError):  # the first error is the one to report
            self._write_last_status("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")

    def _write_last_status(self, status: str) -> None:
        """Record how the run ended, even if that was by filling the disk."""
        try:
            self._write_status(status)
        except UserError:
            error = self._fields["error"] and self._fields["error"][:_ERROR_CHARACTERS_ON_A_FULL_DISK]
            self._spare.use({**self._fields, "error": error, "status": status})
        self._spare.release()

    def _write_status(self, status: str) -> None:
        replace_json(self._folder / "run.json", {**self._fields, "status": status})


def run_fields(
    config: LongStrawConfig, provenance: Mapping[str, Any], previous_fields: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the fields of `run.json` as a run starts.

    A resumed run keeps the `previous_fields`, and adds its own `provenance` to the list of resumes.
    """
    this_start = {**provenance, "started": _now()}
    if previous_fields is None:
        history = {"id": uuid.uuid4().hex, **this_start, "resumes": []}
    else:
        history = {**previous_fields, "resumes": [*previous_fields["resumes"], this_start]}
    return {
        "format_version": FORMAT_VERSION,
        **history,
        "name": config.name,
        "description": config.description,
        "pid": os.getpid(),
        "launchers": provenance["launchers"],
        "ended": None,
        "exit_code": None,
        "error": None,
    }


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
