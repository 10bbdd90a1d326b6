import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from longstraw import Stopped, UserError, run_status
from longstraw.cli.main import main
from longstraw.records.claim import Owner
from longstraw.records.manifest import saved_steps
from longstraw.train.optimizer import Optimizer
from longstraw.train.stopping import Stopper
from tests.runs import outcome, record, start, wait_until, write_job
from tests.tiny import read_rows, varied


@pytest.fixture(autouse=True)
def _leaves_no_run(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    if (owner := Owner.of(Path("run"))) and owner.pid != os.getpid() and (process := owner.process()):
        with suppress(psutil.Error):
            process.kill()


def steps_done():
    with suppress(FileNotFoundError):
        return Path("run/metrics.jsonl").read_bytes().count(b"\n")
    return 0


def test_a_run_that_is_killed_at_random_moments_ends_the_same(settings_for_tiny):
    scoring = {"eval_data": settings_for_tiny["train_data"], "eval_steps": 10}
    write_job(settings_for_tiny, num_steps=20, save_steps=3, beta=0.1, **scoring)
    assert main(["train", "job.yaml", "--output_dir=whole"]) == 0
    draw = random.Random(0)
    for kill in range(2):
        process, before = start("train", "job.yaml", "--output_dir=run", "--resume"), steps_done()
        wait_until(lambda: steps_done() > before + 2)  # noqa: B023
        if kill == 1:
            wait_until(lambda: any(Path("run/checkpoints").glob("*.partial")))
        else:
            time.sleep(draw.uniform(0, 0.2))
        process.kill()
        assert process.wait() == -signal.SIGKILL and run_status("run").status == "died"
    assert main(["train", "run/config.yaml", "--resume"]) == 0
    assert outcome("run") == outcome("whole")
    done = [mark["step"] for mark in read_rows(Path("run/ledger.jsonl")) if "flops" in mark]
    assert len(done) <= 20 + 2 * 3 and run_status("run").ledger.restarts == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_in_the_middle_of_a_step_saves_the_last_one(train, number):
    def stuck_in_step_3(completion_ids, trainer_state):
        if trainer_state.global_step == 2:
            os.kill(os.getpid(), number)
            time.sleep(600)
        return varied(completion_ids)

    handler = signal.getsignal(number)
    with pytest.raises(Stopped, match=number.name):
        train(stuck_in_step_3, output_dir="run", num_steps=5, save_steps=0)
    assert saved_steps(Path("run")) == [2] and signal.getsignal(number) is handler
    assert (record("run")["status"], record("run")["exit_code"]) == ("interrupted", 128 + number)


def test_a_signal_during_an_update_waits_for_its_record(train, monkeypatch):
    update = Optimizer._update
    monkeypatch.setattr(Optimizer, "_update", lambda *args: (signal.raise_signal(signal.SIGTERM), update(*args)))
    with pytest.raises(Stopped):
        train(output_dir="run", save_steps=0)
    assert saved_steps(Path("run")) == [1] and steps_done() == 1


def test_a_signal_that_a_reward_swallows_still_stops_the_run(train):
    def greedy(completion_ids):
        with suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        return varied(completion_ids)

    with pytest.raises(Stopped):
        train(greedy, output_dir="run")
    assert steps_done() == 0


def test_a_second_signal_exits_at_once(monkeypatch):
    monkeypatch.setattr(os, "_exit", sys.exit)
    with Stopper() as stopper, stopper.deferred(), pytest.raises(SystemExit, match="130"):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(0.1)
        signal.raise_signal(signal.SIGINT)


def test_detach_status_stop_and_a_crash(settings_for_tiny, capsys):
    def said(*arguments, code=0):
        assert main(list(arguments)) == code
        return "".join(capsys.readouterr())

    write_job(settings_for_tiny, num_steps=9, name="first try", memory_budget="8GiB", save_steps=0)
    Path("sleep-3").touch()
    assert str(Path("run/train.log").absolute()) in said("train", "job.yaml", "--output_dir=run", "--detach")
    wait_until(lambda: Path("sleeping").exists())
    asleep = time.time()
    wait_until(lambda: run_status("run").now["time"] > asleep)
    status = json.loads(said("status", "run", "--json"))
    assert (status["status"], status["step"], status["name"], status["budget_bytes"]) == (
        "running",
        2,
        "first try",
        2**33,
    )
    assert status["seconds_left"] > 0 and status["memory_bytes"] > 10**8 and status["phase"] == "reward"
    assert "in use by another run" in said("train", "job.yaml", "--output_dir=run", "--resume", code=2)
    assert "running" in Path(said("report", "run").strip()).read_text()
    assert "has stopped. Its last checkpoint is step 2" in said("stop", "run")
    wait_until(lambda: Path("run/train.log").read_text().endswith("exit code 143\n"))
    assert "interrupted, with exit code 143" in said("status", "run")
    assert Path("run/train.log").read_text().count("step 2/9") == 1

    Path("sleep-3").rename("crash-4")
    main(["train", "--output_dir=run", "--resume", "--detach"])
    wait_until(lambda: "exit code 139 (killed by signal 11" in Path("run/train.log").read_text())
    assert 'noisy.py", line' in Path("run/train.log").read_text()
    assert "died, with exit code 139" in said("status", "run")


@pytest.mark.exhaustive
def test_a_mistake_in_a_detached_run_is_told_to_who_started_it(settings_for_tiny, capsys):
    write_job(settings_for_tiny, train_data="none.jsonl")
    assert main(["train", "job.yaml", "--detach"]) == 2
    assert "none.jsonl does not exist" in capsys.readouterr().err


def test_a_stale_process_id_is_never_signalled(train, capsys):
    owners = []
    train(
        lambda completion_ids: owners.append(Path("run/process.json").read_text()) or varied(completion_ids),
        output_dir="run",
    )
    Path("run/run.json").write_text(json.dumps({**record("run"), "status": "running"}))
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        Path("run/process.json").write_text(json.dumps({**json.loads(owners[0]), "pid": bystander.pid}))
        assert main(["stop", "run"]) == 0 and "is not running (died)" in capsys.readouterr().out
        bystander.communicate(b"\n")
        assert bystander.returncode == 0


def test_the_lock_holds_where_the_owner_cannot_be_seen(train):
    Path("run").mkdir()
    holds = "import fcntl; f = open('run/run.lock', 'a'); fcntl.lockf(f, fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", holds], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(UserError, match="in use by another run"):
            train(output_dir="run", resume=True)
        other.communicate(b"\n")


def test_profile_debug_and_no_secret_in_the_folder(train, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "do-not-write-this-down")
    monkeypatch.delenv("NCCL_DEBUG", raising=False)

    def leaky(completion_ids, trainer_state):
        assert (os.environ["NCCL_DEBUG"], os.environ["CUDA_LAUNCH_BLOCKING"]) == ("INFO", "1")
        if trainer_state.global_step == 2:
            raise ValueError(f"bad key {os.environ['JUDGE_API_KEY']} \x1b[2J")
        return varied(completion_ids)

    with pytest.raises(UserError, match="bad key"):
        train(leaky, output_dir="run", num_steps=3, profile=2, debug=True, description="why")
    (trace,) = Path("run/profile").iterdir()
    names = {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}
    assert trace.name == "step-000002.json" and {"read", "sweep", "aten::mm"} <= names
    assert "NCCL_DEBUG" not in os.environ and record("run")["description"] == "why"
    assert not any(b"do-not-write" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    log = Path("run/train.log").read_text()
    assert "in leaky" in log and "\x1b" not in log and log.endswith("exit code 2\n")
