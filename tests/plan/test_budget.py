from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from longstraw import LongStrawConfig
from longstraw.config.units import GIB, MIB
from longstraw.plan.budget import PlannedSizing
from longstraw.plan.costs.work import step_work
from longstraw.plan.job import Job, Weights
from longstraw.plan.machines import Machine
from longstraw.specs.layers import LayerPlan, LayerSpec, Pairs

ATTENTION = LayerSpec("attention", paged_per_token=512, graph_per_token=2048, pairs=Pairs(4096))
RECURRENT = LayerSpec("recurrent", carried_fp32=50_000, graph_fp32_per_token=9000)
LAYERS = LayerPlan((RECURRENT, ATTENTION) * 8, blocks=16, hidden=1024, mlp=4096, vocabulary=50_000)
WEIGHTS = Weights(25 * 10**7, 25 * 10**7, 10**6, 10**6, 10**5, 600 * MIB, 12 * 10**6, 0, 0, False)


def fit(tokens, budget, on_gpu=False, disk=None, **settings):
    job = Job(LongStrawConfig(memory_budget=f"{budget}B", **settings), LAYERS, WEIGHTS, 2, tokens)
    return PlannedSizing(job, Machine("test", on_gpu, 2**40, 8 * GIB * on_gpu, disk))


JOBS = {
    "tokens": st.integers(1, 2**24) | st.integers(1, 5000),
    "on_gpu": st.booleans(),
    "settings": st.fixed_dictionaries(
        {},
        optional={
            "chunk_size": st.integers(50, 3000),
            "num_generations": st.integers(2, 300),
            "max_completion_length": st.integers(1, 9000),
            "capsule_ratio": st.floats(0, 1),
            "gradient": st.just("detached"),
            "prompts_per_step": st.integers(2, 40),
            "sparse_sampling_tokens": st.just(1024),
            "beta": st.just(0.1),
            "num_gpus": st.integers(1, 9),
        },
    ),
}


@given(**JOBS, more=st.floats(1, 30))
def test_the_smallest_budget_is_the_edge_and_any_larger_one_is_kept(tokens, on_gpu, settings, more):
    least = fit(tokens, MIB, on_gpu, **settings).smallest_budget_bytes
    assert not fit(tokens, least - 10, on_gpu, **settings).fits
    for budget in (least, int(least * more)):
        found = fit(tokens, budget, on_gpu, **settings)
        assert found.fits and found.footprint.peak_bytes <= 0.9 * 0.95 * budget
        assert found.sizes.chunk_size == settings.get("chunk_size", found.sizes.chunk_size)


@given(**JOBS, more=st.floats(1, 8))
@example(tokens=30_000, on_gpu=False, settings={"prompts_per_step": 2, "beta": 0.1}, more=3)
def test_the_recorded_sizes_fit_again_and_offload_no_sooner(tokens, on_gpu, settings, more):
    budget = int(more * fit(tokens, MIB, on_gpu, **settings).smallest_budget_bytes)
    first = fit(tokens, budget, on_gpu, **settings)
    again = fit(tokens, budget, on_gpu, **settings | first.sizes.settings | {"kept_tokens": "auto"})
    assert again.fits and again.offloads <= first.offloads


def test_sizes_give_way_as_the_budget_falls():
    roomy, middling, tight = (fit(50_000, int(gib * GIB), num_generations=64) for gib in (99, 3, 1.7))
    assert roomy.sizes.settings == {
        "chunk_size": 512,
        "replay_batch_size": 64,
        "replay_tokens": 512,
        "sample_batch_size": 64,
        "kept_tokens": 49_999,
        "merge_lora": True,
        "recompute_layers": False,
        "keep_attention": False,
    }
    assert not roomy.offloads and middling.offloads
    assert middling.sizes.keep_attention and not middling.sizes.kept_tokens
    assert tight.sizes.sample_batch_size < middling.sizes.sample_batch_size


def test_what_does_not_fit_a_gpu_goes_to_the_host_and_then_to_disk():
    with_host, without = (fit(2**21, 16 * GIB, True, cpu_offload=choice).footprint for choice in (True, False))
    assert 3 * GIB < with_host.tier_bytes("host") <= 4 * GIB and without.tier_bytes("host") == 0
    assert without.tier_bytes("disk") == with_host.tier_bytes("host") + with_host.tier_bytes("disk")
    assert sum(with_host.gradient.values()) == (2**21 - 1) * 8 * 512 * 4


def test_the_longest_prompt_fits_and_one_more_token_does_not():
    found = fit(100, 4 * GIB, disk=20 * GIB)
    longest = found.longest_prompt(2**24)
    assert [PlannedSizing(replace(found.job, prompt_tokens=n), found.machine).fits for n in (longest, longest + 1)] == [
        True,
        False,
    ]


def shrinking(found):
    sizes = [found.sizes]
    while (smaller := found.shrunk(sizes[-1])) != sizes[-1]:
        sizes.append(smaller)
    return sizes


def test_shrinking_ends_and_stops_at_the_chunk_that_needs_least():
    short, long = shrinking(fit(1000, 64 * GIB)), shrinking(fit(2**24, 64 * GIB))
    assert short[0].kept_tokens == 999 and short[-1].kept_tokens == 0
    assert list(dict.fromkeys(each.chunk_size for each in short)) == [512, 256, 128, 64, 32, 16, 8]
    assert (short[-1].replay_batch_size, short[-1].sample_batch_size, short[-1].tier_budget.capsule_bytes) == (1, 1, 0)
    assert long[-1].chunk_size == 512 and long[-1].tier_budget.capsule_bytes == 0


def test_the_hosts_room_halves_again_and_again():
    sizes = fit(2**21, 16 * GIB, True, keep_attention=False).sizes
    assert sizes.with_less_on_host(4 * GIB).with_less_on_host(4 * GIB).tier_budget.host_bytes == GIB


def test_attention_is_counted_by_the_closed_formula():
    found = fit(100_001, 64 * GIB, kept_tokens=0, keep_attention=False)
    work = step_work(found.job, found.sizes)
    assert work["read"].attention_flops == pytest.approx(7 * 4096 * 100_000**2 / 2)  # the last layer's is skipped
    assert work["sweep"].attention_flops == pytest.approx(3.5 * work["read"].attention_flops)
    for change in ({"kept_tokens": 100_000}, {"keep_attention": True, "recompute_layers": True}):
        kept = step_work(found.job, replace(found.sizes, **change))
        assert kept["sweep"].attention_flops == pytest.approx(2.5 * work["read"].attention_flops)


def test_speed_is_bought_only_with_what_the_state_leaves():
    settings = {"prompts_per_step": 8, "max_completion_length": 2000}
    roomy, tight = (fit(20_000, gib * GIB, **settings) for gib in (90, 3))
    assert (roomy.sizes.sample_batch_size, roomy.sizes.replay_tokens, roomy.sizes.kept_tokens > 40_000) == (
        64,
        2000,
        True,
    )
    assert (tight.sizes.replay_tokens, tight.sizes.kept_tokens) == (tight.sizes.chunk_size, 0)
    assert fit(20_000, 90 * GIB, capsule_ratio=0.1).sizes.kept_tokens == 1536
    assert fit(2**21, 90 * GIB, capsule_ratio=0.003).sizes.kept_tokens == 0
