"""The engine against plain autograd over prompt plus response."""

import copy
import weakref
from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from peft import IA3Config, LoHaConfig, LoKrConfig, LoraConfig
from transformers import DynamicCache

import longstraw
from longstraw.attention import paged
from longstraw.attention.dense import shifted
from longstraw.attention.dense.by_regions import ByRegions
from longstraw.attention.dense.tiled import Tiled
from longstraw.engine import logprobs, replay
from longstraw.models.support import FAMILIES
from tests.tiny import (
    VOCAB,
    engine_error,
    engine_gradient,
    random_ids,
    relative_error,
    stock_gradient,
    stock_logprobs,
    take_gradient,
    tiny_model,
    weighted_loss,
)

PROMPT = random_ids(45)
RESPONSES = [random_ids(7, seed=1), random_ids(1, seed=2), random_ids(4, seed=3)]
shared_model = cache(tiny_model)


def error_of(model, prompt=PROMPT, **options):
    return engine_error(model, prompt, RESPONSES, **options)


@pytest.mark.default_cases("llama-lora")
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all weights"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2"])
@settings(max_examples=20)
@given(length=st.integers(1, 70), chunk_size=st.integers(1, 80), page_size=st.integers(1, 80))
@example(length=1, chunk_size=1, page_size=1)
@example(length=2, chunk_size=1, page_size=1)
@example(length=63, chunk_size=64, page_size=64)
@example(length=64, chunk_size=64, page_size=64)
@example(length=65, chunk_size=64, page_size=64)
@example(length=66, chunk_size=64, page_size=64)
def test_exact_at_every_length_and_chunk_size(family, lora, length, chunk_size, page_size):
    model = shared_model(family, lora)
    assert error_of(model, random_ids(length), chunk_size=chunk_size, page_size=page_size) < 1e-4


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all weights"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_listed_family_is_exact(family, lora):
    assert error_of(tiny_model(family, lora)) < 1e-4


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rope_is_exact(rope):
    assert error_of(tiny_model(rope_parameters={"rope_theta": 10000.0, **rope})) < 1e-4


@pytest.mark.parametrize(
    "adapter",
    [
        LoraConfig(target_modules=["q_proj"]),
        LoraConfig(target_modules=["v_proj"], layers_to_transform=[1]),
        LoraConfig(target_modules=["down_proj"], layers_to_transform=[2]),
        LoraConfig(target_modules=["embed_tokens", "lm_head"]),
        LoraConfig(target_modules=["k_proj"], modules_to_save=["lm_head"], use_rslora=True),
        LoraConfig(target_modules="all-linear", use_dora=True),
        IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
        LoHaConfig(target_modules=["k_proj"]),
        LoKrConfig(target_modules=["k_proj"]),
    ],
)
def test_other_adapters_and_partly_frozen_models_are_exact(adapter):
    assert error_of(tiny_model(lora=adapter)) < 1e-4


def test_the_tiled_kernel_is_exact(monkeypatch):
    monkeypatch.setattr(paged, "kernel_for", lambda *_: ByRegions(Tiled(scores_per_tile=100)))
    assert error_of(tiny_model()) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3"])
def test_the_shifted_kernel_errs_no_more_than_the_stock_model_in_bfloat16(family, monkeypatch):
    model = tiny_model(family, num_experts_per_tok=4).bfloat16()  # all experts, so that no tie can tip
    longstraw.read(model, PROMPT)  # the check on attaching is in float32, which this kernel does not take
    monkeypatch.setattr(paged, "kernel_for", lambda *_: ByRegions(shifted.Shifted(None)))
    monkeypatch.setattr(shifted, "_is_below", lambda *_: False)
    wanted = stock_gradient(copy.deepcopy(model).float(), PROMPT, RESPONSES)
    found = engine_gradient(model, PROMPT, RESPONSES, chunk_size=8, page_size=16)
    assert relative_error(found, wanted) < 1.5 * relative_error(stock_gradient(model, PROMPT, RESPONSES), wanted) < 0.1


def test_dropout_and_the_models_own_checkpointing_are_off():
    model = tiny_model("gpt2", lora=LoraConfig(target_modules=["c_attn"], lora_dropout=0.5, fan_in_fan_out=True))
    wanted = stock_gradient(model, PROMPT, RESPONSES)
    model.train().gradient_checkpointing_enable()
    assert relative_error(engine_gradient(model, PROMPT, RESPONSES, chunk_size=8), wanted) < 1e-4


def test_detached_equals_autograd_from_a_constant_cache_and_is_not_exact():
    model = tiny_model()
    for index, response in enumerate(RESPONSES):
        past = DynamicCache()
        with torch.no_grad():
            model(PROMPT[None, :-1], past_key_values=past)
        logits = model(torch.cat([PROMPT[-1:], response[:-1]])[None], past_key_values=past).logits[0]
        weighted_loss(logits.log_softmax(-1)[range(len(response)), response], index).backward()
    wanted = take_gradient(model)
    assert relative_error(engine_gradient(model, PROMPT, RESPONSES, chunk_size=8, gradient="detached"), wanted) < 1e-4
    assert error_of(model, gradient="detached") > 0.1


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_a_padded_batch_with_logits_in_blocks_is_exact(family, monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_PER_BLOCK", 5 * VOCAB)
    monkeypatch.setitem(logprobs.LOGITS_PER_TILE, False, 2 * VOCAB)
    model = tiny_model(family)
    heights = []
    hook = model.lm_head.register_forward_hook(lambda _, __, logits: heights.append(logits.size(1)))
    with longstraw.read(model, PROMPT, 8) as prompt:
        found = prompt.replay(RESPONSES, temperature=0.7)
        sum(weighted_loss(row, index) for index, row in enumerate(found.logprobs)).backward()
        prompt.backward()
    hook.remove()
    gradient = take_gradient(model)
    assert max(heights) == 5

    for index, response in enumerate(RESPONSES):
        wanted = stock_logprobs(model, PROMPT, response, temperature=0.7)
        torch.testing.assert_close(found.logprobs[index][found.mask[index]], wanted, atol=1e-4, rtol=0)
        weighted_loss(wanted, index).backward()
    assert relative_error(gradient, take_gradient(model)) < 1e-4
    first = torch.distributions.Categorical(logits=model(PROMPT[None]).logits[0, -1] / 0.7)
    torch.testing.assert_close(found.entropy[0, 0], first.entropy(), atol=1e-4, rtol=0)


@given(lengths=st.lists(st.integers(1, 30), min_size=1, max_size=12), limit=st.integers(1, 80), most=st.integers(1, 9))
def test_blocks_hold_each_response_once_within_the_limit(lengths, limit, most):
    blocks = replay.plan_blocks(lengths, limit, most)
    assert max(map(len, blocks)) <= most
    assert sorted(index for block in blocks for index in block) == list(range(len(lengths)))
    assert all(len(block) == 1 or len(block) * max(lengths[i] for i in block) <= limit for block in blocks)


def test_sweeping_after_each_response_gives_the_same_gradient():
    model = tiny_model()
    with longstraw.read(model, PROMPT, 8) as prompt:
        for index, response in enumerate(RESPONSES):
            weighted_loss(prompt.logprobs(response), index).backward()
            with torch.no_grad():
                prompt.backward()
        prompt.backward()
    assert relative_error(take_gradient(model), stock_gradient(model, PROMPT, RESPONSES)) < 1e-4


def test_the_graph_holds_one_chunk_whatever_the_prompts_length():
    def saved_bytes(length):
        model, by_chunk = tiny_model(lora=True), [[]]
        with longstraw.read(model, random_ids(length), 8) as prompt:
            prompt.logprobs(RESPONSES[0]).sum().backward()
            with torch.autograd.graph.saved_tensors_hooks(lambda t: by_chunk[-1].append(t.nbytes) or t, lambda t: t):
                prompt.backward(progress=lambda _: by_chunk.append([]))
        return max(map(sum, by_chunk))

    assert saved_bytes(401) == saved_bytes(17) > 0


@pytest.mark.default_cases("bfloat16-lora", "float16-all weights")
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all weights"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def test_16_bit_error_is_within_twice_the_stock_models_own(dtype, lora):
    narrow = tiny_model(lora=lora).to(dtype)
    prompt = random_ids(300)
    wanted = stock_gradient(copy.deepcopy(narrow).float(), prompt, RESPONSES)
    own_error = relative_error(stock_gradient(narrow, prompt, RESPONSES), wanted)
    assert relative_error(engine_gradient(narrow, prompt, RESPONSES, chunk_size=4), wanted) < 2 * own_error


def test_the_sweep_sums_16_bit_gradients_in_fp32():
    model = tiny_model().bfloat16()
    weight, shares = model.model.layers[0].self_attn.v_proj.weight, []
    weight.register_hook(lambda gradient: shares.append(gradient.float()))
    with longstraw.read(model, random_ids(200), 1) as prompt:
        prompt.logprobs(RESPONSES[1]).sum().backward()
        prompt.backward()
    assert len(shares) == 200
    assert torch.equal(weight.grad, sum(shares).bfloat16())


def test_the_sweep_keeps_the_autocast_of_the_read():
    model = tiny_model(lora=True)
    wanted = stock_gradient(model, PROMPT, RESPONSES[:1])
    with torch.autocast("cpu", torch.bfloat16):
        loss = weighted_loss(stock_logprobs(model, PROMPT, RESPONSES[0]), 0)
    loss.backward()
    own_error = relative_error(take_gradient(model), wanted)
    with torch.autocast("cpu", torch.bfloat16):
        prompt = longstraw.read(model, PROMPT, 8)
        loss = weighted_loss(prompt.logprobs(RESPONSES[0]), 0)
    with prompt:
        loss.backward()
        prompt.backward()
    assert 1e-4 < relative_error(take_gradient(model), wanted) < 2 * own_error


def test_a_long_responses_graph_holds_one_chunk():
    def most_saved(length):
        model, live, most = tiny_model(lora=True), weakref.WeakSet(), 0

        class Saved:
            def __init__(self, tensor):
                nonlocal most
                self.tensor = tensor.detach()
                live.add(self)
                most = max(most, sum(saved.tensor.nbytes for saved in live))

        watching = torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor)
        with longstraw.read(model, PROMPT, 8, "detached") as prompt, watching:
            prompt.logprobs(random_ids(length)).sum().backward()
        return most

    assert most_saved(200) < 1.1 * most_saved(8)


def test_a_long_responses_pages_go_with_its_backward_pass_and_it_checks_the_weights():
    model, response = tiny_model(), random_ids(30)
    with longstraw.read(model, PROMPT, 8, "detached") as prompt:
        swept, late = prompt.logprobs(response).sum(), prompt.logprobs(response).sum()
        swept.backward(retain_graph=True)
        assert prompt.usage.held_bytes["device"] == prompt.state_bytes * (44 + 30) // 44
        with pytest.raises(longstraw.UserError, match="one backward pass"):
            swept.backward()
        model.lm_head.weight.data += 1
        with pytest.raises(longstraw.StalePagesError):
            late.backward()
