"""Training in the background, under a process that outlives it: only such a one can tell how it was killed."""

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
from longstraw.errors import STOP_SIGNALS, UserError
from longstraw.records.claim import Owner
from longstraw.records.ledger import read_heartbeat
from longstraw.records.log import SUPERVISOR, Log
from longstraw.records.output import replace_json, writing

SECONDS_TO_START = 120.0  # after which a run that is alive but still loading is left to itself
_SECONDS_FOR_LAST_WORDS = 2.0  # a process that the run started may hold its output open


def detach(folder: Path, arguments: Sequence[str]) -> int | None:
    """Run `longstraw train` with `arguments`, and wait until it trains. Returns its process id, or None once done."""
    log = Log(folder).path
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        log.touch()
    earlier, quiet = log.stat().st_size, subprocess.DEVNULL
    with log.open("ab") as own_faults:
        command = [*_python(), "-m", __name__, str(folder), *arguments]
        supervisor = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=own_faults, start_new_session=True)
    try:
        if pid := _await_start(folder, supervisor):
            return pid
    except KeyboardInterrupt:
        with suppress(psutil.Error):
            for process in psutil.Process(supervisor.pid).children() or [psutil.Process(supervisor.pid)]:
                process.terminate()
        raise
    if supervisor.returncode:
        with log.open("rb") as file:
            file.seek(earlier)
            lines = [line.partition("  ")[2] for line in file.read().decode(errors="replace").splitlines()]
        mistakes = [line.removeprefix("longstraw: ") for line in lines if line.startswith("longstraw: ")]
        raise UserError(f"The run ended at once: {(mistakes or [', '.join(lines[-2:])])[-1]} (See {log}.)")
    return None


def _await_start(folder: Path, supervisor: subprocess.Popen[bytes]) -> int | None:
    deadline = time.monotonic() + SECONDS_TO_START
    while supervisor.poll() is None:
        owner = Owner.of(folder)
        with suppress(psutil.Error):
            process = owner.process() if owner else None
            is_ours = process and supervisor.pid in (parent.pid for parent in process.parents())
            if (
                process
                and is_ours
                and (read_heartbeat(folder).get("pid") == process.pid or time.monotonic() > deadline)
            ):
                return process.pid
        time.sleep(0.1)
    return None


def _python() -> list[str]:
    """The working directory is searched for modules only if it is in this process."""
    return [sys.executable] if sys.path[0] in ("", str(Path.cwd())) else [sys.executable, "-P"]


def _supervise(folder: Path, arguments: Sequence[str]) -> int:
    for number in STOP_SIGNALS:  # one that is sent to the whole job reaches the run by itself
        signal.signal(number, lambda *_: None)
    log, environment = Log(folder), {**os.environ, SUPERVISOR: str(os.getpid())}
    command = [*_python(), "-u", "-X", "faulthandler", "-m", "longstraw", "train", *arguments]
    run = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment)
    copier = threading.Thread(target=_copy, args=(run.stdout, log), daemon=True)
    copier.start()
    code = run.wait()
    with suppress(UserError):
        record = read_json(folder / "run.json")
        if record.get("status") == "running" and record.get("pid") == run.pid:
            replace_json(
                folder / "run.json", {**record, "status": "died", "exit_code": 128 - code if code < 0 else code}
            )
    copier.join(_SECONDS_FOR_LAST_WORDS)
    log.write_exit(code)
    return int(code != 0)


def _copy(lines: Iterable[bytes], log: Log) -> None:
    for line in lines:
        log.write(line.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2])


if __name__ == "__main__":
    os._exit(_supervise(Path(sys.argv[1]), sys.argv[2:]))  # the copier may still be reading
