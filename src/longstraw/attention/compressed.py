"""Attention over a sliding window of tokens and over compressed blocks of them, in one softmax (DeepSeek-V4).

A token's latent and a block's entry are each both key and value, for all heads. A query sees the blocks that end at or
before it: all of them, or an indexer's selection.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longstraw.attention.decode.dense import decode_on_this_rank
from longstraw.attention.decode.parts import Decoded, finished
from longstraw.attention.decode.sparse import DecodingSelection, sparse_decode_on_this_rank
from longstraw.attention.dense.by_queries import add_gradients_from, attend_from
from longstraw.attention.dense.select import kernel_for
from longstraw.attention.kernel import Attended, Backward, KeyRun, Scoring
from longstraw.attention.merge import merge_lse, over_no_keys
from longstraw.attention.paged import of_all_ranks, over_sinks, own_output, sinks_gradient, visible_runs
from longstraw.attention.selected.kernel import SparseBackward
from longstraw.attention.sparse import pages_with_own, sparse_kernel
from longstraw.specs.arithmetic import block_ends
from longstraw.state.memory import Memory, Past, new_and_kept
from longstraw.state.pages import OwnPage


@dataclass(frozen=True)
class Blocks:
    """A layer's compressed blocks."""

    entries: Tensor  # what `memory.keep` returned
    memory: Memory
    stride: int
    selection: Tensor | DecodingSelection | None  # None for all that a query sees


def compressed_attention(
    q: Tensor, latents: Tensor, memory: Memory, blocks: Blocks, scoring: Scoring, sinks: Tensor
) -> Tensor:
    """Return `paged_attention` over the window of `latents`, with the blocks as more keys."""
    if memory.decoding:
        in_window = decode_on_this_rank(q, memory.decoding, scoring, q.size(3))
        over_blocks = _decode_over_blocks(q, blocks, scoring.scale)
        out, lse = merge_lse(in_window.out, in_window.lse(), over_blocks.out, over_blocks.lse())
        return finished(Decoded(out.to(q.dtype), lambda: lse), memory.share, sinks)
    [(_, past)], [(_, earlier_blocks)] = memory.branches(), blocks.memory.branches()
    seen: _AllBlocks | _SelectedBlocks = _AllBlocks(earlier_blocks, blocks.stride, Scoring(scoring.scale))
    if isinstance(blocks.selection, Tensor):
        seen = _SelectedBlocks(earlier_blocks, blocks.selection, scoring.scale)
    return _CompressedAttention.apply(past, scoring, seen, sinks, q, latents, blocks.entries)


def _decode_over_blocks(q: Tensor, blocks: Blocks, scale: float) -> Decoded:
    assert blocks.memory.decoding
    if isinstance(blocks.selection, DecodingSelection):
        return sparse_decode_on_this_rank(q, blocks.selection, blocks.memory.decoding, scale)
    return decode_on_this_rank(q, blocks.memory.decoding, Scoring(scale, stride=blocks.stride), q.size(3))


@dataclass(frozen=True)
class _AllBlocks:
    """Dense attention over the blocks. `kept` are the positions of this rank's new tokens."""

    past: Past
    stride: int
    scoring: Scoring

    def attend(self, q: Tensor, new: range, kept: range, entries: Tensor, so_far: Attended) -> Attended:
        kernel = kernel_for(q, entries, entries, self.scoring)
        for viewers, run in self._runs(new, kept, OwnPage(0, (entries,))):
            so_far = attend_from(viewers, kernel, q, new, run, self.scoring, so_far)
        return so_far

    def add_gradients(self, queries: Backward, kept: range, entries: Tensor, dentries: Tensor) -> None:
        kernel = kernel_for(queries.q, entries, entries, self.scoring)
        for viewers, run in self._runs(queries.positions, kept, OwnPage(0, (entries,), (dentries,))):
            add_gradients_from(viewers, kernel, queries, run, self.scoring)

    def _runs(self, new: range, kept: range, own_page: OwnPage) -> Iterator[tuple[range, KeyRun]]:
        """Yield queries, and entries that they all see. The entries' positions say only that they come first."""
        for page in self.past.pages():
            count = len(page.local_range)
            yield new, KeyRun(page, slice(0, count), range(new.start - count, new.start))
        ends = block_ends(kept, self.stride)
        for count, end in enumerate(ends, start=1):
            viewers = range(end, end + self.stride if count < len(ends) else new.stop)
            yield viewers, KeyRun(own_page, slice(0, count), range(end - count, end))


@dataclass(frozen=True)
class _SelectedBlocks:
    """Sparse attention over the blocks, whose kernels take the tokens before the heads."""

    past: Past
    selection: Tensor
    scale: float

    def attend(self, q: Tensor, _new: range, _kept: range, entries: Tensor, so_far: Attended) -> Attended:
        q, pages = q.transpose(1, 2).contiguous(), pages_with_own(self.past, entries)
        out, lse = sparse_kernel(q, q.size(3)).attend(q, self.selection, pages, q.size(3), self.scale)
        return merge_lse(*so_far, out.transpose(1, 2), lse.transpose(1, 2))

    def add_gradients(self, queries: Backward, _kept: range, entries: Tensor, dentries: Tensor) -> None:
        expected = (queries.grad.to(queries.lse.dtype) * queries.out).sum(-1)
        by_head = (queries.grad, queries.q, expected, queries.lse)
        grad, q, expected, lse = (tensor.transpose(1, 2).contiguous() for tensor in by_head)
        by_token = SparseBackward(grad, q, expected, lse, queries.keys_need_gradient)
        pages = pages_with_own(self.past, entries, (dentries,))
        dq = sparse_kernel(q, q.size(3)).backward(by_token, self.selection, pages, self.scale)
        queries.dq.add_(dq.transpose(1, 2))


class _CompressedAttention(torch.autograd.Function):
    """Both kinds of keys get their gradient from the output and the LSE over all of them."""

    @staticmethod
    def forward(
        ctx: Any,
        past: Past,
        scoring: Scoring,
        blocks: _AllBlocks | _SelectedBlocks,
        sinks: Tensor,
        q: Tensor,
        latents: Tensor,
        entries: Tensor,
    ) -> Tensor:
        kernel = kernel_for(q, latents, latents, scoring)
        new, kept = new_and_kept(past, q.size(2), latents.size(2))
        all_q = past.share.whole(q, 2)
        attended = over_sinks(past.share, all_q, sinks, q.size(3)) or over_no_keys(all_q, q.size(3))
        for run in visible_runs(new, OwnPage(kept.start, (latents,)), past, scoring):
            attended = kernel.attend(all_q, new, run, scoring, attended)
        out, lse = own_output(past.share, blocks.attend(all_q, new, kept, entries, attended), q.dtype)
        ctx.save_for_backward(sinks, q, latents, entries, out, lse)
        ctx.parts = (past, scoring, blocks, kernel)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sinks, q, latents, entries, out, lse = ctx.saved_tensors
        past, scoring, blocks, kernel = ctx.parts
        *_, sinks_need_grad, _, latents_need_grad, entries_need_grad = ctx.needs_input_grad
        dsinks = sinks_gradient(grad, sinks, out, lse) if sinks_need_grad else None

        new, kept = new_and_kept(past, q.size(2), latents.size(2))
        queries = of_all_ranks(past.share, new, grad, q, out, lse, latents_need_grad)
        dlatents, dentries = (tensor.new_zeros(tensor.shape, dtype=lse.dtype) for tensor in (latents, entries))
        with torch.autocast(q.device.type, enabled=False):
            for run in visible_runs(new, OwnPage(kept.start, (latents,), (dlatents,)), past, scoring):
                kernel.add_gradients(queries, run, scoring)
            blocks.add_gradients(queries._replace(keys_need_gradient=entries_need_grad), kept, entries, dentries)
        return None, None, None, dsinks, past.share.summed(queries.dq, 2), dlatents, dentries
