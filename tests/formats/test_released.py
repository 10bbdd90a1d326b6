"""Run folders as a release wrote them, for each format version. They are never written again.

`version-N/` holds a finished run on all weights, with its model and rows. `killed_run.py` wrote `version-1-killed/`,
`chat_runs.py` wrote `version-1-chats/`, and `snapshot_run.py` wrote `version-1-snapshot/`.
"""

import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import longstraw
from longstraw.config.runs import FORMAT_VERSION
from tests.formats import chat_runs, snapshot_run
from tests.formats.killed_run import noisy_reward
from tests.tiny import read_rows, varied

STORED = Path(__file__).parent
MOVED = {"model_name": "model", "train_data": "rows.jsonl"}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_run_is_reported_scored_exported_and_resumed(version):
    shutil.copytree(STORED / f"version-{version}", ".", dirs_exist_ok=True)
    assert longstraw.run_status("run").status == "finished"
    assert "Held-out reward" in longstraw.write_report("run").read_text()
    scored = longstraw.evaluate_run("run", reward_funcs=[varied], base=False, eval_data="rows.jsonl")
    assert scored.results[0]["reward"] == read_rows(Path("run/evals.jsonl"))[-1]["reward"]
    assert longstraw.export_run("run", "out", use_ema=True).logit_error < 1e-6

    config = longstraw.LongStrawConfig(**MOVED, eval_data="rows.jsonl", output_dir="run", resume=True, num_steps=3)
    longstraw.LongStrawTrainer(config, varied).train()
    found = read_rows(Path("run/metrics.jsonl"))[-1]
    wanted = read_rows(Path("third-step.jsonl"))[-1]
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)


@pytest.fixture
def killed_run():
    """Copy the killed run, its model and its rows to the working folder, and return the run's folder."""
    shutil.copytree(STORED / "version-1/model", "model")
    shutil.copy(STORED / "version-1/rows.jsonl", ".")
    return shutil.copytree(STORED / "version-1-killed/run", Path("run"))


def test_a_killed_lora_run_is_reported(killed_run):
    status = longstraw.run_status(killed_run)
    assert (status.status, status.step, status.num_steps, status.checkpoint) == ("died", 2, 4, 2)
    assert "died" in longstraw.write_report(killed_run).read_text()


def test_a_killed_lora_run_resumes_from_its_journal_and_ends_as_if_uninterrupted(killed_run):
    scored_steps = []
    config = longstraw.LongStrawConfig(**MOVED, output_dir=str(killed_run), resume=True)
    longstraw.LongStrawTrainer(config, noisy_reward(scored_steps.append)).train()

    # The journal has the responses of both groups of step 3, and the scores of the first.
    metrics = read_rows(killed_run / "metrics.jsonl")
    assert metrics[2]["time/sample"] == 0 < metrics[3]["time/sample"]
    assert scored_steps == [3, 4]

    uninterrupted = STORED / "version-1-killed/uninterrupted"
    samples = read_rows(killed_run / "samples.jsonl")
    for found, wanted in zip(samples, read_rows(uninterrupted / "samples.jsonl"), strict=True):
        for name in ("step", "row", "completion_ids", "reward"):
            assert found[name] == wanted[name], name
    for found, wanted in zip(metrics, read_rows(uninterrupted / "metrics.jsonl"), strict=True):
        for name in ("step", "reward", "grad_norm", "entropy", "kl", "num_tokens"):
            assert found[name] == pytest.approx(wanted[name], rel=1e-4, abs=1e-6), name
    found = load_file(killed_run / "final/adapter_model.safetensors")
    torch.testing.assert_close(found, load_file(uninterrupted / "adapter_model.safetensors"), rtol=1e-4, atol=1e-5)


def test_a_released_snapshot_is_gone_on_from_in_the_middle_of_its_sweep():
    shutil.copytree(STORED / "version-1/model", "model")
    shutil.copy(STORED / "version-1/rows.jsonl", ".")
    shutil.copytree(STORED / "version-1-snapshot", ".", dirs_exist_ok=True)
    snapshot_run.train(**MOVED, output_dir="run", resume=True)

    metrics = read_rows(Path("run/metrics.jsonl"))[-1]
    assert metrics["tokens/read"] < metrics["tokens/restored"] < metrics["tokens/read"] + metrics["tokens/swept"]
    found = load_file("run/final/adapter_model.safetensors")
    torch.testing.assert_close(found, load_file("uninterrupted.safetensors"), rtol=1e-4, atol=1e-5)


@pytest.fixture
def _in_utc(monkeypatch):
    """Put the process in the time zone of the stored runs, whose chat template wrote the local date."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("_in_utc")
@pytest.mark.parametrize("objective", ["sft", "grpo"])
def test_a_released_run_resumes_with_the_reading_and_the_date_that_it_began_with(objective):
    shutil.copytree(STORED / "version-1/model", "model")
    shutil.copytree(STORED / "version-1-chats", ".", dirs_exist_ok=True)
    moved = {"model_name": "model", "train_data": f"{objective}.jsonl"}
    chat_runs.train(objective, **moved, output_dir=objective, resume=True, num_steps=2)
    new = chat_runs.SETTINGS | chat_runs.OWN_SETTINGS[objective] | moved
    chat_runs.train(objective, **new | {"objective": objective, "output_dir": "new", "num_steps": 2})

    files = (f"{objective}-resumed.jsonl", f"{objective}/metrics.jsonl", "new/metrics.jsonl")
    wanted, resumed, begun_today = (read_rows(Path(name))[1] for name in files)
    for name in ("loss", "grad_norm", "num_tokens"):
        assert resumed[name] == pytest.approx(wanted[name], rel=1e-4, abs=1e-6), name
    assert begun_today["num_tokens"] > wanted["num_tokens"]
