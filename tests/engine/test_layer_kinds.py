"""Recurrent, latent, sparse and windowed layers against plain autograd, in every phase."""

import copy
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import longstraw
from longstraw.attention import expansion
from longstraw.attention.selected import gathered, topk
from longstraw.models.layers import indexer
from longstraw.models.layers.latent import LatentAttention
from longstraw.models.stock import as_reference
from longstraw.models.targets import add_lora
from longstraw.state.store import PageStore
from tests.tiny import (
    engine_error,
    engine_gradient,
    gradients_by_weight,
    perturbed,
    random_ids,
    relative_error,
    stock_gradient,
    stock_logprobs,
    tiny_model,
)

HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text"]
FAMILIES = [*HYBRIDS, "glm_moe_dsa", "deepseek_v3", "mistral", "gemma2", "gemma3_text", "gpt_oss"]
ONE_OF_EACH_KIND = ["qwen3_5_text", "glm_moe_dsa", "deepseek_v3", "gemma2", "gpt_oss"]
PROMPT = random_ids(45)
RESPONSES = [random_ids(15, seed=1), random_ids(1, seed=2)]
shared_model = cache(tiny_model)


def error_of(model, prompt=PROMPT, **options):
    return engine_error(model, prompt, RESPONSES, **options)


@pytest.mark.default_cases(
    "qwen3_5_text-lora", "glm_moe_dsa-all weights", "deepseek_v3-lora", "gemma2-lora", "gpt_oss-all weights"
)
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all weights"])
@pytest.mark.parametrize("family", FAMILIES)
def test_exact_at_the_lengths_where_state_gets_lost(family, lora):
    model = shared_model(family, lora)
    for length, chunk_size in ((1, 64), (3, 1), (63, 20), (64, 21), (65, 64), (66, 64), (150, 70)):
        assert error_of(model, random_ids(length), chunk_size=chunk_size, page_size=40) < 1e-4, length


@pytest.mark.default_cases("qwen3_5_text", "gpt_oss")
@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
@settings(max_examples=15)
@given(length=st.integers(1, 70), chunk_size=st.integers(2, 40), page_size=st.integers(1, 60))
def test_exact_at_every_length_and_chunk_size(family, length, chunk_size, page_size):
    assert error_of(shared_model(family, False), random_ids(length), chunk_size=chunk_size, page_size=page_size) < 1e-4


@pytest.mark.parametrize("chunk_size", [16, 4], ids=["in one graph", "as spans"])
@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_each_weight_alone_has_the_right_gradient_in_a_padded_batch(family, chunk_size):
    """A norm over all weights would hide a fault in a small one, such as the sinks."""
    for name, ours, stock in gradients_by_weight(shared_model(family, False), PROMPT, RESPONSES, chunk_size):
        assert (ours - stock).norm() <= 1e-4 * stock.norm(), name


@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_detached_has_the_same_logprobs_and_nothing_to_sweep(family):
    model = shared_model(family, True)
    with longstraw.read(model, PROMPT, 8, "detached") as prompt:
        logprobs = prompt.logprobs(RESPONSES[0])
        logprobs.sum().backward()
        assert not prompt.needs_sweep
    model.zero_grad()
    torch.testing.assert_close(logprobs, stock_logprobs(model, PROMPT, RESPONSES[0]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_16_bit_error_is_within_twice_the_stock_models_own(family):
    # With every expert and key chosen, rounding tips no choice, and the two errors can be compared.
    every = {"glm_moe_dsa": {"index_topk": 58}}.get(family, {})
    narrow = tiny_model(family, lora=True, num_experts_per_tok=4, **every).bfloat16()
    wanted = stock_gradient(copy.deepcopy(narrow).float(), PROMPT, RESPONSES)
    own_error = relative_error(stock_gradient(narrow, PROMPT, RESPONSES), wanted)
    assert relative_error(engine_gradient(narrow, PROMPT, RESPONSES, chunk_size=8), wanted) < 2 * own_error


@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_autocast_changes_only_the_rounding(family):
    model = tiny_model(family, lora=True, num_experts_per_tok=4, index_topk=58)
    with torch.autocast("cpu", torch.bfloat16):
        found = engine_gradient(model, PROMPT, RESPONSES, chunk_size=8)
    assert 1e-4 < relative_error(found, stock_gradient(model, PROMPT, RESPONSES)) < 0.15


@pytest.mark.parametrize("dropped", [0, 1], ids=["convolution", "recurrent"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_these_tests_notice_a_dropped_state_gradient(family, dropped, monkeypatch):
    take = PageStore.take_gradients

    def lossy(*arguments):
        found = take(*arguments)
        for layer in found.keys() - {1}:  # the other is attention
            found[layer] = tuple(g * (index != dropped) for index, g in enumerate(found[layer]))
        return found

    assert error_of(shared_model(family, True)) < 1e-4  # it is attached before the fault, which the check would find
    monkeypatch.setattr(PageStore, "take_gradients", lossy)
    assert error_of(shared_model(family, True)) > 0.03


@pytest.mark.parametrize("trained", ["0.linear_attn.A_log", "3.linear_attn.conv1d.weight", "2.linear_attn.in_proj_b"])
def test_a_recurrent_state_has_a_gradient_whichever_weight_it_depends_on(trained):
    model = tiny_model("qwen3_5_text")
    for name, weight in model.named_parameters():
        weight.requires_grad_(trained in name)
    assert error_of(model) < 1e-4


def test_only_a_sweep_keeps_every_boundary():
    model = shared_model("qwen3_5_text", True)
    plan = longstraw.layer_plan(model)
    for gradient, boundaries in (("exact", 6), ("detached", 1)):
        with longstraw.read(model, PROMPT, 8, gradient) as prompt:
            assert prompt.state_bytes == 44 * plan.state_bytes_per_token(4) + boundaries * plan.boundary_bytes(4)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "glm_moe_dsa", "gpt_oss"])
def test_lora_on_the_experts_is_exact(family):
    assert error_of(perturbed(add_lora(tiny_model(family), 4, 6, on_experts=True), 0.05).eval()) < 1e-4


def test_dora_on_the_expansion_of_latents_is_exact():
    assert error_of(tiny_model("deepseek_v3", LoraConfig(target_modules=["kv_b_proj"], use_dora=True))) < 1e-4


def test_sparse_attention_in_small_tiles_is_exact(monkeypatch):
    monkeypatch.setitem(topk.INDEX_SCORES_PER_TILE, False, 1500)
    monkeypatch.setitem(gathered.GATHERED_PER_TILE, False, 700)
    assert error_of(shared_model("glm_moe_dsa", False)) < 1e-4


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all weights"])
def test_latents_that_are_expanded_in_small_tiles_are_exact(lora, monkeypatch):
    monkeypatch.setitem(expansion.EXPANDED_PER_TILE, False, 400)
    monkeypatch.setattr(LatentAttention, "_repays_expanding", lambda *_: True)
    assert error_of(shared_model("deepseek_v3", lora)) < 1e-4


def test_tied_keys_go_to_the_earliest_at_any_chunk_size():
    model = tiny_model("glm_moe_dsa", index_n_heads=1, indexer_types=["full", "shared", "shared", "full"])
    with as_reference(model):
        wanted = stock_gradient(model, PROMPT, RESPONSES)
    assert relative_error(stock_gradient(model, PROMPT, RESPONSES), wanted) > 0.01  # ties do decide something
    for chunk_size in (3, 16, 64):
        assert relative_error(engine_gradient(model, PROMPT, RESPONSES, chunk_size=chunk_size), wanted) < 1e-4


class LargestTensor(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.numbers = max([self.numbers, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v3"])
def test_latent_layers_keep_only_latents_and_build_nothing_that_grows(family):
    model = tiny_model(family, lora=True, vocab_size=8, num_hidden_layers=2, indexer_types=["full", "shared"])

    longstraw.read(model, [1, 2])  # the check on attaching runs the stock model, which builds more

    def largest(length):
        sizes = {"chunk_size": 32, "page_size": 32, "capsule_ratio": 0}  # on the device, pages are one tensor
        with LargestTensor() as watch, longstraw.read(model, random_ids(length) % 8, **sizes) as prompt:
            prompt.logprobs(prompt.sample(2, 2)[0]).sum().backward()
            prompt.backward()
            assert prompt.state_bytes == (length - 1) * 4 * (2 * (16 + 8) + 16 * (family == "glm_moe_dsa"))
        return watch.numbers

    largest(97)  # which also tries the kernels
    assert largest(385) == largest(97)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "mistral"])
def test_attention_after_a_selection_or_under_a_window_costs_the_same_at_any_length(family, monkeypatch):
    model, calls, selecting = shared_model(family, True), [], []
    pages, select_keys = PageStore.pages, indexer.select_keys

    def counted_selection(*arguments, count):
        with FlopCounterMode(display=False) as counter:
            selection = select_keys(*arguments, count)
        selecting.append(counter.get_total_flops())
        return selection

    def cost(length):
        with longstraw.read(model, random_ids(length), 32, "detached", page_size=32) as prompt:
            calls.clear(), selecting.clear()
            with FlopCounterMode(display=False) as counter:
                prompt.logprobs(RESPONSES[0]).sum().backward()
        model.zero_grad()
        return len(calls) if family == "mistral" else counter.get_total_flops() - sum(selecting)

    monkeypatch.setattr(indexer, "select_keys", counted_selection)
    monkeypatch.setattr(PageStore, "pages", lambda *given: (calls.append(page) or page for page in pages(*given)))
    assert cost(385) == cost(65) > 0
