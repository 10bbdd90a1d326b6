"""A sweep that builds one layer's graph at a time, and takes attention's results from the read."""

import gc
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import longstraw
from longstraw.attention import paged
from longstraw.engine.verify.admission import attach
from longstraw.models.layers import indexer
from longstraw.models.support import FAMILIES
from longstraw.models.targets import add_lora
from tests.tiny import engine_error, perturbed, random_ids, tiny_model

PROMPT, RESPONSES = random_ids(41), [random_ids(5, seed=1), random_ids(19, seed=2)]
BOTH = {"recompute_layers": True, "keep_attention": True}
shared_model = cache(tiny_model)


@pytest.mark.default_cases("llama", "gpt2", "gpt_oss", "qwen3_5_moe_text", "deepseek_v3", "glm_moe_dsa")
@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=4)
@given(
    lora=st.booleans(),
    chunk_size=st.integers(3, 24),
    options=st.sampled_from([BOTH, {"recompute_layers": True}, {"keep_attention": True}]),
    kept_tokens=st.sampled_from([0, 20]),
    ratio=st.sampled_from([None, 0, 0.5]),
)
def test_the_gradient_is_exact(family, lora, chunk_size, options, kept_tokens, ratio):
    sizes = {"chunk_size": chunk_size, "kept_tokens": kept_tokens, "capsule_ratio": ratio}
    assert engine_error(shared_model(family, lora), PROMPT, RESPONSES, **sizes, **options) < 1e-4


def test_the_gradient_is_exact_with_adapted_experts():
    model = perturbed(add_lora(tiny_model("qwen3_moe"), 4, 6, on_experts=True), 0.05)
    assert engine_error(model, PROMPT, RESPONSES, **BOTH) < 1e-4


@pytest.mark.parametrize(
    ("family", "module", "name"), [("llama", paged, "_attend"), ("glm_moe_dsa", indexer, "select_keys")]
)
@pytest.mark.parametrize("recompute_layers", [False, True])
def test_no_backward_pass_attends_forward_again(family, module, name, recompute_layers, monkeypatch):
    model, calls, original = tiny_model(family, lora=True), [], getattr(module, name)
    attach(model)
    monkeypatch.setattr(module, name, lambda *given, **named: calls.append(1) or original(*given, **named))

    def forward_calls_in_backward(keep_attention):
        with longstraw.read(
            model, PROMPT, 8, recompute_layers=recompute_layers, keep_attention=keep_attention
        ) as prompt:
            loss = sum(prompt.logprobs(response).sum() for response in RESPONSES)
            calls.clear()
            loss.backward()
            prompt.backward()
        return len(calls)

    assert forward_calls_in_backward(True) == 0 < forward_calls_in_backward(False)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_graph_that_recomputes_its_layers_holds_a_fraction_of_the_memory(family):
    model = tiny_model(family, lora=True)

    def held_bytes(recompute_layers):
        with longstraw.read(model, PROMPT, 128, gradient="detached", recompute_layers=recompute_layers) as prompt:
            gc.collect()
            with torch.profiler.profile(profile_memory=True) as profile:
                logprobs = prompt.logprobs(random_ids(128))
            logprobs.sum().backward()
        logit_bytes = 128 * model.config.vocab_size * 4
        return sum(event.self_cpu_memory_usage for event in profile.events()) - logit_bytes

    assert 0 < held_bytes(True) < held_bytes(False) / 3


def test_a_prompt_can_be_swept_twice_though_its_kept_results_are_used_once():
    model, gradients = tiny_model(lora=True), []
    with longstraw.read(model, PROMPT, 8, **BOTH) as prompt:
        for _ in range(2):
            prompt.logprobs(RESPONSES[0]).sum().backward()
            prompt.backward()
            gradients.append([weight.grad for weight in model.parameters() if weight.requires_grad])
            model.zero_grad()
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
