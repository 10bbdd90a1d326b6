"""What a step's metrics and samples say about episodes."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from longstraw.data.episode import Episode
from longstraw.engine.prefixes import PrefixTrie


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float | None]:
    if not episodes:
        return {}
    calls = sum(episode.tool_calls for episode in episodes)
    return {
        "episodes/turns": fmean(episode.turns for episode in episodes),
        "episodes/branches": fmean(len(episode.branches) for episode in episodes),
        "episodes/overflow_ratio": fmean(episode.overflowed for episode in episodes),
        "episodes/failure_ratio": fmean(episode.failure is not None for episode in episodes),
        "tools/call_frequency": calls / len(episodes),
        "tools/failure_frequency": sum(episode.tool_failures for episode in episodes) / max(1, calls),
        "tools/cut_frequency": sum(episode.cut_results for episode in episodes) / max(1, calls),
        "tokens/distinct": _distinct_tokens(episodes),
    }


def _distinct_tokens(episodes: Sequence[Episode]) -> int:
    """Count the tokens of all calls' prompts and responses, with every shared prefix counted once."""
    trie = PrefixTrie(least_shared=1)
    for episode in episodes:
        for number in range(len(episode.branches)):
            trie.add(np.append(episode.branches.sequence(number), np.int32(0)))  # a trie leaves out the last token
    return trie.tokens
