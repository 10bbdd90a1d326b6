import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import longstraw
from longstraw.engine.verify.admission import attach
from longstraw.models.support import FAMILIES
from tests.tiny import glm, qwen_27b, random_ids, tiny_config, tiny_model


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


@pytest.mark.parametrize("family", FAMILIES)
def test_the_config_tells_what_a_pass_keeps(family):
    assert longstraw.layer_plan(tiny_config(family)) == attach(tiny_model(family)).plan


def test_a_window_that_the_family_ignores_is_none():
    assert longstraw.layer_plan(tiny_config("llama", sliding_window=8)).counts == {"attention": 3}


def test_layers_that_differ_in_width_are_each_counted():
    widths = {"head_dim": 8, "global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    layers = {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "hidden_size_per_layer_input": 0}
    plan = longstraw.layer_plan(tiny_config("gemma4_text", num_key_value_heads=4, **widths, **layers))
    assert [layer.paged_per_token for layer in plan.layers] == [64, 64, 32]


def test_a_family_that_keeps_more_than_its_config_shows_is_corrected_by_a_pass():
    model = tiny_model("diffllama")
    with longstraw.read(model, random_ids(11)) as prompt:
        assert prompt.state_bytes == 10 * attach(model).plan.state_bytes_per_token(4)
        assert prompt.state_bytes > 10 * longstraw.layer_plan(model).state_bytes_per_token(4)
