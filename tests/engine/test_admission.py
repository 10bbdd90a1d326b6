"""Families outside the tested list: exact with no code of their own, or refused."""

import pytest
import torch

import longstraw
from benchmarks.families import try_family
from longstraw.models.layers import indexer
from longstraw.models.support import FAMILIES
from tests.tiny import (
    engine_gradient,
    random_ids,
    relative_error,
    require_newest_transformers,
    stock_gradient,
    tiny_model,
)

PROMPT, RESPONSES = random_ids(30), [random_ids(5, seed=1)]
KNOWN_KINDS = {
    "qwen3_next": "attention, recurrent",  # another layout of Gated DeltaNet
    "olmo_hybrid": "attention, recurrent",
    "deepseek_v32": "indexer, latent",  # another rotation in the indexer
    "diffllama": "attention",  # two attention calls a layer
    "mimo_v2_flash": "attention, sliding attention",  # values narrower than keys
    "jetmoe": "attention",  # it takes a view of the attention's output
    "opt": "attention",  # its head calls the decoder
    "gemma4_unified": "attention, sliding attention",  # outside its decoder it makes masks for images
    "gemma3": "attention, sliding attention",  # with an image encoder
    "falcon_h1": "Mamba-2, attention",  # both in one block
    "mamba2": "Mamba-2",
    "zaya": "attention, convolution",
    "qwen4_exp_text": "block indexer, block-sparse attention, convolution, n-gram embedding, recurrent",
    "glm5_next": "Kimi delta, block indexer, latent",  # it has no causal class
}


@pytest.mark.default_cases("qwen3_next", "diffllama", "gemma3", "falcon_h1", "zaya", "qwen4_exp_text", "glm5_next")
@pytest.mark.parametrize("family", KNOWN_KINDS)
def test_a_family_made_of_known_kinds_is_exact(family):
    assert family not in FAMILIES
    if any(kind in KNOWN_KINDS[family] for kind in ("Mamba-2", "convolution", "block")):
        require_newest_transformers()
    assert try_family(family) == ("exact", KNOWN_KINDS[family])


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("jamba", "other than Mamba-2"),
        ("bloom", "none of its layers"),
        ("minimax", "linear_attention"),
        ("doge", "mask or bias"),
        ("roberta", "counts positions"),
    ],
)
def test_any_other_is_refused_with_its_cause(family, cause):
    verdict, detail = try_family(family)
    assert verdict == "refused" and cause in detail


def test_a_window_that_only_the_mask_states_is_kept_though_the_check_is_too_short_to_see_it():
    model, prompt = tiny_model("phimoe", sliding_window=60, num_local_experts=4), random_ids(150)
    found = engine_gradient(model, prompt, RESPONSES, chunk_size=32)
    assert relative_error(found, stock_gradient(model, prompt, RESPONSES)) < 1e-4


def leaking(model, forward=True):
    """Each token takes a little of the one before, or only sends gradient to it, past the engine's state."""

    def leak(_module, _inputs, output):
        earlier = torch.nn.functional.pad(output, (0, 0, 1, -1))
        return output + 0.01 * (earlier if forward else earlier - earlier.detach())

    model.model.layers[1].mlp.register_forward_hook(leak)
    return model


@pytest.mark.parametrize("forward", [True, False], ids=["values", "gradient alone"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["starcoder2", "llama"])
def test_a_fault_smaller_than_16_bit_rounding_is_refused(family, dtype, forward):
    model = tiny_model(family).to(dtype)
    longstraw.read(model, PROMPT)
    with pytest.raises(longstraw.UnsupportedModelError, match=r"gradient is off by .* hook on model\.layers\.1\.mlp "):
        longstraw.read(leaking(model, forward), PROMPT)


def test_a_wrong_selection_is_refused_though_index_topk_is_long(monkeypatch):
    longstraw.read(tiny_model("glm_moe_dsa", index_topk=2048), PROMPT)
    select_keys = indexer.select_keys
    monkeypatch.setattr(indexer, "select_keys", lambda q, *rest, count: select_keys(-q, *rest, count))
    with pytest.raises(longstraw.UnsupportedModelError, match="gradient is off by"):
        longstraw.read(tiny_model("glm_moe_dsa", index_topk=2048), PROMPT)


def test_an_exception_in_the_models_code_becomes_a_refusal():
    model = tiny_model("starcoder2")
    model.model.norm.register_forward_hook(lambda *_: {}["lost"])
    with pytest.raises(longstraw.UnsupportedModelError, match="KeyError: 'lost'"):
        longstraw.read(model, PROMPT)


def test_the_check_runs_once_and_leaves_no_trace():
    model = tiny_model("starcoder2", lora=True).bfloat16().train()
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight) if weight.requires_grad else None

    def snapshot():
        weights = [(w.data_ptr(), w.dtype, w.requires_grad, id(w.grad)) for w in model.parameters()]
        modules = [(sorted(vars(m)), m.training, len(m._forward_hooks)) for m in model.modules()]
        return weights, modules, model.config._attn_implementation, torch.get_rng_state().tolist()

    model(PROMPT[None])  # transformers marks a model on its first call
    before = snapshot()
    with torch.no_grad():
        longstraw.read(model, PROMPT)
    assert snapshot() == before
    assert all(w.grad.eq(1).all() for w in model.parameters() if w.requires_grad)

    passes = []
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    longstraw.read(model, PROMPT)
    assert len(passes) == 1


def test_a_model_that_gains_a_layer_is_counted_again():
    model = tiny_model()
    last = model.model.layers.pop(2)
    longstraw.read(model, PROMPT)
    model.model.layers.append(last)
    found = engine_gradient(model, PROMPT, RESPONSES, chunk_size=8)
    assert relative_error(found, stock_gradient(model, PROMPT, RESPONSES)) < 1e-4
