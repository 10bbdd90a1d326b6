"""Snapshots under real signals, in one process, on two ranks and through the Slurm script."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from longstraw.cli.main import main
from longstraw.records.snapshots import snapshot_summary
from tests.interrupting import restored_tokens, trainer_of
from tests.layouts import DOCUMENT, ROOT, gradient, job, require_same_run, train, train_on_ranks
from tests.runs import outcome, record, wait_until, write_job
from tests.tiny import read_rows, relative_error

# Rank 0 runs it before the command. Every second rest has a snapshot, and all ranks die soon after one in a phase.
KILLER = """
import os, psutil, signal, sys
from longstraw.cli.main import main
from longstraw.snapshots import files
from longstraw.train.checkpoint.snapshots import Snapshots
wanted, later, phases, rest, append = sys.argv[1], int(sys.argv[2]), [], Snapshots.rest, files._append

def die_if(holds):
    if holds and phases.count(wanted.split()[-1]) > later:
        for process in (*psutil.Process().children(), psutil.Process()):
            process.kill()

Snapshots.rest = lambda self, phase: (phases.append(phase), die_if(wanted == phase), rest(self, phase))
Snapshots._is_due = lambda self: len(phases) % 2 == 0
files._append = lambda *arguments: (append(*arguments), die_if(wanted.startswith("snapshot")))
main(["train", "job.yaml", "--output_dir=cut", "--resume"])
"""


def long_job(**changes):
    settings = job("llama", num_steps=1, prompts_per_step=1, chunk_size=4, kept_tokens=0, capsule_ratio=0.2)
    write_job(settings | {"min_completion_length": 40, "max_completion_length": 40, "replay_tokens": 120}, **changes)


@pytest.mark.parametrize(
    ("ranks", "moments"), [(1, ["read", "sample", "snapshot in sweep"]), (2, ["snapshot in sample", "sweep"])]
)
def test_sigkill_in_each_phase_ends_bit_for_bit(capsys, ranks, moments):
    long_job(num_gpus=ranks)
    draw = random.Random(ranks)
    for moment in moments:
        killed = subprocess.run([sys.executable, "-c", KILLER, moment, str(draw.randint(5, 7))], capture_output=True)
        assert killed.returncode == -signal.SIGKILL and b"Warning" not in killed.stderr, killed.stderr
        assert snapshot_summary(Path("cut"))["phase"] == moment.split()[-1]
    for run in ("cut", "whole"):
        assert main(["train", "job.yaml", f"--output_dir={run}", "--resume"]) == 0
    assert "Warning" not in capsys.readouterr().err
    assert outcome("cut") == outcome("whole") and restored_tokens("cut")[0] > len(DOCUMENT)


SHARDED_REPLICAS = {"data_parallel_size": 2, "shard_weights": True, "lora_rank": 0}
LAYOUTS = {
    "context": ("qwen", {"beta": 0.1, "keep_attention": True}),
    "sharded replicas": ("llama", SHARDED_REPLICAS),
    "replicas": ("llama", {"data_parallel_size": 2, "beta": 0.1}),
    "experts": ("glm", {"data_parallel_size": 2, "expert_parallel": True}),
    "sharded context": ("deepseek_v4", {"shard_weights": True, "lora_rank": 0}),
}
# It is given to each rank. Rank 1 alone has each reason to pause, at its rests with these numbers.
DISTURBED = """
import os, signal
from longstraw.snapshots.step_state import ShortOfMemory
from longstraw.train.checkpoint import snapshots
from tests.layouts import main
snapshots._LEAST_WORTH = snapshots._WORTH_FOR_THE_GUARD = 0
rest, rests = snapshots.Snapshots.rest, {}

def counted(self, phase):
    run = self._context.config.output_dir
    number = rests[run] = rests.get(run, 0) + 1
    if os.environ["RANK"] == "1" and number == int(os.environ["AT_REST"]):
        if os.environ["REASON"] == "signal":
            signal.raise_signal(signal.SIGTERM)
        else:
            self._context.step_state.shortage = ShortOfMemory("Memory ran short", False)
    rest(self, phase)

snapshots.Snapshots.rest = counted
snapshots.Snapshots._is_due = lambda self: os.environ["RANK"] == "0" and rests[self._context.config.output_dir] % 7 == 0
"""


def disturb(monkeypatch, reason, rest):
    Path("disturbed.py").write_text(DISTURBED)
    monkeypatch.setenv("REASON", reason)
    monkeypatch.setenv("AT_REST", str(rest))
    return "disturbed"


@pytest.mark.default_cases("two layouts")
@pytest.mark.parametrize("names", [list(LAYOUTS)[:2], list(LAYOUTS)[2:]], ids=["two layouts", "three more"])
def test_the_guard_goes_on_with_all_ranks_when_one_runs_short(monkeypatch, names):
    jobs = [job(LAYOUTS[name][0], **LAYOUTS[name][1], num_steps=1, output_dir=name) for name in names]
    train_on_ranks(2, jobs, module=disturb(monkeypatch, "memory", rest=3))
    for settings in jobs:
        run = Path(settings["output_dir"])
        alone = {**settings, "data_parallel_size": 1, "shard_weights": False, "expert_parallel": False}
        require_same_run(run, train({**alone, "output_dir": f"{run} alone"}))
        (line,) = read_rows(run / "metrics.jsonl")
        assert line["memory/redone"] == 1 and line["tokens/restored"] > 0 and not (run / "set-aside").exists()
        assert "Memory ran short on rank 1. Going on from" in "".join(log.read_text() for log in run.glob("*.log"))


@pytest.mark.default_cases("context")
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_signal_to_a_worker_takes_a_snapshot_on_all_ranks(monkeypatch, capsys, name):
    model, changes = LAYOUTS[name]
    settings = job(model, **changes, num_steps=1, output_dir="cut", resume=True)
    with pytest.raises(AssertionError, match="stopped by SIGTERM"):
        train_on_ranks(2, [settings], module=disturb(monkeypatch, "signal", rest=3))
    assert record("cut")["status"] == "interrupted"
    shutil.copytree("cut", "alone")
    train_on_ranks(2, [settings])
    assert restored_tokens("cut")[0] > 0

    trainer_of(settings)("alone", num_gpus=1, data_parallel_size=1, shard_weights=False, expert_parallel=False)
    assert "is from other ranks" in capsys.readouterr().err and restored_tokens("alone") == [0]
    assert relative_error(gradient("cut"), gradient("alone")) < 1e-4


STAND_INS = {
    "srun": 'exec "$@"',
    "torchrun": f'exec {sys.executable} -m torch.distributed.run --local-addr=127.0.0.1 "${{@/#gpu/1}}"',
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> scontrol.log; fi',
}


@pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")
def test_the_slurm_script_stops_on_its_signal_and_queues_itself_again(monkeypatch):
    """Slurm's own commands are stand-ins, and torchrun is real."""
    long_job()
    Path("bin").mkdir()
    for name, line in STAND_INS.items():
        Path("bin", name).write_text(f"#!/usr/bin/env bash\n{line}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    job_id = str(os.getpid())  # from which the script takes its port
    for name, value in {"JOB_NODELIST": "here", "JOB_NUM_NODES": "1", "JOB_ID": job_id}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    command = ["bash", f"{ROOT}/examples/train.slurm", "job.yaml", "--output_dir=cut"]

    Path("sleep-1").touch()
    script = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    wait_until(lambda: Path("sleeping").exists() or script.poll() is not None)
    time.sleep(1)
    script.send_signal(signal.SIGUSR1)
    said, _ = script.communicate()
    assert script.returncode == 0 and Path("scontrol.log").read_text() == f"requeue {job_id}\n", said
    assert record("cut")["exit_code"] == 128 + signal.SIGUSR1 and snapshot_summary(Path("cut"))

    Path("sleep-1").unlink()
    subprocess.run(command, check=True, capture_output=True)
    assert restored_tokens("cut")[0] > 0 and Path("scontrol.log").read_text().count("requeue") == 1
    assert record("cut")["status"] == "finished"
