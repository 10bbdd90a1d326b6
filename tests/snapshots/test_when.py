"""When a step takes a snapshot: at its interval, on a signal, on an error and for the guard. And who counts them."""

import json
import signal
import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from longstraw import LongStrawConfig, Stopped, UserError, plan_run, run_status
from longstraw.budget.guard import Guard
from longstraw.config.units import GIB
from longstraw.plan.snapshots import snapshot_interval
from longstraw.records.manifest import saved_steps
from longstraw.records.snapshots import snapshot_steps
from longstraw.snapshots.files import SnapshotFiles
from longstraw.state import gauges
from longstraw.train.checkpoint import snapshots
from tests import supervised
from tests.interrupting import Killed, at_rests, count_rests, kill_at, kill_late, restored_tokens, trainer_of
from tests.layouts import gradient, job
from tests.pairs import PAIRS
from tests.runs import outcome
from tests.tiny import read_rows, relative_error, varied, write_rows


@pytest.fixture
def all_work_is_worth_it(monkeypatch):
    monkeypatch.setattr(snapshots, "_LEAST_WORTH", 0)
    monkeypatch.setattr(snapshots, "_WORTH_FOR_THE_GUARD", 0)


def never(_number):
    return False


@pytest.mark.parametrize("interval", ["auto", 0])
def test_a_short_step_takes_none(monkeypatch, interval):
    monkeypatch.setattr(SnapshotFiles, "begin_writing", None)
    trainer_of(job("llama", snapshot_interval=interval))("run")
    assert {line["time/snapshot"] for line in read_rows(Path("run/metrics.jsonl"))} == {0}
    assert run_status("run").ledger.snapshots == 0


def test_the_interval_is_young_and_dalys_for_the_measured_cost(monkeypatch):
    assert snapshot_interval(LongStrawConfig(mtbf="2h"), cost_seconds=25) == 600
    assert snapshot_interval(LongStrawConfig(snapshot_interval="5m"), cost_seconds=25) == 300
    with pytest.raises(UserError, match=r"snapshot_interval.*with its unit"):
        LongStrawConfig(snapshot_interval=30)

    costs, write = [], SnapshotFiles._write
    monkeypatch.setattr("longstraw.snapshots.files.sync", lambda _: time.sleep(0.1))
    monkeypatch.setattr(SnapshotFiles, "_write", lambda *args: (write(*args), costs.append(args[0].write_seconds)))
    noted = []
    monkeypatch.setattr(snapshots, "snapshot_interval", lambda _, cost: noted.append(cost) or 1000)
    with at_rests({2}.__contains__):  # the first step's only snapshot sets the second's interval
        trainer_of(job("llama", num_steps=2, prompts_per_step=1))("run")
    assert noted == [snapshots.ASSUMED_SECONDS, costs[0]] and costs[0] > 0.3


@pytest.mark.parametrize("read_seconds", [2, 3, 4, 5])
def test_a_slow_replay_does_not_stretch_the_interval(monkeypatch, read_seconds):
    clock, taken, rest = [0], [0], snapshots.Snapshots.rest
    seconds_after = {"read": read_seconds, "sample": 1, "replay": 16, "sweep": 2}

    def timed_rest(self, phase):
        rest(self, phase)
        clock[0] += seconds_after[phase]

    monkeypatch.setattr(snapshots, "time", SimpleNamespace(monotonic=lambda: clock[0], time=time.time))
    monkeypatch.setattr(snapshots.Snapshots, "rest", timed_rest)
    monkeypatch.setattr(SnapshotFiles, "begin_writing", lambda *_: taken.append(clock[0]))
    trainer_of(job("llama", snapshot_interval="20s", num_steps=1, prompts_per_step=3))("run")
    gaps = [later - earlier for earlier, later in pairwise([*taken, clock[0]])]
    assert max(gaps) <= 20 and 4 <= len(gaps) <= clock[0] / 5


def test_a_step_with_a_snapshot_is_saved_and_then_has_none():
    with at_rests(lambda number: number % 5 == 0):
        trainer_of(job("llama", save_steps="auto", mtbf="1y"))("run")
    assert saved_steps(Path("run")) == [1, 2, 3] and not list(Path("run").glob("snapshot-*"))


def test_the_first_step_that_is_not_saved_keeps_its_snapshot():
    seen = set()
    with at_rests(lambda number: number % 2 == 0, lambda *_: seen.add(tuple(snapshot_steps(Path("run"))))):
        trainer_of(job("llama", save_steps=0, prompts_per_step=2, num_steps=3))("run")
    assert seen == {(), (1,), (1, 2), (1, 3)}


@pytest.mark.usefixtures("all_work_is_worth_it")
@pytest.mark.parametrize("phase", ["read", "sample", "sweep"])
def test_a_signal_takes_one_after_the_present_chunk(phase):
    train = trainer_of(job("llama", num_steps=2, save_steps=0, min_completion_length=5))
    in_step_1, signalled = count_rests(lambda: train("whole", num_steps=1)), []
    train("whole")

    def signal_in_step_2(number, now):
        if number > in_step_1 + 1 and now == phase and not signalled:
            signalled.append(number)
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Stopped), at_rests(never, signal_in_step_2) as counted:
        train("cut")
    status = run_status("cut")
    assert counted == signalled and status.checkpoint == 1
    assert (status.snapshot["step"], status.snapshot["phase"]) == (2, phase) and "step 2, after" in str(status)
    train("cut")
    assert outcome("cut") == outcome("whole") and restored_tokens("cut")[1] > 0


@pytest.mark.usefixtures("all_work_is_worth_it")
@pytest.mark.parametrize("error", [Stopped, UserError])
def test_a_reward_that_hangs_or_fails_does_not_cost_the_read(error):
    is_down = [True]

    def reward(completion_ids):
        if is_down[0] and error is Stopped:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(600)
        if is_down[0]:
            raise OSError("the judge is down")
        return varied(completion_ids)

    train = trainer_of(job("llama", num_steps=1, prompts_per_step=1), reward)
    with pytest.raises(error):
        train("cut")
    is_down[0] = False
    train("cut"), train("whole")
    assert outcome("cut") == outcome("whole")
    assert restored_tokens("cut") == [read_rows(Path("cut/metrics.jsonl"))[0]["tokens/read"]]


def test_the_ledger_counts_what_a_snapshot_kept_as_training():
    train = trainer_of(job("llama", num_steps=1))

    def slow(number, phase):
        time.sleep({2: 1.0, 4: 0.5}.get(number, 0))
        kill_at(5)(number, phase)

    with pytest.raises(Killed), at_rests({3}.__contains__, slow):
        train("run")
    stopped = run_status("run").ledger
    train("run")
    finished, (line,) = run_status("run"), read_rows(Path("run/metrics.jsonl"))
    for ledger in (stopped, finished.ledger):
        assert ledger.snapshots == 1 and ledger.restored_seconds == line["time/restored"] >= 1
        assert ledger.seconds["training"] >= 1 and ledger.seconds["lost"] >= 0.5
    assert finished.snapshot is None and "snapshots 1 (they kept" in str(finished)


def test_the_plan_counts_them():
    settings = job("llama", max_context_length=100_000, device="H100", snapshot_interval="0.01s")
    plan = plan_run(LongStrawConfig(**settings | {"train_data": None}))
    assert plan.snapshots["per_step"] == int(plan.step_seconds // 0.01) > 0 and "Snapshots: " in str(plan)
    assert plan.snapshots["disk_bytes"] > sum(plan.state_parts.values())
    without = plan_run(LongStrawConfig(**settings | {"train_data": None, "snapshot_interval": 0}))
    assert without.snapshots["disk_bytes"] == 0 and "Snapshots" not in str(without)


def short_of_memory_at(monkeypatch, rests):
    """Return an `act` after which the guard's next reading, at each of these rests, is over its threshold."""
    peaks = [GIB]
    monkeypatch.setattr(gauges, "used_bytes", lambda _: GIB)
    monkeypatch.setattr(gauges, "peak_bytes", lambda _: peaks[-1])
    check = Guard._check_memory
    waiting = []

    def checked(guard, is_before_a_rest):
        if waiting and is_before_a_rest:
            peaks.append(int(1.95 * GIB) + len(peaks))
            waiting.clear()
        check(guard, is_before_a_rest)

    monkeypatch.setattr(Guard, "_check_memory", checked)
    return lambda number, phase: waiting.append(number) if number in rests else None


def guarded_job(objective):
    if objective == "sft":
        return supervised.job("sft", chunk_size=16, replay_tokens=64, num_steps=1, memory_budget="2GiB")
    settings = job("llama", num_steps=1, num_generations=6, replay_batch_size=3, memory_budget="2GiB")
    if objective == "dpo":
        settings = {name: settings[name] for name in ("model_name", "device", "dtype", "chunk_size", "memory_budget")}
        settings |= {"objective": "dpo", "train_data": str(write_rows(Path("pairs.jsonl"), PAIRS)), "num_steps": 1}
        settings |= {"prompts_per_step": 6, "replay_tokens": 80}
    return settings


@pytest.mark.usefixtures("all_work_is_worth_it")
@pytest.mark.parametrize("objective", ["grpo", "dpo", "sft"])
def test_the_guard_goes_on_from_where_memory_ran_short(monkeypatch, capsys, objective):
    train = trainer_of(guarded_job(objective))
    rests = count_rests(lambda: train("whole"))
    for rest in (rests // 3, rests // 2, 3 * rests // 4):
        with monkeypatch.context() as patch, at_rests(never, short_of_memory_at(patch, {rest})):
            train(f"run-{rest}")
        (line,) = read_rows(Path(f"run-{rest}/metrics.jsonl"))
        assert (line["memory/redone"], line["chunk_size"]) == (1, 16)
        assert relative_error(gradient(f"run-{rest}"), gradient("whole")) < 1e-5
        said = capsys.readouterr().err
        assert "Going on from the step's snapshot with" in said and "starts again" not in said
    assert line["tokens/restored"] > 0


def test_a_failed_allocation_goes_back_to_the_last_snapshot_and_at_last_to_the_start(capsys):
    train = trainer_of(job("llama", num_steps=1, num_generations=6))
    rests = count_rests(lambda: train("whole"))

    def failing(times):
        left = [times]

        def act(number, phase):
            if number >= rests - 2 and phase == "sweep" and left[0]:
                left[0] -= 1
                torch.empty(2**60)

        return act

    for times, goes_on in ((1, True), (4, False)):
        with at_rests({rests - 3}.__contains__, failing(times)):
            train(f"run-{times}")
        (line,) = read_rows(Path(f"run-{times}/metrics.jsonl"))
        assert (line["memory/redone"], line["tokens/restored"] > 0) == (times, goes_on)
        assert relative_error(gradient(f"run-{times}"), gradient("whole")) < 1e-5
    assert "snapshot-000001" not in capsys.readouterr().err


def test_a_run_that_is_killed_in_its_first_step_keeps_the_sizes_of_its_snapshot(monkeypatch):
    train = trainer_of(job("llama", num_steps=1, chunk_size="auto"))
    kill_late(train, "cut")
    chunk_size = json.loads(Path("cut/identity.json").read_text())["settings"]["chunk_size"]
    monkeypatch.setattr("longstraw.plan.size_search.SizeSearch._usual_chunk", 2 * chunk_size + 64)
    assert train("new").config.chunk_size != chunk_size
    assert train("cut").config.chunk_size == chunk_size and restored_tokens("cut")[0] > 0
