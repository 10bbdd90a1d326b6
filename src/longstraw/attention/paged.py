"""Causal attention of new tokens over themselves and over the pages of the tokens before them.

Pages are visited one at a time and are never joined, masked or saved for the backward pass.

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
from longstraw.attention.dense.select import kernel_for
from longstraw.attention.expansion import Expansion
from longstraw.attention.kernel import Attended, Backward, KeyRun, PageKernel, Scoring
from longstraw.attention.merge import merge_ranks, over_no_keys
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.state.memory import Memory, Past, new_and_kept
from longstraw.state.pages import OwnPage, Page


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, memory: Memory, scoring: Scoring, sinks: Tensor | None = None
) -> Tensor:
    """Return the causal attention of the new tokens over the pages in `memory` and over themselves.

    `q`, `k` and `v` are `[batch, heads, tokens, width]`, and the result is `[batch, tokens, heads, width]`. `k` and `v`
    are what `memory.keep` returned. `sinks` has, for each head, the score of one more key whose value is zero. The
    backward pass adds the pages' gradient to their gradient pages.
    """
    if memory.decoding:
        return decode_attention(q, memory.decoding, memory.share, scoring, sinks, v.size(3))
    [(_, past)] = memory.branches()  # only decoding has several
    return _PagedAttention.apply(past, scoring, None, None, sinks, q, k, v)


def expanded_attention(
    q: Tensor, latents: Tensor, expansion: Expansion, past: Past, scoring: Scoring, sinks: Tensor | None
) -> Tensor:
    """Return `paged_attention` over the keys and values that pages of latents expand to."""
    return _PagedAttention.apply(past, scoring, expansion, expansion.matrix, sinks, q, latents)


class _PagedAttention(torch.autograd.Function):
    """Attention whose backward pass fetches the pages again, and adds their gradient to their gradient pages."""

    @staticmethod
    def forward(
        ctx: Any,
        past: Past,
        scoring: Scoring,
        expansion: Expansion | None,
        matrix: Tensor | None,
        sinks: Tensor | None,
        q: Tensor,
        *own: Tensor,
    ) -> Tensor:
        """`matrix` is the expansion's, so that it gets a gradient. `own` is what the new tokens' page holds."""
        like_keys, like_values = (q, q) if expansion else (own[0], own[-1])
        kernel = kernel_for(q, like_keys, like_values, scoring)
        attend = partial(_attend, kernel, q, own, like_values.size(3), sinks, expansion, past, scoring)
        out, lse = attend() if scoring.window else past.reuse(attend)  # a window's work is only linear
        ctx.save_for_backward(matrix, sinks, q, out, lse, *own)
        ctx.kernel = kernel
        ctx.past = past
        ctx.scoring = scoring
        ctx.key_channels = expansion.key_channels if expansion else 0
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrix, sinks, q, out, lse, *own = ctx.saved_tensors
        _past, _scoring, _expansion, matrix_needs_grad, sinks_need_grad, _q, *own_need_grad = ctx.needs_input_grad
        # Pages depend on the trained weights exactly when this layer's own keys or values do.
        pages_need_grad = any(own_need_grad)
        shard = ctx.past.share
        dsinks = sinks_gradient(grad, sinks, out, lse) if sinks_need_grad else None

        new, kept = new_and_kept(ctx.past, q.size(2), own[0].size(2))
        queries = of_all_ranks(shard, new, grad, q, out, lse, pages_need_grad or matrix_needs_grad)
        own_gradients = [torch.zeros_like(tensor, dtype=lse.dtype) for tensor in own]
        dmatrix = torch.zeros_like(matrix, dtype=lse.dtype) if matrix_needs_grad else None
        own_page = OwnPage(kept.start, tuple(own), tuple(own_gradients))
        with torch.autocast(q.device.type, enabled=False):
            for run in visible_runs(new, own_page, ctx.past, ctx.scoring):
                if matrix is None:
                    ctx.kernel.add_gradients(queries, run, ctx.scoring)
                    continue
                expansion = Expansion(matrix, ctx.key_channels, q.size(3))
                for tile in expansion.tiles(run):
                    with expansion.differentiated(tile, pages_need_grad, dmatrix) as expanded:
                        ctx.kernel.add_gradients(queries, expanded, ctx.scoring)
        return None, None, None, dmatrix, dsinks, shard.summed(queries.dq, 2), *own_gradients


def _attend(
    kernel: PageKernel,
    q: Tensor,
    own: tuple[Tensor, ...],
    value_width: int,
    sinks: Tensor | None,
    expansion: Expansion | None,
    past: Past,
    scoring: Scoring,
) -> Attended:
    """Return the output, as `[batch, tokens, heads, width]`, and the LSE."""
    new, kept = new_and_kept(past, q.size(2), own[0].size(2))
    all_q = past.share.whole(q, 2)
    attended = over_sinks(past.share, all_q, sinks, value_width)
    for run in visible_runs(new, OwnPage(kept.start, own), past, scoring):
        tiles = map(expansion.expanded, expansion.tiles(run)) if expansion else iter([run])
        for keys in tiles:
            attended = kernel.attend(all_q, new, keys, scoring, attended)
    return own_output(past.share, attended or over_no_keys(all_q, value_width), q.dtype)


def over_sinks(shard: SequenceShard, q: Tensor, sinks: Tensor | None, value_width: int) -> Attended | None:
    """Return the attention over the sinks, with which one rank begins, as with any other key."""
    if sinks is None or shard.cp_group.rank:
        return None
    out, lse = over_no_keys(q, value_width)
    return out, lse.copy_(sinks.view(-1, 1))


def own_output(shard: SequenceShard, attended: Attended, dtype: torch.dtype) -> Attended:
    """Merge the ranks' results, and return this rank's output, as `[batch, tokens, heads, width]`, and its LSE."""
    out, lse = merge_ranks(shard, *attended, 2, dtype)
    return out.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format, copy=True), lse.contiguous()


def of_all_ranks(
    shard: SequenceShard, new: range, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor, keys_need_gradient: bool
) -> Backward:
    """Gather the queries' side of a backward pass. `out` and `lse` are as `own_output` gives them."""
    local = (grad.contiguous().transpose(1, 2), q, out.transpose(1, 2), lse.unsqueeze(-1))
    grad, q, out, lse = shard.together(lambda packed: shard.whole(packed, 2), *local)
    return Backward(grad, q, out, lse.squeeze(-1), torch.zeros_like(q, dtype=lse.dtype), new, keys_need_gradient)


def sinks_gradient(grad: Tensor, sinks: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """Return the sinks' gradient. A key's score has `weight * (grad . value - grad . out)`, and a sink's value is 0."""
    weights = (sinks.view(-1, 1) - lse).exp()
    return -(weights * (grad.to(lse.dtype) * out).sum(-1).mT).sum((0, 2)).view_as(sinks)


def visible_runs(new: range, own_page: Page, past: Past, scoring: Scoring) -> Iterator[KeyRun]:
    """Yield this rank's keys that any query at the `new` positions sees. `own_page` has its run of the new tokens."""
    if own := own_page.local_range:
        yield KeyRun(own_page, slice(0, len(own)), own)
    oldest = scoring.oldest_key(new.start)
    for page in past.pages(oldest):
        tokens = len(page.local_range)
        if not scoring.window:  # it then matters only that they come before the queries
            yield KeyRun(page, slice(0, tokens), range(new.start - tokens, new.start))
            continue
        offset = 0
        for positions in page.runs:
            run = KeyRun(page, slice(offset, offset + len(positions)), positions)
            offset += len(positions)
            if positions.stop > oldest:
                yield run.part(slice(max(0, oldest - positions.start), None))
