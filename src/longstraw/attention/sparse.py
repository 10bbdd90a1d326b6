"""Attention of each query over its own selection of latents.

A latent is the key for all heads, and its first channels are the value. The work depends on the size of the selection
alone.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longstraw.attention.decode.parts import finished
from longstraw.attention.decode.sparse import DecodingSelection, find_while_decoding, sparse_decode_on_this_rank
from longstraw.attention.merge import merge_ranks
from longstraw.attention.selected.kernel import SparseBackward, SparseKernel
from longstraw.attention.selected.select import SPARSE_ATTENTION
from longstraw.attention.selected.topk import local_indices
from longstraw.kernels.registry import Case
from longstraw.state.memory import Memory, Past, own_positions
from longstraw.state.pages import OwnPage, Page, Tensors


@dataclass(frozen=True)
class SelectedPositions:
    """A selection that any layer can look up in its own pages, wherever the indexer's keys lie."""

    positions: Tensor  # [batch, tokens of all ranks, count], padded with NO_KEY


Selection = Tensor | DecodingSelection | SelectedPositions


def selected_attention(
    q: Tensor, latents: Tensor, selection: Selection, memory: Memory, scale: float, value_width: int
) -> Tensor:
    """Compute `sparse_attention` in any phase, for a selection in any of its forms."""
    if memory.decoding:
        if isinstance(selection, SelectedPositions):
            selection = find_while_decoding(selection.positions.squeeze(1), memory.decoding)
        assert isinstance(selection, DecodingSelection)
        decoded = sparse_decode_on_this_rank(q, selection, memory.decoding, scale)
        return finished(decoded, memory.share, None)[..., :value_width]
    [(_, past)] = memory.branches()  # only decoding has several
    if isinstance(selection, SelectedPositions):
        selection = local_indices(selection.positions, past, own_positions(past, q.size(2)))
    assert isinstance(selection, Tensor)
    return sparse_attention(q, latents, selection, past, scale, value_width)


def sparse_attention(
    q: Tensor, latents: Tensor, selection: Tensor, past: Past, scale: float, value_width: int | None = None
) -> Tensor:
    """Return each query's attention over the latents that `select_keys` selected for it.

    `q` is `[batch, heads, tokens, width]`, and the result is `[batch, tokens, heads, value_width]`, by default the
    whole width. `latents` is what `Memory.keep` returned. The backward pass gathers again, and adds the pages' gradient
    to their gradient pages.
    """
    q = q.transpose(1, 2).contiguous()
    return _SparseAttention.apply(q, latents, selection, past, scale, value_width or q.size(3))


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, latents: Tensor, selection: Tensor, past: Past, scale: float, value_width: int
    ) -> Tensor:
        kernel = sparse_kernel(q, value_width)
        out, lse = kernel.attend(past.share.whole(q, 1), selection, pages_with_own(past, latents), value_width, scale)
        out, lse = merge_ranks(past.share, out, lse, 1, q.dtype)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, latents, selection, out, lse)
        ctx.kernel = kernel
        ctx.past = past
        ctx.scale = scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, latents, selection, out, lse = ctx.saved_tensors
        shard = ctx.past.share
        # With P = exp(S - lse): dS = P * (dP - sum_j P_j dP_j), and that sum over all keys is grad . out.
        expected = (grad.to(lse.dtype) * out).sum(-1)
        grad, q, expected, lse = (shard.whole(tensor, 1).contiguous() for tensor in (grad, q, expected, lse))
        dlatents = latents.new_zeros(latents.shape, dtype=lse.dtype)
        # Pages depend on the trained weights exactly when this layer's own latents do.
        queries = SparseBackward(grad, q, expected, lse, keys_need_gradient=ctx.needs_input_grad[1])
        with torch.autocast(q.device.type, enabled=False):
            dq = ctx.kernel.backward(queries, selection, pages_with_own(ctx.past, latents, (dlatents,)), ctx.scale)
        return shard.summed(dq, 1), dlatents, None, None, None, None


def sparse_kernel(q: Tensor, value_width: int) -> SparseKernel:
    """Return the kernel for `[batch, tokens, heads, width]` queries like these."""
    return SPARSE_ATTENTION.choose(Case(q.device, q.dtype, q.size(3), value_width, q.size(2), is_latent=True))


def pages_with_own(past: Past, latents: Tensor, own_gradients: Tensors = ()) -> list[Page]:
    """Return the earlier tokens' pages, and then the new tokens' own, which has a row for each batch row."""
    pages = list(past.pages())
    own_start = pages[-1].local_range.stop if pages else 0
    return [*pages, OwnPage(own_start, (latents,), own_gradients)]
