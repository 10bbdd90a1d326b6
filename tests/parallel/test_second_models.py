"""DPO and distillation on two ranks give the run of one process."""

from pathlib import Path

import pytest

from longstraw.specs.parallel_layout import LAYOUT_SETTINGS
from tests.layouts import job, require_same_run, train, train_on_ranks
from tests.pairs import PAIRS, TAUGHT
from tests.tiny import read_rows, saved, tiny_model, write_rows

SHARDED = {"data_parallel_size": 2, "shard_weights": True, "lora_rank": 0}


def test_on_two_ranks():
    common = job("llama", num_steps=2, chunk_size=64)
    del common["check_reward"], common["num_generations"]
    dpo = common | {"objective": "dpo", "train_data": str(write_rows(Path("pairs.jsonl"), PAIRS))}
    distill = common | {"objective": "distill", "train_data": str(write_rows(Path("taught.jsonl"), TAUGHT))}
    teacher = saved(tiny_model(hidden_size=48), "teacher")
    jobs = [
        dpo | {"replay_tokens": 32},
        dpo | SHARDED | {"sync_ref_model": True, "ref_model_sync_steps": 1, "eval_data": "pairs.jsonl"},
        distill | {"teacher_model_name": teacher, "num_generations": 2, "repetition_penalty": 1.5},
        distill | SHARDED | {"eval_data": "taught.jsonl"},
    ]
    train_on_ranks(2, [each | {"output_dir": f"ranks-{number}"} for number, each in enumerate(jobs)])
    for number, each in enumerate(jobs):
        alone = train({name: value for name, value in each.items() if name not in LAYOUT_SETTINGS})
        require_same_run(f"ranks-{number}", alone)
        if "eval_data" in each:
            found, wanted = (read_rows(run / "evals.jsonl")[-1] for run in (Path(f"ranks-{number}"), alone))
            assert found.pop("data") == wanted.pop("data")
            assert found == pytest.approx(wanted, rel=1e-3, abs=1e-5)
