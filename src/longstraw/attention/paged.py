"""Causal attention of new tokens over themselves and over the pages of the tokens before them.

Pages are visited one at a time and are never joined, masked or saved for the backward pass. Where every query
sees the same keys, batch rows and grouped heads fold into the query axis: one kernel call a page.

A page holds keys and values, or one tensor that is both. On several ranks, all queries go to every rank, which attends
over the keys that it holds. Keys, values and their gradients never travel.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longstraw.attention.kernel import Gradients, Kernel
from longstraw.attention.merge import merge_lse, merge_ranks
from longstraw.attention.regions import Region, Shape, regions
from longstraw.attention.select import select_kernel
from longstraw.attention.tiled import Tiled
from longstraw.state.memory import Memory, Past, new_and_kept
from longstraw.state.pages import OwnPage, Page, accumulation_dtype


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int | None = None  # how many keys a query sees, its own among them
    softcap: float | None = None  # a score s becomes softcap * tanh(s / softcap)

    def oldest_key(self, query: int) -> int:
        return max(0, query - self.window + 1) if self.window else 0


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, memory: Memory, scoring: Scoring, sinks: Tensor | None = None
) -> Tensor:
    """`q`, `k` and `v` are `[batch, heads, tokens, width]`; the result is `[batch, tokens, heads, width]`.

    `k` and `v` are what `memory.keep` returned. `sinks` has, for each head, the score of one more key whose
    value is zero. The backward pass adds the pages' gradient to their gradient pages.
    """
    if q.size(2) == 1 and not (torch.is_grad_enabled() or memory.share.divides):
        return _decode(q, k, v, sinks, memory, scoring)
    ((_, past),) = memory.branches()
    return _PagedAttention.apply(q, k, v, sinks, past, scoring)


def _decode(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, memory: Memory, scoring: Scoring) -> Tensor:
    """One query a row sees no triangle, so it is folded once for all pages."""
    kernel, group = _kernel_for(q, v, scoring), q.size(1) // k.size(1)
    if scoring.window:
        k, v = k[:, :, -scoring.window :], v[:, :, -scoring.window :]
    grouped = q.reshape(q.size(0), k.size(1), group, q.size(3))
    own = kernel.forward(grouped, k, v, False, scoring.scale) if k.size(2) else _over_no_keys(grouped, v)
    folded, out, lse = (tensor.transpose(0, 1).flatten(1, 2).unsqueeze(0) for tensor in (grouped, *own))
    out = out.to(lse.dtype)
    for rows, keys, values in _decoded_parts(q, memory, scoring):
        if rows.stop - rows.start == q.size(0):
            out, lse = merge_lse(out, lse, *kernel.forward(folded, keys, values, False, scoring.scale))
        else:
            some = (slice(None), slice(None), slice(rows.start * group, rows.stop * group))
            part = kernel.forward(folded[some], keys, values, False, scoring.scale)
            out[some], lse[some] = merge_lse(out[some], lse[some], *part)
    out, lse = merge_ranks(memory.share, out, lse, 2, q.dtype)
    if sinks is not None:
        out, _ = merge_lse(out, lse, out.new_zeros(()), sinks.view(-1, group).repeat(1, q.size(0)))
    out = out.reshape(k.size(1), q.size(0), -1).transpose(0, 1)
    return out.to(q.dtype, memory_format=torch.contiguous_format, copy=True).view(q.size(0), 1, q.size(1), -1)


def _decoded_parts(q: Tensor, memory: Memory, scoring: Scoring) -> Iterator[tuple[slice, Tensor, Tensor]]:
    if not scoring.window:
        for rows, page in memory.shared_pages(q, scoring.scale):
            yield rows, page.tensors[0], page.tensors[-1]
        return
    for rows, past in memory.branches():
        oldest = scoring.oldest_key(past.start)
        for page in past.pages(oldest):
            unseen = sum(len(range(run.start, min(run.stop, oldest))) for run in page.runs)
            if unseen < len(page.local_range):
                yield slice(*rows.indices(q.size(0))), *_keys_and_values(page, slice(unseen, None))


class _PagedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, past: Past, scoring: Scoring
    ) -> Tensor:
        kernel, (new, kept) = _kernel_for(q, v, scoring), new_and_kept(past, q.size(2), k.size(2))
        queries = past.share.whole(q, 2)
        out, lse = _over_no_keys(queries, v)
        for count, (page, region) in enumerate(_parts(new, OwnPage(kept.start, (k, v)), past, scoring)):
            rows = (slice(None), slice(None), region.queries)
            part = _forward(kernel, region.shape, scoring.scale, queries[rows], *_keys_and_values(page, region.keys))
            out[rows], lse[rows] = merge_lse(out[rows], lse[rows], *part) if count else part
        out, lse = _with_sinks(*merge_ranks(past.share, out, lse, 2, q.dtype), sinks)
        out = out.transpose(1, 2).to(q.dtype, memory_format=torch.contiguous_format, copy=True)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.kernel, ctx.past, ctx.scoring = kernel, past, scoring
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        grad, out, share = grad.contiguous().transpose(1, 2), out.transpose(1, 2), ctx.past.share
        dsinks = None
        if ctx.needs_input_grad[3]:  # a key's score has the gradient p * (grad . value - grad . out)
            weights = (sinks.view(-1, 1) - lse).exp()
            dsinks = -(weights * (grad.to(lse.dtype) * out).sum(-1)).sum((0, 2)).view_as(sinks)
        new, kept = new_and_kept(ctx.past, q.size(2), k.size(2))
        grad, q, out, lse = share.together(lambda own: share.whole(own, 2), grad, q, out, lse.unsqueeze(-1))
        lse = lse.squeeze(-1)
        dq, dk, dv = (torch.zeros_like(tensor, dtype=lse.dtype) for tensor in (q, k, v))
        own = OwnPage(kept.start, (k, v), (dk, dv))
        # Pages depend on the trained weights exactly when this layer's own keys or values do.
        keys_need_gradient = ctx.needs_input_grad[1] or ctx.needs_input_grad[2]
        with torch.autocast(q.device.type, enabled=False):
            for page, region in _parts(new, own, ctx.past, ctx.scoring):
                rows = (slice(None), slice(None), region.queries)
                inputs = (grad[rows], q[rows], *_keys_and_values(page, region.keys), out[rows], lse[rows])
                part_dq, part_dk, part_dv = _backward(ctx.kernel, region.shape, ctx.scoring.scale, *inputs)
                dq[rows].add_(part_dq)
                if keys_need_gradient and len(page.tensors) == 1:
                    page.add_gradient(region.keys, part_dk.to(lse.dtype) + part_dv)
                elif keys_need_gradient:
                    page.add_gradient(region.keys, part_dk, part_dv)
        return share.summed(dq, 2), dk, dv, dsinks, None, None


def _kernel_for(q: Tensor, v: Tensor, scoring: Scoring) -> Kernel:
    if scoring.softcap:  # no fused kernel of torch's has one
        return Tiled(softcap=scoring.softcap)
    return select_kernel(q.device, q.dtype, q.size(3), v.size(3))


def _over_no_keys(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    dtype = accumulation_dtype(q.dtype)
    return q.new_zeros(*q.shape[:3], v.size(3), dtype=dtype), q.new_full(q.shape[:3], -torch.inf, dtype=dtype)


def _parts(new: range, own: Page, past: Past, scoring: Scoring) -> Iterator[tuple[Page, Region]]:
    """`own` holds a run of the `new` positions, which the queries before it do not see."""
    for queries in (own.local_range, range(own.local_range.stop, new.stop)) if own.local_range else ():
        found = regions(queries, own.local_range, scoring.window)
        yield from ((own, region.shifted(queries.start - new.start, 0)) for region in found)
    for page in past.pages(scoring.oldest_key(new.start)):
        if not scoring.window:
            yield page, Region(slice(0, len(new)), slice(0, len(page.local_range)), "full")
            continue
        offset = 0
        for run in page.runs:
            yield from ((page, region.shifted(0, offset)) for region in regions(new, run, scoring.window))
            offset += len(run)


def _keys_and_values(page: Page, tokens: slice) -> tuple[Tensor, Tensor]:
    return page.tensors[0][:, :, tokens], page.tensors[-1][:, :, tokens]


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    return (out, lse) if sinks is None else merge_lse(out, lse, out.new_zeros(()), sinks.view(-1, 1))


def _forward(kernel: Kernel, shape: Shape, scale: float, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if shape == "upper":  # with its tokens in reverse order, it is causal
        q, k, v = _reversed(q.size(0), q, k, v)
        out, lse = kernel.forward(q, k, v, True, scale)
        return out.flip(2), lse.flip(2)
    if shape == "full" and k.size(0) == 1:
        out, lse = kernel.forward(_fold(q, k.size(1)), k, v, False, scale)
        return _unfold(out, q.shape), _unfold(lse, q.shape)
    return kernel.forward(q, k, v, shape == "lower", scale)


def _backward(
    kernel: Kernel, shape: Shape, scale: float, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> Gradients:
    if shape == "upper":
        grad, q, keys, values, out, lse = _reversed(q.size(0), grad, q, k, v, out, lse)
        dq, dk, dv = kernel.backward(grad, q, keys, values, out, lse, True, scale)
        return dq.flip(2), dk.flip(2).to(lse.dtype).sum_to_size(k.shape), dv.flip(2).to(lse.dtype).sum_to_size(v.shape)
    if shape == "full" and k.size(0) == 1:
        grad, folded, out, lse = (_fold(tensor, k.size(1)) for tensor in (grad, q, out, lse))
        dq, dk, dv = kernel.backward(grad, folded, k, v, out, lse, False, scale)
        return _unfold(dq, q.shape), dk, dv
    return kernel.backward(grad, q, k, v, out, lse, shape == "lower", scale)


def _reversed(batch: int, *tensors: Tensor) -> list[Tensor]:
    return [tensor.expand(batch, *tensor.shape[1:]).flip(2).contiguous() for tensor in tensors]


def _fold(tensor: Tensor, key_heads: int) -> Tensor:
    """`[batch, heads, tokens, ...]` to `[1, key_heads, batch * group * tokens, ...]`."""
    return tensor.unflatten(1, (key_heads, -1)).transpose(0, 1).flatten(1, 3).unsqueeze(0).contiguous()


def _unfold(tensor: Tensor, query_shape: torch.Size) -> Tensor:
    batch, _, tokens, _ = query_shape
    return tensor[0].unflatten(1, (batch, -1, tokens)).transpose(0, 1).flatten(1, 2)
