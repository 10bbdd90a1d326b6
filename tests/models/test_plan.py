import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import longstraw
from longstraw.budget.fitting import fit_job
from longstraw.engine.verify.admission import attach
from longstraw.models.load.prepare import prepare_model
from longstraw.models.load.source import find_source
from longstraw.models.support import FAMILIES
from longstraw.models.weights import count_weights
from tests.tiny import glm, qwen_27b, random_ids, saved, tiny_config, tiny_model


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


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 0}, {"lora_experts": True}, {"quantization": "nf4"}], ids=str)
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lora_rank", [4, 0])
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "qwen3_5_text", "deepseek_v3", "glm_moe_dsa"])
def test_the_graph_is_as_large_as_planned(family, lora_rank, dtype):
    model = tiny_model(family, lora=bool(lora_rank), hidden_size=64).to(dtype)
    config = longstraw.LongStrawConfig(lora_rank=lora_rank, max_completion_length=8, device="cpu")
    planned = fit_job(config, find_source(config, model), model, 100).job.graph_bytes_per_token()

    def saved_bytes(tokens):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with longstraw.read(model, random_ids(20), 256) as prompt, torch.autograd.graph.saved_tensors_hooks(note, id):
            prompt.logprobs(random_ids(tokens))
        return sum(storage.nbytes() for storage in storages.values()) - tokens * 258 * dtype.itemsize  # less the logits

    assert planned == pytest.approx((saved_bytes(192) - saved_bytes(64)) / 128, rel=0.2)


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
