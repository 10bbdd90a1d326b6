"""Choosing each query's best keys from all pages, a tile of scores at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from longstraw.plan.tiles import INDEX_SCORES_PER_TILE
from longstraw.state.memory import Past

NO_KEY = -1

_LAST_POSITION = 2**32 - 1
_UNSEEN = -(2**63)


def select_keys(q: Tensor, weights: Tensor, own_keys: Tensor, past: Past, count: int) -> Tensor:
    """The positions of the `count` best keys that each query sees, `[batch, tokens, count]`, padded with NO_KEY.

    `q` is `[batch, tokens, heads, width]` and `own_keys` is what `Memory.keep` returned. A key's score is the sum
    over heads of `weights * relu(q . key)`. Of keys that tie the earliest wins, so chunks and pages change nothing.
    """
    batch, tokens = q.shape[:2]
    q, weights = q.float(), weights.float().unsqueeze(2)
    best = torch.full((batch, tokens, count), _UNSEEN, device=q.device)
    query_positions = torch.arange(past.start, past.start + tokens, device=q.device).unsqueeze(1)
    for start, keys in _key_runs(own_keys, tokens, past):
        keys = keys.float().mT  # [1 or batch, width, keys]
        positions = torch.arange(start, start + keys.size(2), device=q.device)
        height = max(1, INDEX_SCORES_PER_TILE[q.is_cuda] // (batch * q.size(2) * keys.size(2)))
        for first in range(0, tokens, height):
            rows = slice(first, first + height)
            by_head = (q[:, rows].flatten(1, 2) @ keys).relu_().unflatten(1, (-1, q.size(2)))
            ranks = _ranks((weights[:, rows] @ by_head).squeeze(2), positions)
            if start + keys.size(2) > past.start:
                ranks.masked_fill_(positions > query_positions[rows], _UNSEEN)
            best[:, rows] = torch.cat([best[:, rows], ranks], dim=2).topk(count, sorted=False).values
    return torch.where(best == _UNSEEN, NO_KEY, _LAST_POSITION - (best & _LAST_POSITION)).int()


def _key_runs(own_keys: Tensor, tokens: int, past: Past) -> Iterator[tuple[int, Tensor]]:
    yield from ((page.positions.start, page.tensors[0].squeeze(1)) for page in past.pages())
    yield past.start + tokens - own_keys.size(2), own_keys.squeeze(1)


def _ranks(scores: Tensor, positions: Tensor) -> Tensor:
    """Integers that sort by score and then by earliest position: the score's bits above the position's."""
    bits = scores.add_(0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    bits ^= (bits >> 31) & 0x7FFFFFFF  # negative floats sort backwards as integers
    return bits.long().bitwise_left_shift_(32).bitwise_or_(_LAST_POSITION - positions)
