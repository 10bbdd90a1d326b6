"""Mamba-2, convolutions, the delta rule by channel, blocks and fixed windows, against plain autograd."""

import copy
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import longstraw
from longstraw.models.stock import as_reference
from longstraw.models.targets import adapted
from longstraw.state.store import PageStore
from tests.tiny import (
    NEWEST_KINDS,
    engine_error,
    engine_gradient,
    gradients_by_weight,
    random_ids,
    relative_error,
    stock_gradient,
    tiny_model,
)

PROMPT = random_ids(45)
RESPONSES = [random_ids(15, seed=1), random_ids(1, seed=2)]
shared_model = cache(tiny_model)


@pytest.mark.default_cases("nemotron_h-lora", "kimi_linear-lora", "qwen4_text-lora", "deepseek_v4-all weights")
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all weights"])
@pytest.mark.parametrize("family", NEWEST_KINDS)
def test_exact_around_the_borders_of_blocks_and_chunks(family, lora):
    """The tiny models' blocks have 3 and 10 tokens and their windows 7 and 11. A recurrence solves 64 at once."""
    model = shared_model(family, lora)
    for length, chunk_size in ((1, 64), (4, 1), (10, 9), (11, 10), (12, 11), (31, 7), (65, 64), (67, 65), (150, 70)):
        assert engine_error(model, random_ids(length), RESPONSES[:1], chunk_size=chunk_size, page_size=20) < 1e-4, (
            length
        )


@pytest.mark.default_cases("qwen4_text", "deepseek_v4", "llama4_text")
@pytest.mark.parametrize("family", NEWEST_KINDS)
@settings(max_examples=6)
@given(
    length=st.integers(1, 50),
    chunk_size=st.integers(2, 25),
    page_size=st.integers(1, 40),
    ratio=st.sampled_from([None, 0, 0.5]),
    is_lean=st.booleans(),
)
def test_exact_at_any_alignment_and_in_any_tier(family, length, chunk_size, page_size, ratio, is_lean):
    sizes = {"chunk_size": chunk_size, "page_size": page_size, "capsule_ratio": ratio}
    lean = {"recompute_layers": is_lean, "keep_attention": is_lean}
    assert engine_error(shared_model(family, False), random_ids(length), RESPONSES[:1], **sizes, **lean) < 1e-4


@pytest.mark.parametrize("family", NEWEST_KINDS)
def test_each_weight_alone_has_the_right_gradient_in_a_padded_batch(family):
    for name, ours, stock in gradients_by_weight(shared_model(family, False), PROMPT, RESPONSES, 16):
        assert (ours - stock).norm() <= 1e-4 * stock.norm() + 1e-6, name


# Each state by its place in a pass, and the tensor of it.
@pytest.mark.parametrize(
    ("family", "states"),
    [
        ("nemotron_h", [(0, 0), (0, 1)]),
        ("kimi_linear", [(0, 0), (0, 1)]),
        ("lfm2", [(0, 0)]),
        ("qwen4_text", [(2, 0), (3, 0)]),  # its two key heads
        ("deepseek_v4", [(0, 0), (1, 0), (2, 0), (4, 0), (5, 0)]),  # last tokens, blocks, window, last tokens, blocks
        ("llama4_text", [(0, 0)]),
    ],
)
def test_these_tests_notice_a_dropped_state_gradient(family, states, monkeypatch):
    model, take = shared_model(family, False), PageStore.take_gradients
    wanted = stock_gradient(model, PROMPT, RESPONSES[:1])

    def error():
        return relative_error(engine_gradient(model, PROMPT, RESPONSES[:1], chunk_size=16), wanted)

    assert error() < 1e-4  # it is attached before the fault, which the check would find
    for layer, index in states:

        def lossy(*arguments, layer=layer, index=index):
            found = take(*arguments)
            if layer in found:
                found[layer] = tuple(gradient * (place != index) for place, gradient in enumerate(found[layer]))
            return found

        monkeypatch.setattr(PageStore, "take_gradients", lossy)
        assert error() > 2e-3, (layer, index)


@pytest.mark.default_cases("nemotron_h", "deepseek_v4")
@pytest.mark.parametrize("family", NEWEST_KINDS)
def test_16_bits_and_autocast_change_only_the_rounding(family):
    # With every expert and key chosen, rounding tips no choice.
    narrow = tiny_model(family, lora=True, num_experts_per_tok=4, index_topk=60, indexer_budget=60).bfloat16()
    model = copy.deepcopy(narrow).float()
    wanted = stock_gradient(model, PROMPT, RESPONSES[:1])
    own_error = relative_error(stock_gradient(narrow, PROMPT, RESPONSES[:1]), wanted)
    assert relative_error(engine_gradient(narrow, PROMPT, RESPONSES[:1], chunk_size=16), wanted) < 2 * own_error
    with torch.autocast("cpu", torch.bfloat16):
        found = engine_gradient(model, PROMPT, RESPONSES[:1], chunk_size=16)
    assert 1e-4 < relative_error(found, wanted) < 2 * own_error


def test_tied_blocks_go_to_the_earliest():
    model = tiny_model("qwen4_text", indexer_n_heads=1)
    with as_reference(model):
        wanted = stock_gradient(model, PROMPT, RESPONSES[:1])
    assert relative_error(stock_gradient(model, PROMPT, RESPONSES[:1]), wanted) > 0.01  # ties do decide something
    assert relative_error(engine_gradient(model, PROMPT, RESPONSES[:1], chunk_size=16), wanted) < 1e-4


def test_a_block_takes_one_entry():
    with longstraw.read(shared_model("deepseek_v4", False), random_ids(61), 7, "detached") as prompt:
        windows, entries, index_keys = 3 * 60 * 16, (60 // 10 + 60 // 3) * 16, 60 // 3 * 16
        last_tokens = 10 * 2 * 16 + 2 * 6 * 4 * 16
        assert prompt.state_bytes == 4 * (windows + entries + index_keys + last_tokens)


@pytest.mark.parametrize(
    ("family", "wanted", "unwanted"),
    [
        ("nemotron_h", "in_proj", ["out_proj"]),
        ("qwen4_text", "in_proj_qkv", ["index_qk_proj", "input_mix_weight_up"]),
        ("deepseek_v4", "o_b_proj", ["o_a_proj", "weights_proj"]),
    ],
)
def test_lora_leaves_out_what_it_cannot_or_should_not_adapt(family, wanted, unwanted):
    names = adapted(shared_model(family, True))
    assert wanted in names and names.keys().isdisjoint(unwanted)
