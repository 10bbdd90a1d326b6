"""Choosing each query's best keys from all pages, a tile of scores at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from longstraw.parallel.context_parallel import SequenceShard
from longstraw.specs.tiles import INDEX_SCORES_PER_TILE
from longstraw.state.memory import Past, new_and_kept

NO_KEY = -1

_LAST_POSITION = 2**32 - 1
_UNSEEN = -(2**63)


def select_keys(q: Tensor, weights: Tensor, own_keys: Tensor, past: Past, count: int) -> Tensor:
    """Of the `count` best keys that each query sees on all ranks, the places of those that are on this one.

    The result is `[batch, tokens of all ranks, at most count]`, padded with NO_KEY. `q` is `[batch, tokens, heads,
    width]` and `own_keys` is what `Memory.keep` returned. A key's score is the sum over heads of
    `weights * relu(q . key)`. Of keys that tie the earliest wins, so chunks, pages and ranks change nothing.
    """
    share, (new, kept) = past.share, new_and_kept(past, q.size(1), own_keys.size(2))
    q, weights = share.whole(q, 1).float(), share.whole(weights, 1).float().unsqueeze(2)
    batch, held = q.size(0), [q.new_empty(0, dtype=torch.long)]
    best = torch.full((batch, len(new), count), _UNSEEN, device=q.device)
    query_positions = torch.arange(new.start, new.stop, device=q.device).unsqueeze(1)
    for runs, keys in _keys_by_page(own_keys, kept, past):
        keys = keys.float().mT  # [1 or batch, width, keys]
        positions = torch.cat([torch.arange(run.start, run.stop, device=q.device) for run in runs])
        held += [] if share.is_alone else [positions]
        height = max(1, INDEX_SCORES_PER_TILE[q.is_cuda] // (batch * q.size(2) * keys.size(2)))
        for first in range(0, len(new), height):
            rows = slice(first, first + height)
            by_head = (q[:, rows].flatten(1, 2) @ keys).relu_().unflatten(1, (-1, q.size(2)))
            ranks = _ranks((weights[:, rows] @ by_head).squeeze(2), positions)
            if runs[-1].stop > new.start:
                ranks.masked_fill_(positions > query_positions[rows], _UNSEEN)
            best[:, rows] = torch.cat([best[:, rows], ranks], dim=2).topk(count, sorted=False).values
    best = best if share.is_alone else _best_of_all(best, share)
    positions = _LAST_POSITION - (best & _LAST_POSITION)
    places = positions if share.is_alone else torch.searchsorted(torch.cat(held), positions)
    return torch.where(best == _UNSEEN, NO_KEY, places).int()


def _best_of_all(best: Tensor, share: SequenceShard) -> Tensor:
    """Those of this rank's that reach the worst of the best on all ranks. No two keys are equally good."""
    candidates = share.parts(best, 1).movedim(0, 2).flatten(2)
    worst = share.whole(candidates.topk(best.size(2), sorted=False).values.amin(2, keepdim=True), 1)
    best = best.masked_fill(best < worst, _UNSEEN)
    return best.topk(max(1, int((best != _UNSEEN).sum(2).max())), sorted=False).values


def _keys_by_page(own_keys: Tensor, kept: range, past: Past) -> Iterator[tuple[Sequence[range], Tensor]]:
    yield from ((page.runs, page.tensors[0].squeeze(1)) for page in past.pages())
    if kept:
        yield [kept], own_keys.squeeze(1)


def _ranks(scores: Tensor, positions: Tensor) -> Tensor:
    """Integers that sort by score and then by earliest position: the score's bits above the position's."""
    bits = scores.add_(0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    bits ^= (bits >> 31) & 0x7FFFFFFF  # negative floats sort backwards as integers
    return bits.long().bitwise_left_shift_(32).bitwise_or_(_LAST_POSITION - positions)
