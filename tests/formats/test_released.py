"""Run folders as a release wrote them, one for each format version. They are never written again."""

import shutil
from pathlib import Path

import pytest

import longstraw
from longstraw.config.runs import FORMAT_VERSION
from tests.tiny import read_rows, varied


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_run_is_reported_scored_exported_and_resumed(version):
    shutil.copytree(Path(__file__).with_name(f"version-{version}"), ".", dirs_exist_ok=True)
    places = {"model_name": "model", "train_data": "rows.jsonl", "eval_data": "rows.jsonl"}
    assert (
        longstraw.run_status("run").status == "finished"
        and "Held-out reward" in longstraw.write_report("run").read_text()
    )
    scored = longstraw.evaluate_run("run", reward_funcs=[varied], base=False, eval_data="rows.jsonl")
    assert scored.results[0]["reward"] == read_rows(Path("run/evals.jsonl"))[-1]["reward"]
    assert longstraw.export_run("run", "out", use_ema=True).logit_error < 1e-6

    config = longstraw.LongStrawConfig(**places, output_dir="run", resume=True, num_steps=3)
    longstraw.LongStrawTrainer(config, varied).train()
    found, wanted = (read_rows(Path(name))[-1] for name in ("run/metrics.jsonl", "third-step.jsonl"))
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)
