"""Attention of each query over its own selection of latents, which are gathered from the pages.

A latent is both key and value, for all heads. The work depends on the size of the selection alone.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longstraw.attention.merge import merge_ranks
from longstraw.attention.topk import NO_KEY
from longstraw.specs.tiles import GATHERED_PER_TILE
from longstraw.state.memory import Past
from longstraw.state.pages import OwnPage, Page, accumulation_dtype


def sparse_attention(q: Tensor, latents: Tensor, selection: Tensor, past: Past, scale: float) -> Tensor:
    """Return each query's attention over the latents that `select_keys` selected for it.

    `q` is `[batch, heads, tokens, width]`, and the result is `[batch, tokens, heads, width]`. `latents` is what
    `Memory.keep` returned. The backward pass gathers again, and adds the pages' gradient to their gradient pages.
    """
    return _SparseAttention.apply(q.transpose(1, 2).contiguous(), latents, selection, past, scale)


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, latents: Tensor, selection: Tensor, past: Past, scale: float) -> Tensor:
        all_q = past.share.whole(q, 1)
        dtype = accumulation_dtype(q.dtype)
        out = torch.zeros_like(all_q)
        lse = all_q.new_full(all_q.shape[:3], -torch.inf, dtype=dtype)
        for rows, _, keys, scores in _tiles(all_q, latents, None, selection, past, scale):
            tile_lse = scores.logsumexp(-1)
            lse.flatten(0, 1)[rows] = tile_lse
            out.flatten(0, 1)[rows] = _softmax(scores, tile_lse) @ keys
        out, lse = merge_ranks(past.share, out, lse, 1, q.dtype)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, latents, selection, out, lse)
        ctx.past = past
        ctx.scale = scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, latents, selection, out, lse = ctx.saved_tensors
        dtype = lse.dtype
        shard = ctx.past.share
        # With P = exp(S - lse): dS = P * (dP - sum_j P_j dP_j), and that sum over all keys is grad . out.
        expected = (grad.to(dtype) * out).sum(-1, keepdim=True)
        q, grad, expected, lse = (shard.whole(tensor, 1) for tensor in (q, grad, expected, lse))
        dq = torch.zeros_like(q)
        dlatents = latents.new_zeros(latents.shape, dtype=dtype)
        grad, expected, lse = (tensor.flatten(0, 1) for tensor in (grad, expected, lse))
        with torch.autocast(q.device.type, enabled=False):
            for rows, gather, keys, scores in _tiles(q, latents, dlatents, selection, ctx.past, ctx.scale):
                dout = grad[rows].to(dtype)
                weights = _softmax(scores, lse[rows])
                dscores = (dout @ keys.mT).sub_(expected[rows]).mul_(weights).mul_(ctx.scale)
                dq.flatten(0, 1)[rows] = dscores @ keys
                # Pages depend on the trained weights exactly when this layer's own latents do.
                if ctx.needs_input_grad[1]:
                    # A latent's gradient is the sum of its gradient as a value and as a key.
                    gather.add_gradient((weights.mT @ dout).baddbmm_(dscores.mT, q.flatten(0, 1)[rows].to(dtype)))
        return shard.summed(dq, 1), dlatents, None, None, None


def _softmax(scores: Tensor, lse: Tensor) -> Tensor:
    """Turn `scores` into softmax weights in place. They are all 0 for a query that has no key on this rank."""
    return scores.sub_(lse.unsqueeze(-1).clamp(min=torch.finfo(lse.dtype).min)).exp_()


class _Gather:
    """Gathers the latents at some local indices. Each distinct one is fetched once, from the pages that hold any."""

    def __init__(self, local_indices: Tensor, pages: list[Page]) -> None:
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
    q: Tensor, latents: Tensor, dlatents: Tensor | None, selection: Tensor, past: Past, scale: float
) -> Iterator[tuple[slice, _Gather, Tensor, Tensor]]:
    """Yield each tile of queries: its rows, their `_Gather`, the gathered `[rows, keys, width]`, and their scores.

    Rows count through the queries of all batch rows.
    """
    batch, tokens, _, width = q.shape
    pages = list(past.pages())
    own_start = pages[-1].local_range.stop if pages else 0
    own_tokens = latents.size(2)
    if own_start + own_tokens == 0:  # this rank holds no keys
        return
    # The batch rows' own latents, laid end to end, make one more page.
    own_gradient = () if dlatents is None else (dlatents.view(1, 1, -1, width),)
    pages.append(OwnPage(own_start, (latents.reshape(1, 1, -1, width),), own_gradient))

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
