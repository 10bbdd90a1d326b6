"""Random trees of calls, played through the engine, and what plain autograd makes of them."""

import numpy as np
import torch

from longstraw.data.episode import Branches
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.episodes.index import SpanIndex
from longstraw.engine.episodes.replay import EpisodeReplay
from longstraw.engine.episodes.sampler import Call, CallSampler
from longstraw.engine.span import no_progress
from longstraw.engine.tree import PromptTree
from longstraw.engine.tree_settings import TreeSettings
from longstraw.engine.verify.admission import attach
from tests.tiny import VOCAB, stock_logprobs, take_gradient

KINDS = ["llama", "qwen3_5_text", "glm_moe_dsa"]
HISTORIES = {
    "appended": ("append",),
    "rewritten": ("append", "rewrite"),
    "branched": ("append", "rewrite", "fork", "repeat"),
}


def some_ids(rng, count):
    return np.array([rng.randrange(2, VOCAB) for _ in range(count)], np.int32)


def index_of(model, keeps_gradient=True, replay_tokens=16, kept_tokens=0, **changes):
    tree = PromptTree(attach(model), TreeSettings(8, 16, replay_tokens, holds_episodes=True, **changes))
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


def weighted(numbers, logprobs):
    return logprobs @ torch.as_tensor(numbers, device=logprobs.device).float().cos()


def engine_gradient(model, index, episodes):
    EpisodeReplay(index, 1.0, most_tails=3).backward(
        episodes, lambda numbers, scored: weighted(numbers, scored.logprobs), no_progress, kept=(), seed=0
    )
    assert index.spans == [index.root]
    return take_gradient(model)
