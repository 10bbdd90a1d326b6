"""The reference kernel of sparse attention, which gathers a tile's latents and multiplies in fp32 or wider."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from longstraw.attention.kernel import Attended
from longstraw.attention.selected.kernel import NO_KEY, SparseBackward
from longstraw.specs.tiles import GATHERED_PER_TILE
from longstraw.state.pages import OwnPage, Page, accumulation_dtype


class Gathered:
    def attend(self, q: Tensor, selection: Tensor, pages: Sequence[Page], value_width: int, scale: float) -> Attended:
        out = q.new_zeros(*q.shape[:3], value_width)
        lse = q.new_full(q.shape[:3], -torch.inf, dtype=accumulation_dtype(q.dtype))
        for rows, _, keys, scores in _tiles(q, selection, pages, scale):
            tile_lse = scores.logsumexp(-1)
            lse.flatten(0, 1)[rows] = tile_lse
            out.flatten(0, 1)[rows] = _softmax(scores, tile_lse) @ keys[..., :value_width]
        return out, lse

    def backward(self, queries: SparseBackward, selection: Tensor, pages: Sequence[Page], scale: float) -> Tensor:
        grad, q, expected, lse = (t.flatten(0, 1) for t in (queries.grad, queries.q, queries.expected, queries.lse))
        values = slice(grad.size(2))
        dq = torch.zeros_like(q)
        for rows, gather, keys, scores in _tiles(queries.q, selection, pages, scale):
            dout = grad[rows].to(lse.dtype)
            weights = _softmax(scores, lse[rows])
            dscores = (dout @ keys[..., values].mT).sub_(expected[rows].unsqueeze(2)).mul_(weights).mul_(scale)
            dq[rows] = dscores @ keys
            if queries.keys_need_gradient:  # a latent's gradient is the sum of its gradient as a key and as a value
                dkeys = dscores.mT @ q[rows].to(lse.dtype)
                dkeys[..., values] += weights.mT @ dout
                gather.add_gradient(dkeys)
        return dq.view_as(queries.q)


def _softmax(scores: Tensor, lse: Tensor) -> Tensor:
    """Turn `scores` into softmax weights in place. They are all 0 for a query that has no key on this rank."""
    return scores.sub_(lse.unsqueeze(-1).clamp(min=torch.finfo(lse.dtype).min)).exp_()


class _Gather:
    """Gathers the latents at some local indices. Each distinct one is fetched once, from the pages that hold any."""

    def __init__(self, local_indices: Tensor, pages: Sequence[Page]) -> None:
        self._distinct, self._inverse = local_indices.unique(return_inverse=True)
        page_stops = local_indices.new_tensor([page.local_range.stop for page in pages])
        self._parts: list[tuple[Page, slice]] = []  # each page, with the run of `_distinct` that it holds
        start = 0
        for page, stop in zip(pages, torch.searchsorted(self._distinct, page_stops).tolist(), strict=True):
            if start < stop:
                self._parts.append((page, slice(start, stop)))
            start = stop

    def latents(self) -> Tensor:
        """Return the latent of each local index, in fp32 or wider."""
        table = torch.cat([self._fetch(page, part) for page, part in self._parts])
        return torch.embedding(table.to(accumulation_dtype(table.dtype)), self._inverse)

    def add_gradient(self, gradient: Tensor) -> None:
        """Add the gradient of what `latents` returned to the pages."""
        table = gradient.new_zeros(len(self._distinct), gradient.size(-1))
        table.index_add_(0, self._inverse.flatten(), gradient.flatten(0, 1))
        for page, part in self._parts:
            page.add_gradient(self._indices_in(page, part), table[None, None, part])

    def _fetch(self, page: Page, part: slice) -> Tensor:
        (latents,) = page.gather(self._indices_in(page, part))
        return latents[0, 0]  # a page has one row, and latents have one head

    def _indices_in(self, page: Page, part: slice) -> Tensor:
        return self._distinct[part] - page.local_range.start


def _tiles(
    q: Tensor, selection: Tensor, pages: Sequence[Page], scale: float
) -> Iterator[tuple[slice, _Gather, Tensor, Tensor]]:
    """Yield each tile of queries: its rows, their `_Gather`, the gathered `[rows, keys, width]`, and their scores.

    Rows count through the queries of all batch rows.
    """
    batch, tokens, _, width = q.shape
    *earlier, own = pages
    own_start, own_tokens = own.local_range.start, len(own.local_range)
    if own_start + own_tokens == 0:  # this rank holds no keys
        return
    # The batch rows' own latents, laid end to end, make one page.
    own_gradients = tuple(gradient.view(1, 1, -1, width) for gradient in own.device_gradients())
    pages = [*earlier, OwnPage(own_start, (own.tensors[0].reshape(1, 1, -1, width),), own_gradients)]

    selection = selection.flatten(0, 1)
    q = q.flatten(0, 1)
    # For each query, how far into that page its own batch row begins.
    row_offsets = torch.arange(batch, device=q.device).repeat_interleave(tokens).unsqueeze(1) * own_tokens
    queries_per_tile = max(1, GATHERED_PER_TILE[q.is_cuda] // (selection.size(1) * width))
    for first in range(0, len(q), queries_per_tile):
        rows = slice(first, first + queries_per_tile)
        selected = selection[rows].long()
        # NO_KEY gathers the first latent, and its score is masked below.
        gather = _Gather(torch.where(selected < own_start, selected.clamp(min=0), selected + row_offsets[rows]), pages)
        keys = gather.latents()
        scores = (q[rows].to(keys.dtype) @ keys.mT).mul_(scale)
        yield rows, gather, keys, scores.masked_fill_(selected.unsqueeze(1) == NO_KEY, -torch.inf)
