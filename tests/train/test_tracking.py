import csv
import json
import sqlite3
import sys
import threading
from contextlib import closing
from math import prod
from pathlib import Path
from statistics import fmean

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from longstraw import UserError, run_status
from longstraw.train.logging import tracking
from longstraw.train.logging.trackers import CLIENTS
from tests.runs import start, write_job
from tests.tiny import read_rows, varied


def test_the_real_clients_offline_get_metrics_and_samples_and_no_secret(settings_for_tiny, monkeypatch, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "SWANLAB_ROOT", "SWANLAB_SAVE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    for name in ("WANDB_API_KEY", "SWANLAB_API_KEY"):
        monkeypatch.setenv(name, "0123456789" * 4)
    trackers = {"report_to": list(CLIENTS), "report_offline": True, "project": "straws", "logging_steps": 2}
    write_job(settings_for_tiny, num_steps=5, eval_data="rows.jsonl", output_dir="run", **trackers)
    process = start("train", "job.yaml")
    printed = process.communicate()[1]
    assert process.returncode == 0 and "The tracker" not in printed, printed

    rewards, board = (
        [line["reward"] for line in read_rows(Path("run/metrics.jsonl"))],
        EventAccumulator("run/tensorboard").Reload(),
    )
    wanted = [(2, fmean(rewards[:2])), (4, fmean(rewards[2:4])), (5, rewards[4])]
    assert [(event.step, pytest.approx(event.value)) for event in board.Scalars("reward")] == wanted
    assert [event.step for event in board.Scalars("eval/rows.jsonl/reward")] == [0, 5]
    assert board.Tensors("samples/text_summary")[0].tensor_proto.string_val[0].startswith(b"    row ")
    for pattern in ("wandb/offline-run-*/*.wandb", "swanlog/run-*/*.swanlab"):
        (content,) = (path.read_bytes() for path in Path("run").glob(pattern))
        assert all(word in content for word in (b"straws", b"completions/mean_length", b"eval/rows.jsonl/reward"))
    tables = [json.loads(path.read_text()) for path in Path("run/wandb").glob("offline-run-*/files/media/table/*.json")]
    assert sorted(row[0] for table in tables for row in table["data"]) == [2] * 4 + [4] * 4 + [5] * 4
    assert any(path.read_bytes().startswith(b"row ") for path in Path("run/swanlog").glob("run-*/media/text/*"))
    (logged,) = Path("run/mlruns").glob("*/*/metrics/reward")  # each line has a time, a value and a step
    assert [
        (int(step), pytest.approx(float(value))) for _, value, step in map(str.split, logged.read_text().splitlines())
    ] == wanted
    assert (logged.parents[1] / "artifacts/samples/step-000002.txt").read_text().startswith("row ")
    with closing(sqlite3.connect("run/trackio/straws.db")) as database:
        lines = [(step, json.loads(text)) for step, text in database.execute("select step, metrics from metrics")]
    assert [(step, pytest.approx(line["reward"])) for step, line in lines if "samples" in line] == wanted
    assert not any(b"0123456789" * 4 in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


@pytest.mark.default_cases("start", "hang")
@pytest.mark.parametrize("fault", ["start", "log", "hang"])
def test_a_trackers_failure_never_stops_training(train, monkeypatch, capsys, fault):
    class Broken:
        def __init__(self, run):
            if fault == "start":
                sys.exit("no login")

        def log(self, *_):
            if fault == "log":
                raise ConnectionError("no route")
            released.wait()

        def close(self, _):
            pass

    released = threading.Event()
    monkeypatch.setitem(CLIENTS, "tensorboard", Broken)
    monkeypatch.setitem(tracking.SECONDS_TO_CLOSE, False, 0.5)
    assert (train(report_to="TensorBoard", num_steps=6)[1].output_dir / "final").exists()
    released.set()
    assert "The tracker tensorboard" in capsys.readouterr().err


def test_a_tracker_that_is_not_installed_is_a_mistake(train, monkeypatch):
    monkeypatch.delitem(sys.modules, "swanlab", raising=False)
    monkeypatch.setattr(tracking, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"Install longstraw\[swanlab\]"):
        train(report_to="swanlab")


def test_a_project_that_a_tracker_would_refuse_is_a_mistake(train):
    with pytest.raises(UserError, match="swanlab refuses the project"):
        train(report_to="swanlab", project="long context")


def test_the_csv_follows_the_metrics_as_columns_appear(train):
    def late(completion_ids, trainer_state, log_metric):
        if trainer_state.global_step == 1:
            log_metric("=late", 2)
        return varied(completion_ids)

    folder = train(late, num_steps=3)[1].output_dir
    rows, lines = (
        list(csv.DictReader((folder / "metrics.csv").read_text().splitlines())),
        read_rows(folder / "metrics.jsonl"),
    )
    assert [row["'=late"] for row in rows] == ["", "2.0", ""]
    assert [float(row["grad_norm"]) for row in rows] == [line["grad_norm"] for line in lines]


@pytest.mark.default_cases("all weights")
@pytest.mark.parametrize("lora_rank", [0, 8], ids=["all weights", "lora"])
def test_the_ledgers_flops_are_near_what_torch_counts(train, lora_rank):
    settings = {"lora_rank": lora_rank, "peak_tflops": 2, "chunk_size": 64, "min_completion_length": 8}
    aten = torch.ops.aten

    def attention(q, k, is_causal):
        return 4 * prod(q) * k[2] // (1 + is_causal)

    uncounted = {
        aten.addmm_: lambda out, a, b, **_: 2 * prod(out) * a[1],
        aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, p=0, causal=False, **_: attention(
            q, k, causal
        ),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *args, **_: (
            2.5 * attention(args[1], args[2], args[7])
        ),
    }

    def counted(steps):
        with FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
            folder = train(**settings, num_steps=steps)[1].output_dir
        return run_status(folder).ledger, counter.get_total_flops()

    train(**settings, num_steps=1)  # it tries the kernels. The check of each run's model cancels in the difference.
    (short, short_flops), (ledger, flops) = counted(1), counted(4)
    assert ledger.flops - short.flops == pytest.approx(flops - short_flops, rel=0.1)
    assert ledger.mfu == pytest.approx(ledger.flops / ledger.seconds["training"] / 2e12)
