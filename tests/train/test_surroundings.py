"""Runs whose terminal closes, whose output nobody reads, or whose disk fills up."""

import errno
import io
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from longstraw import Stopped, UserError, run_status
from longstraw.cli.main import main
from longstraw.records.manifest import saved_steps
from longstraw.train.stopping import Stopper
from tests.runs import record, wait_until, write_job
from tests.tiny import varied

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals and terminals")

LONGSTRAW = [sys.executable, "-m", "longstraw"]
RELEASED_RUN = str(Path(__file__).parents[1] / "formats/version-1/run")


@contextmanager
def hang_ups(handler):
    previous = signal.signal(signal.SIGHUP, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.fixture(autouse=True)
def _even_under_nohup():
    with hang_ups(signal.default_int_handler):  # a child process gets the default action
        yield


@contextmanager
def unread_pipe():
    read_end, write_end = os.pipe()
    os.close(read_end)
    with suppress(BrokenPipeError), os.fdopen(write_end, "w", buffering=1) as pipe:
        yield pipe


def in_step(step, act):
    def reward(completion_ids, trainer_state):
        if trainer_state.global_step + 1 == step:
            act()
        return varied(completion_ids)

    return reward


def test_a_hang_up_saves_and_stops_unless_it_is_ignored(train):
    hangs_up = in_step(2, lambda: signal.raise_signal(signal.SIGHUP))
    with pytest.raises(Stopped, match="SIGHUP"):
        train(hangs_up, output_dir="run", save_steps=0)
    assert saved_steps(Path("run")) == [1] and record("run")["exit_code"] == 129
    with hang_ups(signal.SIG_IGN):
        train(hangs_up, output_dir="nohup")
    assert record("nohup")["status"] == "finished"


@pytest.mark.parametrize("first", [signal.SIGHUP, signal.SIGTERM])
def test_a_later_hang_up_does_not_skip_the_save(first, monkeypatch):
    monkeypatch.setattr(os, "_exit", sys.exit)
    with Stopper() as stopper, stopper.deferred():
        signal.raise_signal(first)
        time.sleep(0.1)
        signal.raise_signal(signal.SIGHUP)
        assert stopper.pending().signal_number == first


@pytest.mark.default_cases("2")
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_terminal_that_closes_has_the_run_saved(settings_for_tiny, ranks):
    write_job(settings_for_tiny, num_steps=5, save_steps=0, num_gpus=ranks, output_dir="run")
    Path("sleep-3").touch()
    window, terminal = os.openpty()
    os.set_blocking(window, False)
    program = f"import os; os.login_tty({terminal}); os.execv({sys.executable!r}, {[*LONGSTRAW, 'train', 'job.yaml']})"
    process = subprocess.Popen([sys.executable, "-c", program], pass_fds=[terminal])
    os.close(terminal)

    def is_in_step_3():
        with suppress(BlockingIOError):
            os.read(window, 2**16)
        return Path("sleeping").exists()

    try:
        wait_until(is_in_step_3)
        workers = psutil.Process(process.pid).children()
        os.close(window)
        assert process.wait(60) == 129
    finally:
        process.kill()
    assert len(workers) == ranks - 1 and not any(worker.is_running() for worker in workers)
    assert saved_steps(Path("run")) == [2] and record("run")["error"] == "stopped by SIGHUP"
    assert "saved step 2" in Path("run/train.log").read_text()


@pytest.mark.default_cases("nohup")
@pytest.mark.parametrize(("handler", "code"), [(signal.SIG_DFL, 129), (signal.SIG_IGN, 143)], ids=["plain", "nohup"])
def test_a_detached_run_and_its_supervisor_take_a_hang_up_as_their_starter_would(settings_for_tiny, handler, code):
    write_job(settings_for_tiny, num_steps=5, save_steps=0, output_dir="run")
    Path("sleep-2").touch()
    with hang_ups(handler):
        assert main(["train", "job.yaml", "--detach"]) == 0
    run = psutil.Process(record("run")["pid"])
    try:
        wait_until(Path("sleeping").exists)
        os.killpg(os.getpgid(run.pid), signal.SIGHUP)
        time.sleep(0.5)  # if it is wrongly heeded, it is the first signal
        if handler == signal.SIG_IGN:
            run.terminate()
        wait_until(lambda: "exit code" in Path("run/train.log").read_text())
    finally:
        with suppress(psutil.Error):
            run.kill()
    assert Path("run/train.log").read_text().endswith(f"exit code {code}\n") and saved_steps(Path("run")) == [1]


def test_training_goes_on_into_its_log_when_nobody_reads_its_output(train, monkeypatch):
    with unread_pipe() as out, unread_pipe() as err, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        train(in_step(1, lambda: print("from the reward")), output_dir="run")
        assert (sys.stdout, sys.stderr) == (out, err)
    log = Path("run/train.log").read_text()
    assert "step 2/2" in log and log.endswith("exit code 0\n")


@pytest.mark.exhaustive
def test_the_command_trains_on_two_ranks_with_nobody_reading(settings_for_tiny):
    write_job(settings_for_tiny, num_gpus=2, output_dir="run")
    with unread_pipe() as pipe:
        assert subprocess.run([*LONGSTRAW, "train", "job.yaml"], stdout=pipe, stderr=pipe).returncode == 0
    assert "Traceback" not in Path("run/train.log").read_text()


@pytest.mark.parametrize("arguments", [["status", RELEASED_RUN], ["train", "--help"]], ids=["short", "long"])
def test_another_command_ends_quietly_when_nobody_reads_its_result(arguments):
    with unread_pipe() as pipe:
        result = subprocess.run([*LONGSTRAW, *arguments], stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_mistake_keeps_its_exit_code_when_nobody_reads_it():
    with unread_pipe() as pipe:
        assert subprocess.run([*LONGSTRAW, "status", "nowhere"], stderr=pipe).returncode == 2


class _CannotGrow(io.FileIO):
    """A file on a full disk, which can only be written over."""

    def write(self, content):
        if self.tell() + len(content) > os.fstat(self.fileno()).st_size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return super().write(content)


def fill_disk(monkeypatch):
    real_open = io.open

    def open_on_a_full_disk(file, mode="r", *arguments, **options):
        if mode == "r+b":
            return _CannotGrow(file, "r+")
        if "r" not in mode:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real_open(file, mode, *arguments, **options)

    monkeypatch.setattr(io, "open", open_on_a_full_disk)


@pytest.mark.parametrize("cause", [None, "\U0001f6a2" * 10**4], ids=["the disk", "a long error"])
def test_status_gives_the_cause_when_the_disk_is_full(train, monkeypatch, cause):
    def fill():
        fill_disk(patch)
        if cause:
            raise KeyboardInterrupt(cause)

    with monkeypatch.context() as patch, pytest.raises((UserError, KeyboardInterrupt)):
        train(in_step(2, fill), output_dir="run", save_steps=0)
    status = run_status("run")
    if cause:
        assert status.status == "interrupted" and status.error[:100] == cause[:100]
    else:
        assert (status.status, status.exit_code) == ("failed", 2) and "No space left on device" in str(status)
    train(in_step(0, None), output_dir="run", resume=True)
    assert run_status("run").status == "finished" and not list(Path("run").glob("*.spare"))
