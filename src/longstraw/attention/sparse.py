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
    """`q` is `[batch, heads, tokens, width]`; the result is `[batch, tokens, heads, width]`.

    `latents` is what `Memory.keep` returned, and `selection` is from `select_keys`. The backward pass gathers
    again, and adds the pages' gradient to their gradient pages.
    """
    return _SparseAttention.apply(q.transpose(1, 2).contiguous(), latents, selection, past, scale)


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, latents: Tensor, selection: Tensor, past: Past, scale: float) -> Tensor:
        queries, dtype = past.share.whole(q, 1), accumulation_dtype(q.dtype)
        out, lse = torch.zeros_like(queries), queries.new_full(queries.shape[:3], -torch.inf, dtype=dtype)
        for rows, _, keys, scores in _tiles(queries, latents, None, selection, past, scale):
            lse.flatten(0, 1)[rows] = own_lse = scores.logsumexp(-1)
            out.flatten(0, 1)[rows] = _softmax(scores, own_lse) @ keys
        out, lse = merge_ranks(past.share, out, lse, 1, q.dtype)
        ctx.save_for_backward(q, latents, selection, out := out.to(q.dtype), lse)
        ctx.past, ctx.scale = past, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, latents, selection, out, lse = ctx.saved_tensors
        dtype, share = lse.dtype, ctx.past.share
        means = (grad.to(dtype) * out).sum(-1, keepdim=True)  # of the gradient of a query's softmax weights
        q, grad, means, lse = (share.whole(tensor, 1) for tensor in (q, grad, means, lse))
        dq, dlatents = torch.zeros_like(q), latents.new_zeros(latents.shape, dtype=dtype)
        grad, means, lse = (tensor.flatten(0, 1) for tensor in (grad, means, lse))
        with torch.autocast(q.device.type, enabled=False):
            for rows, gather, keys, scores in _tiles(q, latents, dlatents, selection, ctx.past, ctx.scale):
                dout, weights = grad[rows].to(dtype), _softmax(scores, lse[rows])
                dscores = (dout @ keys.mT).sub_(means[rows]).mul_(weights).mul_(ctx.scale)
                dq.flatten(0, 1)[rows] = dscores @ keys
                if ctx.needs_input_grad[1]:  # pages depend on the trained weights exactly when own latents do
                    gather.add_gradient((weights.mT @ dout).baddbmm_(dscores.mT, q.flatten(0, 1)[rows].to(dtype)))
        return share.summed(dq, 1), dlatents, None, None, None


def _softmax(scores: Tensor, lse: Tensor) -> Tensor:
    """All 0 for a query with no key on this rank."""
    return scores.sub_(lse.unsqueeze(-1).clamp(min=torch.finfo(lse.dtype).min)).exp_()


class _Gather:
    """The latents at some places. Each distinct one is fetched once, from the pages that hold any."""

    def __init__(self, places: Tensor, pages: list[Page]) -> None:
        self._distinct, self._indices = places.unique(return_inverse=True)
        stops = places.new_tensor([page.local_range.stop for page in pages])
        ends = torch.searchsorted(self._distinct, stops).tolist()
        shares = zip(pages, [0, *ends], ends, strict=False)
        self._shares = [(page, slice(first, end)) for page, first, end in shares if first < end]

    def latents(self) -> Tensor:
        table = torch.cat([page.gather(self._tokens(page, share))[0][0, 0] for page, share in self._shares])
        return torch.embedding(table.to(accumulation_dtype(table.dtype)), self._indices)

    def add_gradient(self, gradient: Tensor) -> None:
        table = gradient.new_zeros(len(self._distinct), gradient.size(-1))
        table.index_add_(0, self._indices.flatten(), gradient.flatten(0, 1))
        for page, share in self._shares:
            page.add_gradient(self._tokens(page, share), table[None, None, share])

    def _tokens(self, page: Page, share: slice) -> Tensor:
        return self._distinct[share] - page.local_range.start


def _tiles(
    q: Tensor, latents: Tensor, dlatents: Tensor | None, selection: Tensor, past: Past, scale: float
) -> Iterator[tuple[slice, _Gather, Tensor, Tensor]]:
    """For each tile of queries: its rows, their gather, its `[rows, keys, width]`, and their scores."""
    batch, tokens, _, width = q.shape
    pages, own_tokens = list(past.pages()), latents.size(2)
    own_start = pages[-1].local_range.stop if pages else 0
    if not own_start + own_tokens:
        return
    # The rows' own latents, laid end to end, make one more page.
    own_gradient = () if dlatents is None else (dlatents.view(1, 1, -1, width),)
    pages.append(OwnPage(own_start, (latents.reshape(1, 1, -1, width),), own_gradient))

    selection, q = selection.flatten(0, 1), q.flatten(0, 1)
    shifts = torch.arange(batch, device=q.device).repeat_interleave(tokens).unsqueeze(1) * own_tokens
    height = max(1, GATHERED_PER_TILE[q.is_cuda] // (selection.size(1) * width))
    for first in range(0, len(q), height):
        rows = slice(first, first + height)
        chosen = selection[rows].long()
        gather = _Gather(torch.where(chosen < own_start, chosen.clamp(min=0), chosen + shifts[rows]), pages)
        keys = gather.latents()
        scores = (q[rows].to(keys.dtype) @ keys.mT).mul_(scale)
        yield rows, gather, keys, scores.masked_fill_(chosen.unsqueeze(1) == NO_KEY, -torch.inf)
