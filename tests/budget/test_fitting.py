"""Fitting a run into its memory budget before the weights load."""

import re

import pytest
import torch
import transformers

import longstraw
from longstraw import UserError
from longstraw.budget.fitting import fit_job
from longstraw.config.units import GIB
from longstraw.models.load import opening
from longstraw.models.load.source import find_source
from longstraw.state import gauges
from tests.tiny import random_ids, tiny_model


def test_what_cannot_fit_is_refused_before_the_weights_load_with_a_budget_that_works(train, monkeypatch, tmp_path):
    monkeypatch.setattr(gauges, "used_bytes", lambda _: GIB)
    monkeypatch.setattr(gauges, "peak_bytes", lambda _: GIB)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="not fit in memory_budget 100MiB") as refusal:
        patch.setattr(opening, "load_weights", pytest.fail)
        train(memory_budget="100MiB")
    assert not (tmp_path / "runs").exists()
    smallest = int(re.search(r"that would is (\d+)MiB", str(refusal.value))[1])
    with pytest.raises(UserError, match="not fit"):
        train(memory_budget=f"{smallest - 10}MiB")
    assert train(memory_budget=f"{smallest}MiB")[1].config.memory_budget == f"{smallest}MiB"


def test_room_on_disk_is_checked_before_the_weights_load(train, monkeypatch, tmp_path):
    monkeypatch.setattr(opening, "load_weights", pytest.fail)
    with pytest.raises(UserError, match=r"scratch, which needs [\d,]+ bytes"):
        train(capsule_ratio=0, offload_dir=tmp_path / "rows.jsonl/scratch")


def test_a_budget_above_what_is_free_is_said(train, capsys):
    train(memory_budget="900TiB", num_steps=1)
    assert "memory_budget is 900TiB, but only" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lora_rank", [4, 0])
@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "qwen3",
        "qwen3_moe",
        "qwen3_5_text",
        "deepseek_v3",
        "glm_moe_dsa",
        "nemotron_h",
        "kimi_linear",
        "qwen4_text",
        "deepseek_v4",
    ],
)
def test_the_graph_is_as_large_as_planned(family, lora_rank, dtype):
    model = tiny_model(family, lora=bool(lora_rank), hidden_size=64).to(dtype)
    config = longstraw.LongStrawConfig(lora_rank=lora_rank, max_completion_length=8, device="cpu")
    planned = fit_job(config, find_source(config, model), model, 100).job.graph_bytes_per_token

    def saved_bytes(tokens):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with longstraw.read(model, random_ids(20), 256) as prompt, torch.autograd.graph.saved_tensors_hooks(note, id):
            prompt.logprobs(random_ids(tokens))
        return sum(storage.nbytes() for storage in storages.values()) - tokens * 258 * dtype.itemsize  # less the logits

    # At the lowest allowed versions, routed experts save less than is planned for, which errs on the safe side.
    is_older = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)
    most = 1.35 if is_older and family in ("qwen3_moe", "deepseek_v3", "glm_moe_dsa") else 1.2
    assert 0.8 <= planned / ((saved_bytes(192) - saved_bytes(64)) / 128) <= most
