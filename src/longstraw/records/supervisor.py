"""Training in the background, under a supervisor process.

The supervisor copies the run's output to its log. It outlives the run, so it can also record how the run was killed.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from longstraw.config.runs import read_json
from longstraw.errors import UserError, stop_signals
from longstraw.records.claim import Owner
from longstraw.records.ledger import read_heartbeat
from longstraw.records.log import SUPERVISOR, Log, shell_exit_code
from longstraw.records.output import replace_json, writing

SECONDS_TO_START = 120.0  # after which a run that is alive but still loading is left to itself
_SECONDS_TO_DRAIN_OUTPUT = 2.0  # a process that the run started may hold its output open
_ERROR_PREFIX = "longstraw: "  # the start of the line in which the command reports a `UserError`


def detach(folder: Path, arguments: Sequence[str]) -> int | None:
    """Start `longstraw train` with `arguments` in the background, and wait until it trains.

    Return its process id, or None if it has already finished.
    """
    log_path = Log(folder).path
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        log_path.touch()
    log_start = log_path.stat().st_size
    command = [*_python(), "-m", __name__, str(folder), *arguments]
    with log_path.open("ab") as log_file:  # the supervisor's own errors go to the log too
        supervisor = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=log_file, start_new_session=True
        )
    try:
        if pid := _await_start(folder, supervisor):
            return pid
    except KeyboardInterrupt:
        _terminate_run(supervisor.pid)
        raise
    if supervisor.returncode:
        raise UserError(f"The run ended at once: {_cause_of_failure(log_path, log_start)} (See {log_path}.)")
    return None


def _await_start(folder: Path, supervisor: subprocess.Popen[bytes]) -> int | None:
    """Return the run's process id once it has written a heartbeat, or None if the supervisor exits first."""
    deadline = time.monotonic() + SECONDS_TO_START
    while supervisor.poll() is None:
        pid = _owner_under(folder, supervisor.pid)
        if pid and (read_heartbeat(folder).get("pid") == pid or time.monotonic() > deadline):
            return pid
        time.sleep(0.1)
    return None


def _owner_under(folder: Path, supervisor_pid: int) -> int | None:
    """Return the id of the process that has claimed the folder, if it descends from this supervisor."""
    owner = Owner.of(folder)
    process = owner.process() if owner else None
    with suppress(psutil.Error):
        if process and any(parent.pid == supervisor_pid for parent in process.parents()):
            return process.pid
    return None


def _terminate_run(supervisor_pid: int) -> None:
    """Stop the run, or the supervisor itself if it has not started the run yet."""
    with suppress(psutil.Error):
        supervisor = psutil.Process(supervisor_pid)
        for process in supervisor.children() or [supervisor]:
            process.terminate()


def _cause_of_failure(log_path: Path, start: int) -> str:
    """Return the last error that the command reported in the log after byte `start`, or else the log's last lines."""
    with log_path.open("rb") as file:
        file.seek(start)
        text = file.read().decode(errors="replace")
    messages = [line.partition("  ")[2] for line in text.splitlines()]  # without their timestamps
    for message in reversed(messages):
        if message.startswith(_ERROR_PREFIX):
            return message.removeprefix(_ERROR_PREFIX)
    return ", ".join(messages[-2:])


def _python() -> list[str]:
    """Return the command for a child interpreter, which imports from the working directory only if this one does."""
    if sys.path[0] in ("", str(Path.cwd())):
        return [sys.executable]
    return [sys.executable, "-P"]


def _supervise(folder: Path, arguments: Sequence[str]) -> int:
    """Run the training command to its end, and return the supervisor's own exit code."""
    for number in stop_signals():  # a signal that is sent to the whole job reaches the run by itself
        signal.signal(number, lambda *_: None)
    log = Log(folder)
    environment = {**os.environ, SUPERVISOR: str(os.getpid())}
    command = [*_python(), "-u", "-X", "faulthandler", "-m", "longstraw", "train", *arguments]
    run = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment)
    copier = threading.Thread(target=_copy_to_log, args=(run.stdout, log), daemon=True)
    copier.start()
    code = run.wait()
    _record_death(folder / "run.json", run.pid, code)
    copier.join(_SECONDS_TO_DRAIN_OUTPUT)
    log.write_exit(code)
    return int(code != 0)


def _record_death(record_path: Path, pid: int, code: int) -> None:
    """Mark the run as dead if its process has ended without recording that."""
    with suppress(UserError):
        record = read_json(record_path)
        if record.get("status") == "running" and record.get("pid") == pid:
            replace_json(record_path, {**record, "status": "died", "exit_code": shell_exit_code(code)})


def _copy_to_log(lines: Iterable[bytes], log: Log) -> None:
    for line in lines:
        text = line.decode(errors="replace").rstrip("\r\n")
        log.write(text.rpartition("\r")[2])  # keep only the last state of a progress bar that redraws its line


if __name__ == "__main__":
    os._exit(_supervise(Path(sys.argv[1]), sys.argv[2:]))  # exit at once: the copier may still be reading
