"""Pairs as they are replayed: by the prompt that they share, in blocks that each fit in one graph."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from longstraw.data.supervised.pairs import Pair
from longstraw.data.tokens import Ids
from longstraw.engine.logprobs import in_blocks, score_logits
from longstraw.engine.prompt import Prompt, replay_through
from longstraw.engine.replay import padded, plan_blocks
from longstraw.models.attach import AttachedModel
from longstraw.specs.sizes import LEAST_SHARED_TOKENS, Sizes


@dataclass(frozen=True)
class Completion:
    """Tokens that follow a shared prompt. The first `unscored` are the rest of their own."""

    ids: Tensor
    unscored: int


@dataclass(frozen=True)
class SharedPrompt:
    ids: Ids
    pairs: list[tuple[Completion, Completion]]

    @property
    def longest(self) -> int:
        """The tokens of the prompt with its longest completion."""
        return len(self.ids) + max(len(side.ids) for pair in self.pairs for side in pair)

    def blocks(self, sizes: Sizes) -> list[list[Completion]]:
        """Return the completions of whole pairs, the chosen before the rejected. A lone pair may need two graphs."""
        lengths = [max(len(side.ids) for side in pair) for pair in self.pairs]
        blocks = plan_blocks(lengths, sizes.replay_tokens // 2, sizes.replay_batch_size // 2)
        return [[side for index in block for side in self.pairs[index]] for block in blocks]


def by_shared_prompt(pairs: Sequence[Pair], sizes: Sizes, rope_length_for: Callable[[int], int]) -> list[SharedPrompt]:
    """Group the pairs. A prompt that is too short to repay passes of its own shares only its first token.

    Pairs whose lengths give them other rotary frequencies share nothing.
    """
    groups: dict[tuple[bytes, int], list[tuple[Completion, Completion]]] = defaultdict(list)
    for pair in pairs:
        shared = len(pair.prompt) if len(pair.prompt) > LEAST_SHARED_TOKENS[sizes.on_gpu] else 1
        rest = pair.prompt[shared:]
        chosen, rejected = (torch.from_numpy(np.concatenate([rest, ids])) for ids in (pair.chosen, pair.rejected))
        key = pair.prompt[:shared].astype(np.int32).tobytes(), rope_length_for(shared + max(len(chosen), len(rejected)))
        groups[key].append((Completion(chosen, len(rest)), Completion(rejected, len(rest))))
    return [SharedPrompt(np.frombuffer(ids, np.int32).copy(), own) for (ids, _), own in groups.items()]


def fits_one_graph(block: Sequence[Completion], sizes: Sizes) -> bool:
    longest = max(len(completion.ids) for completion in block)
    return len(block) <= sizes.replay_batch_size and len(block) * longest <= sizes.replay_tokens


def score(prompt: Prompt, completions: Sequence[Completion]) -> Tensor:
    """Replay completions. The result has a row for each, whose columns are the fields of `PairScores`."""
    responses = [completion.ids for completion in completions]
    targets, _ = padded(responses, torch.device("cpu"))

    def head(model: AttachedModel, hidden: Tensor, places: Tensor) -> Tensor:
        def of_block(hidden: Tensor, wanted: Tensor) -> Tensor:
            logits = model.logits(hidden)
            logprobs, entropy, _ = score_logits(logits, wanted, temperature=1)
            statistics = logits.detach().mean(1), logits.argmax(1) == wanted, torch.ones_like(wanted)
            return torch.stack([logprobs, entropy, *(each.to(logprobs.dtype) for each in statistics)], 1)

        return in_blocks(model, of_block, hidden, targets.to(places.device).flatten()[places])

    by_token = replay_through(head, prompt, responses)
    return torch.stack([row[each.unscored :].sum(0) for row, each in zip(by_token, completions, strict=True)])
