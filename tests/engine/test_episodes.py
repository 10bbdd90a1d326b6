"""Episodes in the engine: random trees of calls, against plain autograd over each call on its own."""

import random
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longstraw.data.episode import Branches
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.episodes.index import SpanIndex
from longstraw.engine.episodes.replay import EpisodeReplay
from longstraw.engine.episodes.sampler import Call, CallSampler
from longstraw.engine.span import no_progress
from longstraw.engine.tree import PromptTree, TreeSettings
from longstraw.engine.verify.admission import attach
from longstraw.specs.placement import TierBudget
from longstraw.specs.tiles import DECODE_BLOCK
from longstraw.state.tiers import disk
from tests.tiny import VOCAB, relative_error, stock_logprobs, take_gradient, tiny_model

KINDS = ["llama", "qwen3_5_text", "glm_moe_dsa"]
HISTORIES = {
    "appended": ("append",),
    "rewritten": ("append", "rewrite"),
    "branched": ("append", "rewrite", "fork", "repeat"),
}
shared_model = cache(tiny_model)


def some_ids(rng, count):
    return np.array([rng.randrange(2, VOCAB) for _ in range(count)], np.int32)


def index_of(model, keeps_gradient=True, replay_tokens=16, kept_tokens=0, **changes):
    tree = PromptTree(attach(model), TreeSettings(8, 16, replay_tokens, shares_tiers=True, **changes))
    return SpanIndex(tree, keeps_gradient, least_shared=4, kept_tokens=kept_tokens)


def next_prompt(rng, calls, all_calls, kinds):
    """Append to the last call, cut into any earlier one and go on otherwise, or repeat another episode's prompt."""
    kind = rng.choice(kinds)
    call = calls[-1] if kind == "append" else rng.choice(all_calls if kind == "repeat" else calls)
    history = np.append(call.prompt, np.array(call.response.ids, np.int32))
    if kind == "repeat":
        return call.prompt
    if kind == "rewrite":
        history = history[: rng.randrange(len(history))]
    return np.append(history, some_ids(rng, rng.choice([1, 1, 3, 7, 23]) - (kind != "rewrite")))


def play(rng, index, episodes, turns, slots, row_tokens, kinds):
    """Return each episode's calls. They come at random times, and one episode may have several under way."""
    sampler = CallSampler(index, Sampling(9, end_tokens=tuple(range(30))), slots, row_tokens, no_progress)
    document = some_ids(rng, 27)
    openings = [np.append(document, some_ids(rng, rng.choice([0, 0, 2, 9]))) for _ in range(episodes)]
    sampler.read_openings(openings[:-1])  # the last one comes late
    ended, asked = [[] for _ in openings], [1] * episodes
    for episode, prompt in enumerate(openings):
        sampler.submit(Call(0, episode, prompt, rng.getrandbits(32), 9))
    while min(map(len, ended)) < turns:
        for call in sampler.step() if sampler.is_busy else ():
            ended[call.episode].append(call)
            if len(ended[call.episode]) == turns:
                sampler.end_episode(call.episode, trains=True)
        for episode, calls in enumerate(ended):
            may_ask = len(calls) == asked[episode] or (calls and "fork" in kinds)
            if may_ask and asked[episode] < turns and rng.random() < 0.4:
                asked[episode] += 1
                prompt = next_prompt(rng, calls, [call for each in ended for call in each], kinds)
                sampler.submit(Call(0, episode, prompt, rng.getrandbits(32), rng.randint(1, 9)))
    sampler.close()
    return ended


def as_branches(calls_by_episode):
    """Return each episode's tree, and all calls in the order of their targets."""
    episodes, in_order = [], []
    for calls in calls_by_episode:
        episodes.append(Branches())
        numbers = [episodes[-1].add(call.prompt, call.response.ids) for call in calls]
        in_order += [call for _, call in sorted(zip(numbers, calls, strict=True), key=lambda pair: pair[0])]
    return episodes, in_order


def stock(model, calls):
    logprobs = [stock_logprobs(model, torch.from_numpy(c.prompt).long(), torch.tensor(c.response.ids)) for c in calls]
    return torch.cat(logprobs)


def weighted(numbers, logprobs, _entropy=None):
    return logprobs @ torch.as_tensor(numbers).float().cos()


def engine_gradient(model, index, episodes):
    EpisodeReplay(index, 1.0, most_tails=3).backward(episodes, weighted, no_progress, kept=(), seed=0)
    assert index.spans == [index.root]
    return take_gradient(model)


@pytest.mark.parametrize("family", [*KINDS, "mistral"])
@pytest.mark.parametrize("kinds", HISTORIES.values(), ids=HISTORIES)
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(2, 12))])
def test_random_trees_have_the_gradient_of_plain_autograd(family, kinds, seed):
    model, rng = shared_model(family, lora=True), random.Random(f"{family} {kinds} {seed}")
    slots, row_tokens, replay_tokens = rng.randint(1, 4), rng.choice([3, 16, 40, 200]), rng.choice([8, 30, 200])
    ratio = rng.choice([None, None, 0.4])
    tiers = {"tier_budget": TierBudget(ratio), "sampling_bytes": rng.choice([0, 10**9])}
    tiers["attention_budget"] = rng.choice([None, TierBudget()])
    index = index_of(model, True, replay_tokens, rng.choice([0, 100]), **tiers)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(DECODE_BLOCK, False, rng.choice([3, 16]))
        episodes, calls = as_branches(play(rng, index, 3, 4, slots, row_tokens, kinds))
    wanted = stock(model, calls)
    assert [each for call in calls for each in call.response.logprobs] == pytest.approx(wanted.tolist(), abs=5e-4)
    weighted(range(len(wanted)), wanted).backward()
    gradient = take_gradient(model)

    # Once in the tree that sampling left, and once from the ids alone, as a resumed step has them.
    for each in (index, index_of(model, True, replay_tokens)):
        assert relative_error(engine_gradient(model, each, episodes), gradient) < 1e-4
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
        episodes, lambda numbers, logprobs, _: found.extend(zip(numbers, logprobs.tolist(), strict=True)), no_progress
    )
    wanted = stock(model, calls).tolist()
    assert [number for number, _ in sorted(found)] == list(range(len(wanted)))
    assert [logprob for _, logprob in sorted(found)] == pytest.approx(wanted, abs=5e-4)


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
