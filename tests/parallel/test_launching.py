"""Ranks that longstraw starts, and ranks under torchrun: how they begin, fail and resume."""

import copy
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from longstraw import LongStrawConfig, LongStrawTrainer, RankFailure, Stopped, UserError
from longstraw.cli.main import main
from tests.layouts import job, require_same_run, torchrun, train
from tests.runs import outcome, record, start, wait_until, write_job
from tests.tiny import read_rows, relative_error, tiny_model, tiny_tokenizer, varied, write_rows

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")


@pytest.fixture
def others():
    """Gives the processes that the test has started. None may outlive it."""
    before = set(psutil.Process().children(recursive=True))

    def find():
        return sorted(set(psutil.Process().children(recursive=True)) - before, key=lambda process: process.pid)

    yield find
    left = [process for process in find() if is_alive(process)]
    for process in left:
        process.kill()
    assert not left


def is_alive(process):
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def at_step(step, act):
    def varied_but(completion_ids, trainer_state, **_):
        if trainer_state.global_step + 1 == step:
            act()
        return varied(completion_ids)

    varied_but.__name__ = "varied"
    return varied_but


def test_a_model_rows_and_a_closure_from_python_train_on_ranks_that_it_starts(others):
    calls, settings = [], {**job("llama"), "model_name": None, "train_data": None, "num_steps": 2}
    rows, given = read_rows(Path("rows.jsonl")), tiny_model(lora=True)

    def weights_after(model, **layout):
        def counted(completion_ids, **_):
            calls.append(completion_ids)
            return varied(completion_ids)

        LongStrawTrainer(LongStrawConfig(**settings | layout), counted, model, tiny_tokenizer()).train(rows)
        return torch.cat([weight.flatten() for weight in model.parameters() if weight.requires_grad]).detach()

    wanted = weights_after(copy.deepcopy(given))
    found = weights_after(given, num_gpus=2, data_parallel_size=2)
    assert relative_error(found, wanted) < 1e-5
    assert len(calls) == 10 and sorted(calls[:5]) == sorted(calls[5:])
    assert not torch.distributed.is_initialized()


@pytest.mark.exhaustive
def test_sharded_weights_are_saved_on_a_signal_or_a_failing_reward_and_resume_on_other_ranks(others):
    settings = job("glm", lora_rank=0, save_steps=0, num_steps=4, output_dir="run", resume=True)
    wanted = train({**settings, "output_dir": "alone", "save_steps": 1, "save_total_limit": None})
    with pytest.raises(Stopped, match="SIGUSR1"):
        layout = {"num_gpus": 2, "shard_weights": True, "expert_parallel": True, "prompts_per_step": 4}
        train({**settings, **layout}, at_step(2, lambda: others()[0].send_signal(signal.SIGUSR1) or time.sleep(1)))
    assert [path.name for path in Path("run").glob("checkpoints/*")] == ["step-000001"]
    with pytest.raises(UserError, match=r"The reward varied failed on .*ZeroDivisionError"):
        train({**settings, "num_gpus": 3, "data_parallel_size": 3}, at_step(3, lambda: 1 / 0))
    assert Path("run/checkpoints/step-000002/state/rank-2").is_dir()
    require_same_run(train({**settings, "num_gpus": 1, "data_parallel_size": 1}), wanted)


@pytest.mark.default_cases("dead")
@pytest.mark.parametrize(
    ("harm", "message"),
    [("kill", "was killed by SIGKILL"), ("suspend", "has died or hangs: it is silent for")],
    ids=["dead", "hung"],
)
def test_a_dead_or_hung_rank_is_named_and_the_last_step_is_saved(others, harm, message):
    settings = job("llama", num_gpus=2, shard_weights=True, save_steps=0, rank_timeout="4s", output_dir="run")
    with pytest.raises(RankFailure, match=rf"Rank 1 \(process \d+ on .*\) {message}"):
        train(settings, at_step(2, lambda: getattr(others()[0], harm)()))
    assert record("run")["error"].startswith("Rank 1") and Path("run/checkpoints/step-000001").is_dir()


@pytest.mark.default_cases("debug")
@pytest.mark.parametrize("by_setting", [True, False], ids=["debug", "a variable set after torch was imported"])
def test_all_ranks_have_the_debug_level_of_rank0(others, monkeypatch, by_setting):
    monkeypatch.delenv("TORCH_DISTRIBUTED_DEBUG", raising=False)
    if not by_setting:
        monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "DETAIL")
    before, levels = torch.distributed.get_debug_level(), set()
    settings = job("glm", num_steps=1, num_gpus=2, shard_weights=True, expert_parallel=True, rank_timeout="1m")
    settings |= {"prompts_per_step": 1, "max_completion_length": 2}
    train({**settings, "debug": by_setting}, at_step(1, lambda: levels.add(torch.distributed.get_debug_level().name)))
    assert levels == {"DETAIL" if by_setting else before.name} and torch.distributed.get_debug_level() == before


@pytest.mark.exhaustive
def test_ranks_that_wait_for_each_other_as_they_connect_end_after_rank_timeout(others):
    write_job(job("llama"), num_gpus=2, rank_timeout="3s")
    program = (
        "import sys, time, torch.distributed as dist; from longstraw.cli.main import main; "
        "dist.new_group = lambda *_: time.sleep(600); sys.exit(main(['train', 'job.yaml']))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "hangs: it has made no progress for rank_timeout" in result.stderr


@pytest.mark.exhaustive
def test_no_rank_outlives_a_rank0_that_is_killed(others):
    write_job(job("llama"), num_gpus=2, output_dir="run")
    Path("sleep-1").touch()
    rank0 = start("train", "job.yaml")
    wait_until(Path("sleeping").exists)
    ranks = others()
    rank0.kill()
    assert f"Rank 0 (process {rank0.pid}) has died" in rank0.communicate(timeout=20)[1]
    wait_until(lambda: not any(map(is_alive, ranks)), 5)
    assert len(ranks) == 2


@pytest.mark.exhaustive
def test_two_launchers_train_together_and_resume_when_a_worker_is_killed(others):
    write_job(job("llama"), num_steps=4, output_dir="run")
    assert main(["train", "job.yaml", "--num_gpus=2", "--output_dir=whole"]) == 0
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free.getsockname()[1]}", "--rdzv-id=job"]
    Path("sleep-3").touch()
    flags = ["--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", *place, "-m", "longstraw", "train", "job.yaml"]
    launchers = [torchrun(*flags, env={**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}) for _ in "ab"]
    wait_until(Path("sleeping").exists)
    Path("sleep-3").unlink()
    next(one for one in others() if one.environ().get("RANK") == "1").kill()
    outputs = [launcher.communicate(timeout=180)[0] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0, 0], outputs
    assert outcome("run") == outcome("whole") and len(record("run")["resumes"]) == 1
    assert "".join(outputs).count("Trained model") == 1


@pytest.mark.exhaustive
def test_a_bad_row_stops_all_ranks_of_a_launcher_with_its_message(others):
    write_job(job("llama"))
    Path("rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    place = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--monitor-interval=3"]
    launcher = torchrun("--nproc-per-node=2", *place, "-m", "longstraw", "train", "job.yaml")
    said = [line for line in launcher.communicate(timeout=90)[0].splitlines() if line.startswith("longstraw: ")]
    assert launcher.returncode and len(said) == 2 and said[0] == said[1] and "line 2" in said[0]


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("llama", {"num_gpus": 3, "data_parallel_size": 2}, "data_parallel_size 2 does not divide num_gpus 3"),
        ("llama", {"data_parallel_size": 2, "prompts_per_step": 1}, "Set prompts_per_step to 2"),
        ("glm", {"num_gpus": 5, "expert_parallel": True}, "5 ranks do not divide this model's 12"),
        ("llama", {"expert_parallel": True}, "has no routed experts"),
        ("glm", {"expert_parallel": True, "lora_experts": True}, "cannot adapt routed experts"),
        ("llama", {"shard_weights": True, "quantization": "nf4"}, "cannot divide 4-bit weights"),
        ("llama", {"num_gpus": 4000, "device": "auto"}, r"num_gpus is 4000, but this machine has \w+ GPU"),
        ("llama", {"num_gpus": 4000}, "does not fit"),
    ],
)
def test_a_bad_layout_is_refused_before_any_rank_starts(model, changes, message, monkeypatch):
    monkeypatch.setattr("longstraw.parallel.launch.rendezvous.LocalWorkers", None)
    with pytest.raises(UserError, match=message):
        train(job(model, **{"num_gpus": 2, **changes}))
    assert not Path("runs").exists()


def test_a_port_in_use_and_a_launcher_of_another_size_are_refused(monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(UserError, match="Cannot listen on master_port"),
    ):
        train(job("llama", num_gpus=2, master_port=taken.getsockname()[1]))
    for name, value in {"RANK": "0", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match="num_gpus is 2, but the launcher started 3"):
        train(job("llama", num_gpus=2))


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", [[], ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]])
def test_a_plain_script_trains_on_eight_ranks_of_its_own_or_under_accelerate(launcher, others):
    model, ranks = job("qwen")["model_name"], 2 if launcher else 8
    supplied = {"prompt": "Row " * 30, "responses": ["a", "bc"], "rewards": [0, 1]}
    write_rows(Path("data.jsonl"), [{"prompt": "Another " * 15, "answer": "e"}, supplied])
    Path("script.py").write_text(
        "from longstraw import LongStrawConfig, LongStrawTrainer\n"
        f"config = LongStrawConfig(model_name={model!r}, max_context_length=2_097_152, num_generations=8,\n"
        f"    capsule_ratio=0.003, cpu_offload=True, num_gpus={ranks}, device='cpu')\n"
        "trainer = LongStrawTrainer(config)\n"
        "trainer.train(train_data='data.jsonl', num_steps=2, learning_rate=1e-6)\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = [f"--main_process_port={free.getsockname()[1]}"] * bool(launcher)
    subprocess.run([sys.executable, *launcher, *port, "script.py"], check=True)
    (run,) = Path("runs").iterdir()
    assert any(line["grad_norm"] > 0 for line in read_rows(run / "metrics.jsonl")) and (run / "final").is_dir()


def test_a_layout_that_the_planner_chose_is_recorded_and_gives_way_when_a_rank_is_lost():
    settings = {name: value for name, value in job("llama").items() if name != "data_parallel_size"}
    run = train({**settings, "num_gpus": 2, "num_steps": 1, "output_dir": "run"})
    assert "data_parallel_size: 2" in (run / "config.yaml").read_text()
    train({"output_dir": "run", "resume": True, "num_gpus": 1, "num_steps": 2})
    assert len(read_rows(run / "metrics.jsonl")) == 2
