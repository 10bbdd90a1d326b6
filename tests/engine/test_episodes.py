"""Episodes in the engine: random trees of calls, against plain autograd over each call on its own."""

import copy
import random
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longstraw.data.episode import Branches
from longstraw.engine.episodes.replay import EpisodeReplay
from longstraw.engine.span import no_progress
from longstraw.specs.placement import TierBudget
from longstraw.specs.tiles import DECODE_BLOCK
from longstraw.state.tiers import disk
from tests.call_trees import HISTORIES, KINDS, as_branches, engine_gradient, index_of, play, stock, weighted
from tests.tiny import NEWEST_KINDS, relative_error, take_gradient, tiny_model

shared_model = cache(tiny_model)


def stock_results(model, calls):
    """Yield plain autograd's log-probabilities and gradient, and then those of weights that differ by rounding.

    In about one tree in thirty, a sparse model has two keys so nearly tied that rounding chooses between them.
    """
    rounded, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for _ in range(6):
        logprobs = stock(rounded, calls)
        weighted(range(len(logprobs)), logprobs).backward()
        yield logprobs.detach(), take_gradient(rounded)
        for changed, weight in zip(rounded.parameters(), model.parameters(), strict=True):
            changed.data = weight.data * (1 + 2e-7 * torch.randn(weight.shape, generator=generator))


@pytest.mark.default_cases(
    "0-branched-llama",
    "0-branched-qwen3_5_text",
    "0-branched-glm_moe_dsa",
    "0-branched-mistral",
    "0-appended-llama",
    "1-appended-qwen3_5_text",
    "1-rewritten-llama",
    "1-rewritten-glm_moe_dsa",
)
@pytest.mark.parametrize("family", [*KINDS, "mistral"])
@pytest.mark.parametrize("kinds", HISTORIES.values(), ids=HISTORIES)
@pytest.mark.parametrize("seed", range(12))
def test_random_trees_have_the_gradient_of_plain_autograd(family, kinds, seed):
    require_exact_tree(family, kinds, seed)


@pytest.mark.default_cases("0-nemotron_h", "0-qwen4_text", "0-deepseek_v4", "0-llama4_text")
@pytest.mark.parametrize("family", NEWEST_KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_so_do_those_of_the_newest_kinds(family, seed):
    require_exact_tree(family, HISTORIES["branched"], seed)


def require_exact_tree(family, kinds, seed):
    model, rng = shared_model(family, lora=True), random.Random(f"{family} {kinds} {seed}")
    slots, row_tokens, replay_tokens = rng.randint(1, 4), rng.choice([3, 16, 40, 200]), rng.choice([8, 30, 200])
    ratio = rng.choice([None, None, 0.4])
    tiers = {"tier_budget": TierBudget(ratio), "sampling_bytes": rng.choice([0, 10**9])}
    tiers["attention_budget"] = rng.choice([None, TierBudget()])
    index = index_of(model, True, replay_tokens, rng.choice([0, 100]), **tiers)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(DECODE_BLOCK, False, rng.choice([3, 16]))
        episodes, calls = as_branches(play(rng, index, 3, 4, slots, row_tokens, kinds))
    drawn = torch.tensor([each for call in calls for each in call.response.logprobs])
    assert any((drawn - logprobs).abs().max() < 5e-4 for logprobs, _ in stock_results(model, calls))

    # Once in the tree that sampling left, and once from the ids alone, as a resumed step has them.
    for each in (index, index_of(model, True, replay_tokens)):
        found = engine_gradient(model, each, episodes)
        assert any(relative_error(found, wanted) < 1e-4 for _, wanted in stock_results(model, calls))
        each.tree.close()


@pytest.mark.parametrize("tree", ["sampled", "new, with no gradient"])
@pytest.mark.parametrize("family", KINDS)
def test_scoring_shows_every_target_once(family, tree):
    model, rng = shared_model(family, lora=True), random.Random(1)
    index = index_of(model)
    episodes, calls = as_branches(play(rng, index, 3, 5, 3, 16, HISTORIES["branched"]))
    found = []
    replay = EpisodeReplay(index if tree == "sampled" else index_of(model, keeps_gradient=False), 1.0, 3)
    replay.score(
        episodes, lambda numbers, scored: found.extend(zip(numbers, scored.logprobs.tolist(), strict=True)), no_progress
    )
    wanted = stock(model, calls).tolist()
    assert [number for number, _ in sorted(found)] == list(range(len(wanted)))
    assert [logprob for _, logprob in sorted(found)] == pytest.approx(wanted, abs=5e-4)


@pytest.mark.default_cases("llama-8-600-600", "qwen3_5_text-8-32-32")
@pytest.mark.parametrize(("slots", "row_tokens", "replay_tokens"), [(8, 600, 600), (8, 32, 32), (3, 32, 32)])
@pytest.mark.parametrize("family", KINDS[:2])
def test_twenty_turns_pass_each_token_through_the_model_once_before_the_backward_pass(
    family, slots, row_tokens, replay_tokens
):
    model = shared_model(family, lora=True)
    index, tokens_without_graph = index_of(model, True, replay_tokens), []

    def count(_module, arguments):
        tokens_without_graph.append(0 if torch.is_grad_enabled() else arguments[0].numel())

    with model.get_input_embeddings().register_forward_pre_hook(count):
        episodes, calls = as_branches(play(random.Random(0), index, 8, 20, slots, row_tokens, ("append",)))
        engine_gradient(model, index, episodes)
    distinct = sum(len(branch.ids) for branches in episodes for branch in branches) - 7 * 27
    assert sum(tokens_without_graph) <= 1.1 * distinct
    drawn = sum(len(call.response.ids) for call in calls)
    assert index.tree.counts.tokens["read"] >= sum(tokens_without_graph) - drawn


def test_a_thousand_offloaded_spans_share_one_file(monkeypatch):
    opened, open_file = [], disk.open_scratch_file
    monkeypatch.setattr(disk, "open_scratch_file", lambda *given: opened.append(open_file(*given)) or opened[-1])
    index = index_of(shared_model("llama", num_hidden_layers=1), tier_budget=TierBudget(0))
    span = index.root
    for _ in range(1100):
        span = index.read(np.array([5], np.int32), span)
    assert index.prefix_of(np.full(2000, 5, np.int32)) is span
    index.tree.close()
    assert [file.closed for file in opened] == [True]


@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(0, 2), min_size=1, max_size=6), st.lists(st.integers(0, 2), min_size=1, max_size=3)
        ),
        min_size=1,
        max_size=8,
    )
)
def test_branches_hold_exactly_the_calls_that_were_added(calls):
    branches = Branches()
    for prompt, response in calls:
        branches.add(np.array(prompt, np.int32), response)
    branches = Branches.from_record(branches.as_record())
    found = []
    for number, branch in enumerate(branches):
        found += [branches.sequence(number)[: branch.at + at + 1].tolist() for at in np.flatnonzero(branch.trained)]
    wanted = [prompt + response[: at + 1] for prompt, response in calls for at in range(len(response))]
    assert sorted(found) == sorted(wanted)
