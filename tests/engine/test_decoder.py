"""The decoder: its fixed shapes and its continuous batching."""

import shutil
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import longstraw
from longstraw.attention.decode import cpu_kernel, dense, operators
from longstraw.engine.decode import sample as sample_module
from longstraw.engine.decode.responses import Start
from longstraw.engine.decode.sample import decode, sample
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.span import no_progress
from longstraw.engine.tree import PromptTree
from longstraw.engine.tree_settings import TreeSettings
from longstraw.engine.verify.admission import attach
from longstraw.kernels.registry import Case
from longstraw.models.layers.attention import Attention
from longstraw.specs.placement import TierBudget
from longstraw.specs.tiles import DECODE_BLOCK
from tests.operators import WAITING, Operators
from tests.tiny import (
    NEWEST_KINDS,
    random_ids,
    read_rows,
    stock_logprobs,
    tiny_model,
    write_rows,
)

KINDS = ["llama", "qwen3_5_text", "glm_moe_dsa"]
shared_model = cache(tiny_model)


def tree_of(model, **changes):
    return PromptTree(attach(model), TreeSettings(8, 16, 8, **changes))


def operators_of(model, prompt_tokens, copies_weights=False):
    span = tree_of(model).read(random_ids(prompt_tokens), keeps_gradient=False)
    starts = [Start(span, 50, key) for key in range(3)]
    with Operators() as operators:
        sample(starts, Sampling(12, top_k=20), 3, operators.mark, copies_weights)
    return operators.by_token


def assert_on_policy(model, starts, responses, tolerance=3e-4):
    for start, response in zip(starts, responses, strict=True):
        prompt = torch.cat([*(span.ids for span in start.parent.lineage), torch.tensor([start.last_token])])
        wanted = stock_logprobs(model, prompt, torch.tensor(response.ids))
        assert response.logprobs == pytest.approx(wanted.tolist(), abs=tolerance)


@pytest.mark.parametrize(("family", "copies_weights"), [("llama", False), ("llama", True), ("qwen3", True)])
def test_a_dense_layer_with_lora_takes_at_most_40_operators_with_1_page_or_16(family, copies_weights):
    def count(layers, pages):
        model = tiny_model(family, lora=True, num_hidden_layers=layers)
        return len(operators_of(model, 16 * pages, copies_weights)[-1])

    assert count(2, pages=1) - count(1, pages=1) == count(2, pages=16) - count(1, pages=16) <= 40


@pytest.mark.parametrize("family", [*KINDS, "gemma2", "gpt_oss", *NEWEST_KINDS])
def test_every_token_runs_the_same_operators_on_the_same_shapes_and_waits_for_none(family):
    first, *later = operators_of(shared_model(family, lora=True), 40)
    assert all(calls == first for calls in later)
    assert not [op for op, _ in first if op in WAITING]


@pytest.mark.default_cases(*KINDS, "mistral", "qwen4_text", "deepseek_v4", "llama4_text")
@pytest.mark.parametrize("family", [*KINDS, "mistral", *NEWEST_KINDS])
@settings(max_examples=3)
@given(
    seed=st.integers(0, 1000),
    slots=st.integers(1, 7),
    block_tokens=st.integers(1, 9),
    ratio=st.sampled_from([None, 0.4]),
)
def test_rows_that_come_and_go_have_the_models_logprobs(family, seed, slots, block_tokens, ratio):
    model = shared_model(family, **({"sliding_window": 4} if family == "mistral" else {}))
    tree = tree_of(model, tier_budget=TierBudget(ratio))
    document = tree.read(random_ids(35), keeps_gradient=False)
    parents = [tree.read(random_ids(length, length), document, keeps_gradient=False) for length in (0, 3, 19)]
    parents.append(tree.read(random_ids(seed % 3), keeps_gradient=False))
    starts = [Start(parent, 40 + row, seed + 2 * row + i) for row, parent in enumerate(parents) for i in range(2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(DECODE_BLOCK, False, block_tokens)
        assert_on_policy(model, starts, tree.sample(starts, Sampling(26, end_tokens=tuple(range(18))), slots))
    tree.close()


def test_a_free_slot_is_refilled_at_once():
    span, rows_by_step = tree_of(tiny_model()).read(random_ids(9), keeps_gradient=False), []
    starts = [Start(span, 50, key) for key in range(24)]
    responses = sample(starts, Sampling(40, end_tokens=tuple(range(25))), 4, rows_by_step.append)
    lengths = [len(response.ids) for response in responses]
    assert max(lengths) > 4 * min(lengths) and rows_by_step == sorted(rows_by_step, reverse=True)
    assert rows_by_step.count(4) >= sum(lengths[:-4]) // 4


def test_a_steps_prompts_share_one_queue(train, monkeypatch, tmp_path):
    queues = []
    monkeypatch.setattr("longstraw.engine.tree.decode", lambda *given: queues.append(given) or decode(*given))
    rows = write_rows(tmp_path / "six.jsonl", [{"prompt": f"{number} is a prompt"} for number in range(6)])
    train(train_data=str(rows), prompts_per_step=6, num_generations=2, sample_batch_size=3, num_steps=1)
    assert [(len(responses.starts), batch_size) for responses, _, batch_size, *_ in queues] == [(12, 3)]


def test_a_layer_kind_that_knows_no_tables_gets_its_rows_own_tokens_and_their_branches(monkeypatch):
    def attend(next_memory, q, k, v, _mask, scaling, **_):
        memory = next_memory()
        own = memory.keep(k, v)
        if not memory.decoding:
            return longstraw.attention.paged.paged_attention(q, *own, memory, dense.Scoring(scaling))
        outs = []
        for rows, past in memory.branches():
            parts = [*(page.tensors for page in past.pages()), [tensor[rows] for tensor in own]]
            keys, values = (torch.cat([part[i].expand(len(q[rows]), -1, -1, -1) for part in parts], 2) for i in (0, 1))
            assert past.start == keys.size(2) - 1
            outs.append(torch.nn.functional.scaled_dot_product_attention(q[rows], keys, values, enable_gqa=True))
        return torch.cat(outs).transpose(1, 2)

    monkeypatch.setattr("longstraw.models.layers.attention._attend", attend)
    monkeypatch.setattr(Attention, "decodes_from_tables", False)
    monkeypatch.setitem(DECODE_BLOCK, False, 4)
    model = tiny_model()
    tree = tree_of(model)
    spans = [tree.read(random_ids(length), keeps_gradient=False) for length in (20, 7)]
    starts = [Start(span, 50, 9 * number + key) for number, span in enumerate(spans) for key in range(4)]
    responses = tree.sample(starts, Sampling(14, end_tokens=tuple(range(30))), 5)
    assert len({len(response.ids) for response in responses}) > 2
    assert_on_policy(model, starts, responses)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-4), (torch.bfloat16, 0.3)])
def test_the_compiled_kernel_and_packed_weights_give_the_models_logprobs(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(sample_module, "FLOPS_WORTH_COMPILING", 0)
    model = tiny_model("qwen3", lora=True).to(dtype)
    tree = tree_of(model)
    document = tree.read(random_ids(300), keeps_gradient=False)
    parents = [tree.read(random_ids(length), document, keeps_gradient=False) for length in (0, 5)]
    starts = [Start(parent, 50, 9 * number + key) for number, parent in enumerate(parents) for key in range(4)]
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    dense.DECODING.choose(Case(torch.device("cpu"), dtype, 16, 16, 2))  # which compares it with the operators
    monkeypatch.setattr(operators, "_over_page", pytest.fail)
    responses = tree.sample(starts, Sampling(140, end_tokens=(5, 6)), 5, copies_weights=True)
    assert max(len(response.ids) for response in responses) > 128
    assert_on_policy(model.float(), starts, responses, tolerance)


def test_without_a_compiler_sampling_warns_and_goes_on(monkeypatch):
    monkeypatch.setattr(sample_module, "FLOPS_WORTH_COMPILING", 0)
    monkeypatch.setattr(cpu_kernel, "_COMPILER", ("no-such-compiler",))
    model = tiny_model("qwen3", head_dim=32)
    starts = [Start(tree_of(model).read(random_ids(9), keeps_gradient=False), 50, 0)]
    with pytest.warns(UserWarning, match="compiled by gcc is skipped"):
        assert_on_policy(model, starts, sample(starts, Sampling(4), 1, no_progress))


def test_a_token_holds_no_result_for_each_offloaded_page():
    def most_joined(length):
        tree = tree_of(shared_model("llama"), tier_budget=TierBudget(capsule_bytes=0))
        starts = [Start(tree.read(random_ids(length), keeps_gradient=False), 50, 0)]
        with Operators() as operators:
            sample(starts, Sampling(2), 1, operators.mark)
        return max(len(shapes) for op, shapes in operators.by_token[0] if op is torch.ops.aten.cat)

    assert most_joined(400) == most_joined(100)


@pytest.mark.parametrize("family", KINDS)
def test_offloaded_pages_cross_once_when_sampling_has_room_for_them(family):
    model, moved, held = shared_model(family), {}, {}
    for room in (0, 2**30):
        tree = tree_of(model, tier_budget=TierBudget(capsule_bytes=6000), sampling_bytes=room)
        span = tree.read(random_ids(100), keeps_gradient=True)
        usage, starts = tree.counts.usage, [Start(span, 50, key) for key in range(2)]
        held[room] = usage.held_bytes.copy()
        usage.restart()
        assert_on_policy(model, starts, tree.sample(starts, Sampling(12), 2))
        moved[room] = usage.moved_bytes
        assert usage.held_bytes == held[room]
        tree.close()
    assert moved[2**30] == span.claim.state.shape.page_bytes(0, span.claim.state.device_start) < moved[0] / 3


def test_a_run_with_lean_graphs_and_kept_attention_equals_a_plain_one(train):
    settings = {"chunk_size": 4, "kept_tokens": 0, "max_completion_length": 9, "capsule_ratio": 0.5, "beta": 0.1}
    runs = [train(recompute_layers=choice, keep_attention=choice, **settings)[1] for choice in (True, False)]
    found, wanted = (read_rows(run.output_dir / "metrics.jsonl")[-1] for run in runs)
    assert found["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=1e-5)
    assert found["memory/tier/disk_bytes"] > wanted["memory/tier/disk_bytes"]
