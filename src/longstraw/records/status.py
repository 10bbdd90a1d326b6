"""Reading a run's status from its folder, and stopping a run, both from another process."""

import os
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from longstraw.config.runs import is_run, read_record, read_run_settings
from longstraw.config.units import duration, size
from longstraw.errors import UserError
from longstraw.records.claim import Owner
from longstraw.records.ledger import Totals, read_heartbeat
from longstraw.records.lines import read_lines
from longstraw.records.log import LOG
from longstraw.records.manifest import saved_steps
from longstraw.records.snapshots import snapshot_summary

_SECONDS_OF_SILENCE = 120.0  # after which a run on another machine is taken for dead


@dataclass(frozen=True)
class RunStatus:
    """What `longstraw status` shows of a run."""

    folder: Path
    status: str  # starting, running, finished, interrupted, failed or died
    name: str | None
    step: int  # how many steps are done
    num_steps: int | None
    checkpoint: int | None  # the step of the newest checkpoint
    exit_code: int | None
    error: str | None
    now: dict[str, Any]  # the latest heartbeat, or empty unless the run is alive
    ledger: Totals
    snapshot: dict[str, Any] | None = None  # the `step`, `phase`, `seconds` and `time` of the newest one

    @property
    def is_alive(self) -> bool:
        return self.status in ("starting", "running")

    def as_dict(self) -> dict[str, Any]:
        """Return the object that `longstraw status --json` prints."""
        live_names = ("pid", "phase", "seconds_left", "memory_bytes", "budget_bytes", "warnings")
        return {
            "folder": str(self.folder),
            "status": self.status,
            "name": self.name,
            "step": self.step,
            "num_steps": self.num_steps,
            "checkpoint": self.checkpoint,
            "snapshot": self.snapshot,
            "exit_code": self.exit_code,
            "error": self.error,
            "ledger": self.ledger.as_dict(),
            **{name: self.now.get(name) for name in live_names},
        }

    def facts(self) -> dict[str, str]:
        """Return the lines to show, by label. What is not known is left out."""
        facts = {}
        if self.name:
            facts["name"] = self.name
        if status := self._describe_status():
            facts["status"] = status
        if self.error:
            facts["cause"] = self.error
        if self.num_steps:
            facts["step"] = f"{self.step:,} of {self.num_steps:,} done"
        facts |= _progress_facts(self.now)
        facts["checkpoint"] = "none" if self.checkpoint is None else f"step {self.checkpoint:,}"
        if snapshot := self.snapshot:
            facts["snapshot"] = (
                f"step {snapshot['step']:,}, after {duration(snapshot['seconds'])} of it, in {snapshot['phase']}"
            )
        for number, warning in enumerate(self.now.get("warnings", ()), start=1):
            facts[f"warning {number}"] = warning
        facts["log"] = str(self.folder / LOG)
        return facts

    def __str__(self) -> str:
        lines = "\n".join(f"{name:<10}  {text}" for name, text in self.facts().items())
        if self.ledger.goodput is None:
            return lines
        return f"{lines}\n\n{self.ledger}"

    def _describe_status(self) -> str:
        if self.now:
            return f"{self.status}, as process {self.now['pid']} on {self.now['host']}"
        if self.exit_code is not None:
            return f"{self.status}, with exit code {self.exit_code}"
        return self.status


def run_status(run: str | os.PathLike[str]) -> RunStatus:
    """Return the status of the run whose `output_dir` is `run`."""
    folder = Path(run).expanduser().absolute()
    owner = Owner.of(folder)
    heartbeat = read_heartbeat(folder)
    is_alive = owner is not None and _is_alive(owner, heartbeat)
    record: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    if is_run(folder):
        record = read_record(folder)
        settings = read_run_settings(folder)
    elif not is_alive:
        hint = "Give the output_dir of one."
        if os.access(folder / LOG, os.F_OK):
            hint = f"One ended before it began to train: see {folder / LOG}."
        raise UserError(f"{folder} holds no run. {hint}")
    now: dict[str, Any] = {}
    if owner is None or not is_alive:
        status = record.get("status", "")
        if status == "running":  # it never recorded its end
            status = "died"
    elif _is_from(owner, heartbeat):
        status = "running"
        now = heartbeat
    else:
        status = "starting"
        now = {"pid": owner.pid, "host": owner.host}
    last_metrics = deque(read_lines(folder / "metrics.jsonl"), maxlen=1)
    snapshot = snapshot_summary(folder)
    return RunStatus(
        folder=folder,
        status=status,
        name=record.get("name"),
        step=last_metrics[0]["step"] if last_metrics else 0,
        num_steps=settings.get("num_steps"),
        checkpoint=max(saved_steps(folder), default=None),
        exit_code=None if is_alive else record.get("exit_code"),
        error=None if is_alive else record.get("error"),
        now=now,
        ledger=Totals.of(folder, is_alive=status == "running"),
        snapshot=snapshot and {name: snapshot[name] for name in ("step", "phase", "seconds", "time")},
    )


def stop_run(run: str | os.PathLike[str], timeout: float = 600.0) -> RunStatus:
    """Ask a run to save and exit, wait until it has, and return its status. A run that has ended is left alone."""
    status = run_status(run)
    owner = Owner.of(status.folder)
    if not status.is_alive or owner is None:
        return status
    if not owner.is_here:
        raise UserError(f"That run is on {owner.host}. Stop it there.")
    try:
        with suppress(psutil.NoSuchProcess):
            if process := owner.process():
                process.terminate()
    except psutil.AccessDenied:
        raise UserError(f"Process {owner.pid} belongs to another user.") from None
    deadline = time.monotonic() + timeout
    while Owner.of(status.folder) == owner and owner.process():
        if time.monotonic() > deadline:
            raise UserError(f"The run is still saving after {duration(timeout)}. A second stop ends it at once.")
        time.sleep(0.1)
    if not is_run(status.folder):  # it was stopped before it had written its record
        return replace(status, status="interrupted", now={})
    return run_status(run)


def _is_alive(owner: Owner, heartbeat: dict[str, Any]) -> bool:
    """Look for the owner's process if it is on this machine, and otherwise for a recent heartbeat from it."""
    if owner.is_here:
        return owner.process() is not None
    return _is_from(owner, heartbeat) and time.time() - heartbeat["time"] < _SECONDS_OF_SILENCE


def _is_from(owner: Owner, heartbeat: dict[str, Any]) -> bool:
    """Return whether the owner wrote this heartbeat, and not an earlier process of the run."""
    return heartbeat.get("host") == owner.host and heartbeat.get("pid") == owner.pid


def _progress_facts(heartbeat: dict[str, Any]) -> dict[str, str]:
    """Describe a live run's phase, its time left and its memory."""
    facts = {}
    if heartbeat.get("phase"):
        facts["phase"] = f"{heartbeat['phase']}, {heartbeat.get('phase_done', 0):.0%}"
        if phase_seconds_left := heartbeat.get("phase_seconds_left"):
            facts["phase"] += f", {duration(phase_seconds_left)} left"
    if heartbeat.keys() >= {"memory_bytes", "peak_bytes", "budget_bytes"}:
        seconds_left = heartbeat.get("seconds_left")
        facts["time left"] = "not known before a step is done" if seconds_left is None else duration(seconds_left)
        facts["memory"] = (
            f"{size(heartbeat['memory_bytes'])} now, {size(heartbeat['peak_bytes'])} peak, "
            f"of {size(heartbeat['budget_bytes'])}"
        )
    return facts
