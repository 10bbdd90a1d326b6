"""Attention from plain matrix products, a tile of queries at a time, for where no fused kernel applies."""

from collections.abc import Iterator

import torch
from torch import Tensor

from longstraw.attention.kernel import Gradients, repeat_heads, sum_heads
from longstraw.specs.tiles import UNFUSED_SCORES_PER_TILE
from longstraw.state.pages import accumulation_dtype


class Tiled:
    """The reference kernel, which computes in fp32 or wider.

    Keys come a page at a time, so tiling the queries is enough to bound the memory that the scores take.
    """

    def __init__(self, scores_per_tile: int = UNFUSED_SCORES_PER_TILE, softcap: float | None = None) -> None:
        self._scores_per_tile = scores_per_tile
        self._softcap = softcap

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out = q.new_empty(*q.shape[:3], v.size(3))
        q, k, v = _widen(q, k, v)
        lse = q.new_empty(q.shape[:3])
        for rows, scores in self._tiles(q, k, causal, scale):
            lse[:, :, rows] = scores.logsumexp(-1)
            out[:, :, rows] = scores.sub_(lse[:, :, rows, None]).exp_() @ v
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Gradients:
        key_heads = k.size(1)
        q, k, v = _widen(q, k, v)
        grad = grad.to(q.dtype)
        # With P = exp(S - lse): dS = P * (dP - sum_j P_j dP_j), and that sum over all keys is grad . out.
        expected = (grad * out).sum(-1, keepdim=True)
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for rows, scores in self._tiles(q, k, causal, scale):
            slope: Tensor | float = scale  # the derivative of a score with respect to q . k
            if self._softcap:
                # The cap's slope is 1 - tanh^2. The clamp keeps it finite at masked scores, whose weight is 0.
                slope = (1 - (scores / self._softcap).square_()).clamp_(min=0).mul_(scale)
            weights = scores.sub_(lse[:, :, rows, None]).exp_()
            dv += weights.mT @ grad[:, :, rows]
            dscores = weights.mul_(grad[:, :, rows] @ v.mT - expected[:, :, rows]).mul_(slope)
            dq[:, :, rows] = dscores @ k
            dk += dscores.mT @ q[:, :, rows]
        return dq, sum_heads(dk, key_heads), sum_heads(dv, key_heads)

    def _tiles(self, q: Tensor, k: Tensor, causal: bool, scale: float) -> Iterator[tuple[slice, Tensor]]:
        """Yield each tile's queries, with their scaled, capped and masked scores."""
        queries_per_tile = max(1, self._scores_per_tile // k.shape[:3].numel())
        for first in range(0, q.size(2), queries_per_tile):
            rows = slice(first, first + queries_per_tile)
            scores = (q[:, :, rows] @ k.mT).mul_(scale)
            if self._softcap:
                scores.div_(self._softcap).tanh_().mul_(self._softcap)
            if causal:
                future = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu_(first + 1)
                scores.masked_fill_(future, -torch.inf)
            yield rows, scores


def _widen(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the inputs in fp32 or wider, with a key head for each query head."""
    dtype = accumulation_dtype(q.dtype)
    return q.to(dtype), repeat_heads(k.to(dtype), q.size(1)), repeat_heads(v.to(dtype), q.size(1))
