"""Causal attention of new tokens over themselves and over the pages of the tokens before them.

Pages are visited one at a time and are never joined, masked or saved for the backward pass. Where every query
sees the same keys, batch rows and grouped heads fold into the query axis, so a page takes one kernel call.

A page holds keys and values, or one tensor that is both. On several ranks, all queries go to every rank, which attends
over the keys that it holds. Keys, values and their gradients never travel.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longstraw.attention.decode.dense import decode_attention
from longstraw.attention.kernel import Gradients, Kernel, Scoring
from longstraw.attention.merge import merge_lse, merge_ranks
from longstraw.attention.regions import Region, Shape, regions
from longstraw.attention.select import kernel_for
from longstraw.state.memory import Memory, Past, new_and_kept
from longstraw.state.pages import OwnPage, Page, accumulation_dtype


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, memory: Memory, scoring: Scoring, sinks: Tensor | None = None
) -> Tensor:
    """Return the causal attention of the new tokens over the pages in `memory` and over themselves.

    `q`, `k` and `v` are `[batch, heads, tokens, width]`, and the result is `[batch, tokens, heads, width]`. `k` and `v`
    are what `memory.keep` returned. `sinks` has, for each head, the score of one more key whose value is zero. The
    backward pass adds the pages' gradient to their gradient pages.
    """
    if memory.decoding:
        return decode_attention(q, memory.decoding, memory.share, scoring, sinks)
    [(_, past)] = memory.branches()  # only decoding has several
    return _PagedAttention.apply(q, k, v, sinks, past, scoring)


class _PagedAttention(torch.autograd.Function):
    """Attention whose backward pass fetches the pages again, and adds their gradient to their gradient pages."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, past: Past, scoring: Scoring
    ) -> Tensor:
        kernel = kernel_for(q, v, scoring)
        attend = partial(_attend, kernel, q, k, v, sinks, past, scoring)
        out, lse = attend() if scoring.window else past.reuse(attend)  # a window's work is only linear
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.kernel = kernel
        ctx.past = past
        ctx.scoring = scoring
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        _, k_needs_grad, v_needs_grad, sinks_need_grad, *_ = ctx.needs_input_grad
        shard = ctx.past.share
        grad = grad.contiguous().transpose(1, 2)
        out = out.transpose(1, 2)
        dsinks = _sinks_gradient(grad, sinks, out, lse) if sinks_need_grad else None

        new, kept = new_and_kept(ctx.past, q.size(2), k.size(2))
        grad, q, out, lse = shard.together(lambda packed: shard.whole(packed, 2), grad, q, out, lse.unsqueeze(-1))
        lse = lse.squeeze(-1)
        dq, dk, dv = (torch.zeros_like(tensor, dtype=lse.dtype) for tensor in (q, k, v))
        own_page = OwnPage(kept.start, (k, v), gradients=(dk, dv))
        with torch.autocast(q.device.type, enabled=False):
            for page, region in _visible_regions(new, own_page, ctx.past, ctx.scoring):
                index = _token_index(region.queries)
                inputs = (grad[index], q[index], *_keys_and_values(page, region.keys), out[index], lse[index])
                part_dq, part_dk, part_dv = _region_backward(ctx.kernel, region.shape, ctx.scoring.scale, *inputs)
                dq[index].add_(part_dq)
                # Pages depend on the trained weights exactly when this layer's own keys or values do.
                if not (k_needs_grad or v_needs_grad):
                    continue
                if len(page.tensors) == 1:  # one tensor is both keys and values
                    page.add_gradient(region.keys, part_dk.to(lse.dtype) + part_dv)
                else:
                    page.add_gradient(region.keys, part_dk, part_dv)
        return shard.summed(dq, 2), dk, dv, dsinks, None, None


def _attend(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, past: Past, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """Return the output, as `[batch, tokens, heads, width]`, and the LSE."""
    new, kept = new_and_kept(past, q.size(2), k.size(2))
    own_page = OwnPage(kept.start, (k, v))
    all_q = past.share.whole(q, 2)
    out, lse = _over_no_keys(all_q, v)
    for number, (page, region) in enumerate(_visible_regions(new, own_page, past, scoring)):
        index = _token_index(region.queries)
        part_out, part_lse = _region_forward(
            kernel, region.shape, scoring.scale, all_q[index], *_keys_and_values(page, region.keys)
        )
        if number == 0:  # there is nothing to merge with yet
            out[index], lse[index] = part_out, part_lse
        else:
            out[index], lse[index] = merge_lse(out[index], lse[index], part_out, part_lse)
    out, lse = merge_ranks(past.share, out, lse, 2, q.dtype)
    if sinks is not None:
        out, lse = merge_lse(out, lse, out.new_zeros(()), sinks.view(-1, 1))
    out = out.transpose(1, 2).to(q.dtype, memory_format=torch.contiguous_format, copy=True)
    return out, lse


def _sinks_gradient(grad: Tensor, sinks: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """Return the sinks' gradient. A key's score has `weight * (grad . value - grad . out)`, and a sink's value is 0."""
    weights = (sinks.view(-1, 1) - lse).exp()
    return -(weights * (grad.to(lse.dtype) * out).sum(-1)).sum((0, 2)).view_as(sinks)


def _over_no_keys(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of attention over no keys, which a merge leaves without effect."""
    dtype = accumulation_dtype(q.dtype)
    out = q.new_zeros(*q.shape[:3], v.size(3), dtype=dtype)
    lse = q.new_full(q.shape[:3], -torch.inf, dtype=dtype)
    return out, lse


def _visible_regions(new: range, own_page: Page, past: Past, scoring: Scoring) -> Iterator[tuple[Page, Region]]:
    """Yield each region of this rank's keys that the queries at the `new` positions see, with its page.

    `own_page` holds this rank's run of the new tokens, which the queries before that run do not see.
    """
    own = own_page.local_range
    if own:
        for queries in (own, range(own.stop, new.stop)):
            for region in regions(queries, own, scoring.window):
                yield own_page, region.shifted(by_queries=queries.start - new.start, by_keys=0)
    for page in past.pages(scoring.oldest_key(new.start)):
        if not scoring.window:
            yield page, Region(slice(0, len(new)), slice(0, len(page.local_range)), "full")
            continue
        offset = 0
        for run in page.runs:
            for region in regions(new, run, scoring.window):
                yield page, region.shifted(by_queries=0, by_keys=offset)
            offset += len(run)


def _token_index(tokens: slice) -> tuple[slice, slice, slice]:
    """Return the index `[:, :, tokens]`."""
    return slice(None), slice(None), tokens


def _keys_and_values(page: Page, tokens: slice) -> tuple[Tensor, Tensor]:
    return page.tensors[0][:, :, tokens], page.tensors[-1][:, :, tokens]


def _region_forward(
    kernel: Kernel, shape: Shape, scale: float, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of one region, from one call of the kernel."""
    if shape == "upper":  # the region is causal once its tokens are reversed
        q, k, v = _reversed(q.size(0), q, k, v)
        out, lse = kernel.forward(q, k, v, True, scale)
        return out.flip(2), lse.flip(2)
    if shape == "full" and k.size(0) == 1:  # all batch rows see the same keys
        out, lse = kernel.forward(_fold(q, k.size(1)), k, v, False, scale)
        return _unfold(out, q.shape), _unfold(lse, q.shape)
    return kernel.forward(q, k, v, shape == "lower", scale)


def _region_backward(
    kernel: Kernel, shape: Shape, scale: float, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> Gradients:
    """Return one region's contribution to the gradients. The cases are those of `_region_forward`."""
    if shape == "upper":
        grad, q, reversed_k, reversed_v, out, lse = _reversed(q.size(0), grad, q, k, v, out, lse)
        dq, dk, dv = kernel.backward(grad, q, reversed_k, reversed_v, out, lse, True, scale)
        dq = dq.flip(2)
        dk = dk.flip(2).to(lse.dtype).sum_to_size(k.shape)  # over the batch rows, if they share the keys
        dv = dv.flip(2).to(lse.dtype).sum_to_size(v.shape)
        return dq, dk, dv
    if shape == "full" and k.size(0) == 1:
        grad, folded_q, out, lse = (_fold(tensor, k.size(1)) for tensor in (grad, q, out, lse))
        dq, dk, dv = kernel.backward(grad, folded_q, k, v, out, lse, False, scale)
        return _unfold(dq, q.shape), dk, dv
    return kernel.backward(grad, q, k, v, out, lse, shape == "lower", scale)


def _reversed(batch: int, *tensors: Tensor) -> list[Tensor]:
    """Return each tensor with `batch` rows, and with its tokens in reverse order."""
    return [tensor.expand(batch, *tensor.shape[1:]).flip(2).contiguous() for tensor in tensors]


def _fold(tensor: Tensor, key_heads: int) -> Tensor:
    """Reshape `[batch, heads, tokens, ...]` to `[1, key_heads, batch * group * tokens, ...]`."""
    return tensor.unflatten(1, (key_heads, -1)).transpose(0, 1).flatten(1, 3).unsqueeze(0).contiguous()


def _unfold(tensor: Tensor, query_shape: torch.Size) -> Tensor:
    """Undo `_fold`."""
    batch, _, tokens, _ = query_shape
    return tensor[0].unflatten(1, (batch, -1, tokens)).transpose(0, 1).flatten(1, 2)
