"""Selects the top-k keys of each query from all pages, a tile of scores at a time, for sparse attention."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from longstraw.attention.selected.kernel import NO_KEY
from longstraw.attention.selected.select import IndexKernel, index_kernel
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.specs.arithmetic import block_ends
from longstraw.specs.tiles import FLOATS_PER_FUSED_SCORE, INDEX_SCORES_PER_TILE
from longstraw.state.memory import Past, own_positions
from longstraw.state.pages import positions_tensor

_LAST_POSITION = 2**32 - 1  # also the mask of a priority's low bits
UNSEEN = -(2**63)  # the priority of a key that the query does not see


def select_keys(q: Tensor, weights: Tensor, own_keys: Tensor, past: Past, count: int, stride: int = 1) -> Tensor:
    """Find each query's `count` best keys on all ranks, and return the local indices of those that this rank holds.

    The result is `[batch, tokens of all ranks, at most count]`, padded with NO_KEY. `q` is `[batch, tokens, heads,
    width]` and `own_keys` is what `Memory.keep` returned. A key's score is the sum over heads of
    `weights * relu(q . key)`. Of keys that tie the earliest wins, so chunks, pages and ranks change nothing.
    """
    own = block_ends(own_positions(past, q.size(1)), stride)
    best = _best_on_this_rank(q, weights, own_keys, own, past, count)
    if not past.share.is_alone:
        best = _best_of_all_ranks(best, past.share)
    return local_indices(positions_of_keys(best), past, own)


def select_positions(q: Tensor, weights: Tensor, own_keys: Tensor, past: Past, count: int, stride: int) -> Tensor:
    """Select as `select_keys` does, but return the positions of all the selected keys, on every rank."""
    shard, own = past.share, block_ends(own_positions(past, q.size(1)), stride)
    best = _best_on_this_rank(q, weights, own_keys, own, past, count)
    if not shard.is_alone:
        best = shard.whole(_best_for_own_queries(best, shard), 1)
    return positions_of_keys(best).int()


def local_indices(positions: Tensor, past: Past, own: range) -> Tensor:
    """Return where this rank has the keys at these positions, or NO_KEY. `own` are those of its new keys."""
    if past.share.is_alone:
        return (positions // own.step).int()  # which leaves NO_KEY as it is
    runs = [run for page in past.pages() for run in page.runs]
    held = positions_tensor([*runs, own, range(_LAST_POSITION, _LAST_POSITION + 1)], positions.device)
    indices = torch.searchsorted(held, positions.long())
    return indices.masked_fill_(held[indices] != positions, NO_KEY).int()


def _best_on_this_rank(q: Tensor, weights: Tensor, own_keys: Tensor, own: range, past: Past, count: int) -> Tensor:
    """Return the priorities of the best keys that this rank holds, for the queries of all ranks."""
    kernel = index_kernel(q)
    q, weights = past.share.whole(q, 1), past.share.whole(weights, 1)
    batch, tokens = q.shape[:2]
    best = torch.full((batch, tokens, count), UNSEEN, device=q.device)
    query_positions = torch.arange(past.start, past.start + tokens, device=q.device).unsqueeze(1)
    for runs, keys in _keys_by_page(own_keys, own, past):
        keys = keys if kernel.is_fused else keys.float()  # once, for all tiles
        positions = positions_tensor(runs, q.device)
        queries_per_tile = max(1, scores_per_tile(kernel, q) // (batch * keys.size(1)))
        for first in range(0, tokens, queries_per_tile):
            rows = slice(first, first + queries_per_tile)
            priorities = priorities_of(kernel.scores(q[:, rows], weights[:, rows], keys), positions)
            if runs[-1].stop > past.start:  # only the new tokens' keys can come after a query
                priorities.masked_fill_(positions > query_positions[rows], UNSEEN)
            best[:, rows] = torch.cat([best[:, rows], priorities], dim=2).topk(count, sorted=False).values
    return best


def scores_per_tile(kernel: IndexKernel, q: Tensor) -> int:
    """Return how many pairs of a query and a key are scored at once."""
    return INDEX_SCORES_PER_TILE[q.is_cuda] // (FLOATS_PER_FUSED_SCORE if kernel.is_fused else q.size(-2))


def _best_of_all_ranks(best: Tensor, shard: SequenceShard) -> Tensor:
    """Return those of this rank's `best` priorities that are also among the best of all ranks.

    No two keys have the same priority, so one threshold for each query keeps exactly the right number.
    """
    threshold = shard.whole(_best_for_own_queries(best, shard).amin(2, keepdim=True), 1)
    best = best.masked_fill(best < threshold, UNSEEN)
    if best.is_cuda:  # a narrower selection is not worth a wait for the device
        return best
    most_kept = int((best != UNSEEN).sum(2).max())
    return best.topk(max(1, most_kept), sorted=False).values


def _best_for_own_queries(best: Tensor, shard: SequenceShard) -> Tensor:
    """Return the best of all ranks' priorities, for this rank's queries."""
    return shard.parts(best, 1).movedim(0, 2).flatten(2).topk(best.size(2), sorted=False).values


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


def positions_of_keys(priorities: Tensor) -> Tensor:
    """Return the position of each priority's key, or NO_KEY for one that is unseen."""
    return torch.where(priorities == UNSEEN, NO_KEY, _LAST_POSITION - (priorities & _LAST_POSITION))
