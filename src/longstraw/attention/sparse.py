"""Attention of each query over its own selection of latents, which are gathered from the pages.

A latent is both key and value, for all heads. The work depends on the size of the selection alone.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longstraw.attention.topk import NO_KEY
from longstraw.plan.tiles import GATHERED_PER_TILE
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
        out = torch.empty_like(q)
        for rows, _, keys, weights in _tiles(q, latents, None, selection, past, scale):
            out.flatten(0, 1)[rows] = weights @ keys
        ctx.save_for_backward(q, latents, selection)
        ctx.past, ctx.scale = past, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, latents, selection = ctx.saved_tensors
        dtype = accumulation_dtype(q.dtype)
        dq, dlatents = torch.empty_like(q), latents.new_zeros(latents.shape, dtype=dtype)
        grad = grad.flatten(0, 1)
        with torch.autocast(q.device.type, enabled=False):
            for rows, gather, keys, weights in _tiles(q, latents, dlatents, selection, ctx.past, ctx.scale):
                dout = grad[rows].to(dtype)
                dweights = dout @ keys.mT
                dscores = (dweights - (dweights * weights).sum(-1, keepdim=True)).mul_(weights).mul_(ctx.scale)
                dq.flatten(0, 1)[rows] = dscores @ keys
                if ctx.needs_input_grad[1]:  # pages depend on the trained weights exactly when own latents do
                    gather.add_gradient((weights.mT @ dout).baddbmm_(dscores.mT, q.flatten(0, 1)[rows].to(dtype)))
        return dq, dlatents, None, None, None


class _Gather:
    """The latents at some positions. Each distinct one is fetched once, from the pages that hold any."""

    def __init__(self, positions: Tensor, pages: list[Page]) -> None:
        self._distinct, self._places = positions.unique(return_inverse=True)
        stops = positions.new_tensor([page.positions.stop for page in pages])
        ends = torch.searchsorted(self._distinct, stops).tolist()
        shares = zip(pages, [0, *ends], ends, strict=False)
        self._shares = [(page, slice(first, end)) for page, first, end in shares if first < end]

    def latents(self) -> Tensor:
        table = torch.cat([page.gather(self._tokens(page, share))[0][0, 0] for page, share in self._shares])
        return torch.embedding(table.to(accumulation_dtype(table.dtype)), self._places)

    def add_gradient(self, gradient: Tensor) -> None:
        table = gradient.new_zeros(len(self._distinct), gradient.size(-1))
        table.index_add_(0, self._places.flatten(), gradient.flatten(0, 1))
        for page, share in self._shares:
            page.add_gradient(self._tokens(page, share), table[None, None, share])

    def _tokens(self, page: Page, share: slice) -> Tensor:
        return self._distinct[share] - page.positions.start


def _tiles(
    q: Tensor, latents: Tensor, dlatents: Tensor | None, selection: Tensor, past: Past, scale: float
) -> Iterator[tuple[slice, _Gather, Tensor, Tensor]]:
    """For each tile of queries: its rows, their gather, its `[rows, keys, width]`, and the softmax over those."""
    batch, tokens, _, width = q.shape
    own_tokens = latents.size(2)
    own_start = past.start + tokens - own_tokens
    # The rows' own latents, laid end to end, make one more page.
    own_gradient = () if dlatents is None else (dlatents.view(1, 1, -1, width),)
    pages: list[Page] = [*past.pages(), OwnPage(own_start, (latents.reshape(1, 1, -1, width),), own_gradient)]

    selection, q = selection.flatten(0, 1), q.flatten(0, 1)
    shifts = torch.arange(batch, device=q.device).repeat_interleave(tokens).unsqueeze(1) * own_tokens
    height = max(1, GATHERED_PER_TILE[q.is_cuda] // (selection.size(1) * width))
    for first in range(0, len(q), height):
        rows = slice(first, first + height)
        chosen = selection[rows].long()
        gather = _Gather(torch.where(chosen < own_start, chosen.clamp(min=0), chosen + shifts[rows]), pages)
        keys = gather.latents()
        scores = (q[rows].to(keys.dtype) @ keys.mT).mul_(scale)
        yield rows, gather, keys, scores.masked_fill_(chosen.unsqueeze(1) == NO_KEY, -torch.inf).softmax(-1)
