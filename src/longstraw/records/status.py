"""How a run stands, as another process can tell it, and stopping one."""

import os
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from longstraw.config.files import read_settings
from longstraw.config.runs import is_run, read_record
from longstraw.config.units import duration, size
from longstraw.errors import UserError
from longstraw.records.claim import Owner
from longstraw.records.ledger import Totals, read_heartbeat
from longstraw.records.lines import read_lines
from longstraw.records.log import LOG
from longstraw.records.manifest import saved_steps

_SECONDS_OF_SILENCE = 120.0  # after which a run on another machine is taken for dead


@dataclass(frozen=True)
class RunStatus:
    folder: Path
    status: str  # starting, running, finished, interrupted, failed or died
    name: str | None
    step: int  # how many are done
    num_steps: int | None
    checkpoint: int | None  # the step of the newest
    exit_code: int | None
    error: str | None
    now: dict[str, Any]  # the heartbeat, while it is alive
    ledger: Totals

    @property
    def is_alive(self) -> bool:
        return self.status in ("starting", "running")

    def as_dict(self) -> dict[str, Any]:
        names = ("pid", "phase", "seconds_left", "memory_bytes", "budget_bytes", "warnings")
        live = {name: self.now.get(name) for name in names}
        own = {name: value for name, value in vars(self).items() if name != "now"}
        return {**own, **live, "folder": str(self.folder), "ledger": self.ledger.as_dict()}

    def facts(self) -> dict[str, str]:
        now, code = self.now, "" if self.exit_code is None else f", with exit code {self.exit_code}"
        left, phase_left = (now.get(name) for name in ("seconds_left", "phase_seconds_left"))
        phase = now.get("phase") and f"{now['phase']}, {now['phase_done']:.0%}"
        found = {
            "name": self.name,
            "status": self.status + (f", as process {now['pid']} on {now['host']}" if now else code),
            "cause": self.error,
            "step": self.num_steps and f"{self.step:,} of {self.num_steps:,} done",
            "phase": phase and phase + (f", {duration(phase_left)} left" if phase_left else ""),
            "time left": "memory_bytes" in now
            and ("not known before a step is done" if left is None else duration(left)),
            "memory": "memory_bytes" in now
            and f"{size(now['memory_bytes'])} now, {size(now['peak_bytes'])} peak, of {size(now['budget_bytes'])}",
            "checkpoint": "none" if self.checkpoint is None else f"step {self.checkpoint:,}",
            **{f"warning {number}": text for number, text in enumerate(now.get("warnings", ()), 1)},
            "log": str(self.folder / LOG),
        }
        return {name: text for name, text in found.items() if text}

    def __str__(self) -> str:
        lines = "\n".join(f"{name:<10}  {text}" for name, text in self.facts().items())
        return f"{lines}\n\n{self.ledger}" if self.ledger.goodput is not None else lines


def run_status(run: str | os.PathLike[str]) -> RunStatus:
    folder = Path(run).expanduser().absolute()
    owner, beat = Owner.of(folder), read_heartbeat(folder)
    is_beating = owner is not None and (beat.get("host"), beat.get("pid")) == (owner.host, owner.pid)
    is_alive = owner is not None and (
        bool(owner.process()) if owner.is_here else is_beating and time.time() - beat["time"] < _SECONDS_OF_SILENCE
    )
    if not is_run(folder) and not is_alive:
        hint = f"One ended before it began to train: see {folder / LOG}." if os.access(folder / LOG, os.F_OK) else ""
        raise UserError(f"{folder} holds no run. {hint or 'Give the output_dir of one.'}")
    record, settings = (read_record(folder), read_settings(folder / "config.yaml")) if is_run(folder) else ({}, {})
    status, now = record.get("status", ""), {}
    if owner and is_alive:
        status, now = ("running", beat) if is_beating else ("starting", {"pid": owner.pid, "host": owner.host})
    last = deque(read_lines(folder / "metrics.jsonl"), maxlen=1)
    return RunStatus(
        folder=folder,
        status="died" if status == "running" and not is_alive else status,
        name=record.get("name"),
        step=last[0]["step"] if last else 0,
        num_steps=settings.get("num_steps"),
        checkpoint=max(saved_steps(folder), default=None),
        exit_code=None if is_alive else record.get("exit_code"),
        error=None if is_alive else record.get("error"),
        now=now,
        ledger=Totals.of(folder, status == "running" and is_alive),
    )


def stop_run(run: str | os.PathLike[str], timeout: float = 600.0) -> RunStatus:
    """Have it save and exit, and wait for that. A run that has ended is left alone."""
    status = run_status(run)
    owner = Owner.of(status.folder)
    if not (status.is_alive and owner):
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
    return run_status(run) if is_run(status.folder) else replace(status, status="interrupted", now={})
