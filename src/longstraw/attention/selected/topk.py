"""Selects the top-k keys of each query from all pages, a tile of scores at a time, for sparse attention."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from longstraw.attention.selected.kernel import NO_KEY
from longstraw.attention.selected.select import IndexKernel, index_kernel
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.specs.tiles import FLOATS_PER_FUSED_SCORE, INDEX_SCORES_PER_TILE
from longstraw.state.memory import Past, new_and_kept

_LAST_POSITION = 2**32 - 1  # also the mask of a priority's low bits
UNSEEN = -(2**63)  # the priority of a key that the query does not see


def select_keys(q: Tensor, weights: Tensor, own_keys: Tensor, past: Past, count: int) -> Tensor:
    """Find each query's `count` best keys on all ranks, and return the local indices of those that this rank holds.

    The result is `[batch, tokens of all ranks, at most count]`, padded with NO_KEY. `q` is `[batch, tokens, heads,
    width]` and `own_keys` is what `Memory.keep` returned. A key's score is the sum over heads of
    `weights * relu(q . key)`. Of keys that tie the earliest wins, so chunks, pages and ranks change nothing.
    """
    shard = past.share
    new, kept = new_and_kept(past, q.size(1), own_keys.size(2))
    kernel = index_kernel(q)
    q, weights = shard.whole(q, 1), shard.whole(weights, 1)
    batch = len(q)
    local_positions = [q.new_empty(0, dtype=torch.long)]  # the position of each local index, on several ranks
    best = torch.full((batch, len(new), count), UNSEEN, device=q.device)  # the priorities of the best keys so far
    query_positions = torch.arange(new.start, new.stop, device=q.device).unsqueeze(1)
    for runs, keys in _keys_by_page(own_keys, kept, past):
        keys = keys if kernel.is_fused else keys.float()  # once, for all tiles
        positions = torch.cat([torch.arange(run.start, run.stop, device=q.device) for run in runs])
        if not shard.is_alone:
            local_positions.append(positions)
        queries_per_tile = max(1, scores_per_tile(kernel, q) // (batch * keys.size(1)))
        for first in range(0, len(new), queries_per_tile):
            rows = slice(first, first + queries_per_tile)
            priorities = priorities_of(kernel.scores(q[:, rows], weights[:, rows], keys), positions)
            if runs[-1].stop > new.start:  # only the new tokens' keys can come after a query
                priorities.masked_fill_(positions > query_positions[rows], UNSEEN)
            best[:, rows] = torch.cat([best[:, rows], priorities], dim=2).topk(count, sorted=False).values
    if shard.is_alone:
        indices = _position_of(best)
    else:
        best = _best_of_all_ranks(best, shard)
        positions = _position_of(best)
        indices = torch.searchsorted(torch.cat(local_positions), positions)
    return torch.where(best == UNSEEN, NO_KEY, indices).int()


def scores_per_tile(kernel: IndexKernel, q: Tensor) -> int:
    """Return how many pairs of a query and a key are scored at once."""
    return INDEX_SCORES_PER_TILE[q.is_cuda] // (FLOATS_PER_FUSED_SCORE if kernel.is_fused else q.size(-2))


def _best_of_all_ranks(best: Tensor, shard: SequenceShard) -> Tensor:
    """Return those of this rank's `best` priorities that are also among the best of all ranks.

    No two keys have the same priority, so one threshold for each query keeps exactly the right number.
    """
    candidates = shard.parts(best, 1).movedim(0, 2).flatten(2)
    threshold = shard.whole(candidates.topk(best.size(2), sorted=False).values.amin(2, keepdim=True), 1)
    best = best.masked_fill(best < threshold, UNSEEN)
    if best.is_cuda:  # a narrower selection is not worth a wait for the device
        return best
    most_kept = int((best != UNSEEN).sum(2).max())
    return best.topk(max(1, most_kept), sorted=False).values


def _keys_by_page(own_keys: Tensor, kept: range, past: Past) -> Iterator[tuple[Sequence[range], Tensor]]:
    """Yield the positions and the keys of each page, and then those of the tokens that are in no page."""
    for page in past.pages():
        yield page.runs, page.tensors[0].squeeze(1)
    if kept:
        yield [kept], own_keys.squeeze(1)


def priorities_of(scores: Tensor, positions: Tensor) -> Tensor:
    """Return integers that sort by score and then by earliest position: the score's bits above the position's."""
    bits = scores.add_(0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    bits ^= (bits >> 31) & 0x7FFFFFFF  # negative floats sort backwards as integers
    return bits.long().bitwise_left_shift_(32).bitwise_or_(_LAST_POSITION - positions)


def _position_of(priorities: Tensor) -> Tensor:
    return _LAST_POSITION - (priorities & _LAST_POSITION)
