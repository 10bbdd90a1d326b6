"""Counting a model's weights before and after it loads."""

import pytest
import torch

import longstraw
from longstraw.models.load.prepare import prepare_model
from longstraw.models.load.source import find_source
from longstraw.models.weights import count_weights
from tests.tiny import saved, tiny_model


@pytest.mark.parametrize(
    "settings",
    [{}, {"lora_rank": 0}, {"lora_experts": True}, {"lora_target_modules": "o_proj"}, {"quantization": "nf4"}],
    ids=str,
)
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "glm_moe_dsa"])
def test_weights_are_counted_as_they_turn_out(family, settings):
    folder = saved(tiny_model(family, hidden_size=64))
    config = longstraw.LongStrawConfig(model_name=folder, device="cpu", dtype="bfloat16", **settings)
    source = find_source(config, None)
    before = count_weights(config, source, None, torch.bfloat16)
    model, _ = prepare_model(config, source, None)
    after = count_weights(config, source, model, torch.bfloat16)
    assert before.trained == after.trained == sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert (before.in_layers, before.per_token) == (after.in_layers, after.per_token)
    assert before.per_token < before.in_layers
    assert before.held_bytes == pytest.approx(sum(p.nbytes for p in model.parameters()), rel=0.02)
