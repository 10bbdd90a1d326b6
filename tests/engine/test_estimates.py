"""The two opt-in approximations: a sampled sweep, and sampling against some of the prompt's tokens."""

import math
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import longstraw
from longstraw.engine.sweep_sampling import ChunkSampler, SweepSampling
from longstraw.specs.tiles import KEY_BLOCK
from longstraw.state.bounds import KeyBounds
from tests.tiny import engine_gradient, random_ids, relative_error, stock_logprobs, tiny_model

PROMPT, RESPONSES = random_ids(33), [random_ids(4, seed=1)]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_mean_over_every_draw_of_a_sampled_sweep_is_the_exact_gradient(family, monkeypatch):
    """Four chunks can fall in 16 ways. Each is forced in turn, and weighted by its probability."""
    model, draw, mean, total = tiny_model(family, lora=True), ChunkSampler.draw, 0, 0
    for outcome in range(16):
        chances = []

        def forced(sampler, chunk, size, outcome=outcome, chances=chances):
            sampler._random.random = lambda: 0.0
            weight, is_swept = draw(sampler, chunk, size), outcome >> chunk & 1
            chances.append(1 / weight if is_swept else 1 - 1 / weight)
            return weight * is_swept

        monkeypatch.setattr(ChunkSampler, "draw", forced)
        found = engine_gradient(model, PROMPT, RESPONSES, chunk_size=8, gradient="sampled", sweep_share=0.5)
        mean, total = mean + math.prod(chances) * found, total + math.prod(chances)
    assert total == pytest.approx(1)
    assert relative_error(mean, engine_gradient(model, PROMPT, RESPONSES, chunk_size=8)) < 1e-4


@pytest.mark.default_cases("40")
@pytest.mark.parametrize("count", [40, 200])
def test_the_mean_of_many_sampled_gradients_converges_on_the_exact_one(count):
    model = tiny_model(lora=True)
    exact = engine_gradient(model, PROMPT, RESPONSES, chunk_size=4)
    draws = torch.stack(
        [engine_gradient(model, PROMPT, RESPONSES, chunk_size=4, gradient="sampled") for _ in range(count)]
    )
    single = fmean(relative_error(draw, exact) ** 2 for draw in draws) ** 0.5
    assert single > 0.2 and relative_error(draws.mean(0), exact) < 2 * single / count**0.5


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=60), st.floats(0.05, 1))
def test_the_chances_spend_the_share_follow_the_size_and_have_a_floor(sizes, share):
    sampler = ChunkSampler(SweepSampling(share, 0), sizes)
    sampler._random.random = lambda: 0.0
    chances = [1 / sampler.draw(chunk, sizes[chunk]) for chunk in reversed(range(len(sizes)))][::-1]
    assert sum(chances) == pytest.approx(max(1, share * len(sizes)), rel=1e-3)
    assert min(chances) >= share / 4 * 0.999
    by_size = [chance for _, chance in sorted(zip(sizes, chances, strict=True))]
    assert by_size == pytest.approx(sorted(chances), rel=1e-3)


@pytest.mark.parametrize("size", [math.inf, math.nan])
def test_a_gradient_that_is_not_finite_is_always_swept(size):
    assert (
        ChunkSampler(SweepSampling(0.01, 0), [1.0] * 99).draw(98, size)
        == ChunkSampler(SweepSampling(0.01, 0), [size, 1.0]).draw(0, size)
        == 1
    )


@given(st.integers(1, 200), st.integers(1, 4))
def test_the_block_that_holds_a_matching_key_is_chosen(chunk_size, block):
    keys = torch.randn(1, 2, 6 * KEY_BLOCK - 9, 8, generator=torch.Generator().manual_seed(0))
    wanted = 30 * torch.tensor([1.0, -1] * 4)
    keys[0, 1, block * KEY_BLOCK + 5] = wanted
    bounds = KeyBounds(keys.size(2), keys)
    for start in range(0, keys.size(2), chunk_size):
        bounds.add(start, keys[:, :, start : start + chunk_size])
    assert bounds.likeliest(torch.stack([0 * wanted, wanted]).unsqueeze(1), 3).tolist() == [0, block, 5]


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3"])
def test_sparse_sampling_fetches_only_what_it_sees_and_leaves_replay_exact(family):
    model, ids, moved, responses = tiny_model(family), random_ids(10 * KEY_BLOCK + 1), {}, {}
    for tokens, ratio in ((None, 0), (len(ids), 0), (3 * KEY_BLOCK, 0), (3 * KEY_BLOCK, 1)):
        with longstraw.read(model, ids, 96, page_size=96, capsule_ratio=ratio, sparse_sampling_tokens=tokens) as prompt:
            before = prompt.usage.moved_bytes
            responses[tokens, ratio] = torch.stack(prompt.sample(4, 8, min_new_tokens=8, seed=0))
            moved[tokens, ratio] = prompt.usage.moved_bytes - before
            with torch.no_grad():
                response = responses[tokens, ratio][0]
                torch.testing.assert_close(
                    prompt.logprobs(response), stock_logprobs(model, ids, response), atol=1e-4, rtol=0
                )
    dense, all_visible, on_disk, on_device = responses.values()
    assert dense.equal(all_visible) and on_disk.equal(on_device) and not dense.equal(on_disk)
    assert moved[3 * KEY_BLOCK, 0] < (0.31 if family != "gemma2" else 0.6) * moved[None, 0]  # windows are read whole
