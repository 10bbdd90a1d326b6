import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import longstraw
from longstraw.plan.sizes import choose_chunk_size
from tests.tiny import tiny_config


def qwen_27b():
    text = {
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
    }
    return AutoConfig.for_model("qwen3_5", text_config=text)


def glm():
    indexers = ["full" if layer < 3 or layer % 4 == 2 else "shared" for layer in range(78)]
    return AutoConfig.for_model("glm_moe_dsa", num_hidden_layers=78, indexer_types=indexers)


def test_qwen_27b_on_the_meta_device():
    with torch.device("meta"):
        plan = longstraw.layer_plan(AutoModelForCausalLM.from_config(qwen_27b()))
    assert str(plan) == "48 recurrent, 16 attention"
    assert (plan.state_bytes_per_token(2), round(plan.boundary_bytes(2) / 2**20)) == (65_536, 147)


def test_glm_from_its_folder():
    glm().save_pretrained("glm")
    plan = longstraw.layer_plan("glm")
    assert (plan.counts, plan.state_bytes_per_token(2)) == ({"latent": 78, "indexer": 21}, 95_232)


def test_windows_are_told_apart():
    assert longstraw.layer_plan(tiny_config("gpt_oss")).counts == {"sliding attention": 2, "attention": 1}


def test_a_family_with_no_causal_lm_is_refused():
    with pytest.raises(longstraw.UnsupportedModelError, match="no causal LM of the family 't5'"):
        longstraw.layer_plan(AutoConfig.for_model("t5"))


def test_a_chunk_does_not_shrink_until_its_boundaries_take_more_than_its_graph():
    plan = longstraw.layer_plan(qwen_27b())
    assert choose_chunk_size(plan, 2, 0, swept_tokens=0, on_gpu=True) == 64
    assert choose_chunk_size(plan, 2, 0, swept_tokens=2**21, on_gpu=True) >= 1024
