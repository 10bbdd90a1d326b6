"""Full and windowed attention while decoding.

It takes two kernel calls: all rows of a prompt over its pages, and every block of the pool under its own row's query.
A prompt in several spans takes one call for each, and so does each page that is offloaded.
"""

import torch
from torch import Tensor

from longstraw.attention.decode.cpu_kernel import cpu_kernel, is_laid_out_by_head
from longstraw.attention.decode.masked import as_bias, masked_kernel
from longstraw.attention.decode.parts import Parts, finished
from longstraw.attention.kernel import Scoring
from longstraw.attention.select import kernel_for
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.state.decoding import BatchTables, Decoding, gather_tokens
from longstraw.state.pages import Page

_GATHER_COST = 3  # a gathered token is read, written and read again


def decode_attention(
    q: Tensor, decoding: Decoding, shard: SequenceShard, scoring: Scoring, sinks: Tensor | None
) -> Tensor:
    """Return the attention of `[batch, heads, 1, width]` queries, as `[batch, 1, heads, width]`."""
    tables = decoding.tables
    if decoding.compiles and not (scoring.window or scoring.softcap) and (kernel := cpu_kernel(decoding.pool)):
        pages = [(span, page.tensors) for span, page in decoding.span_pages()]
        if all(is_laid_out_by_head(tensors) for _, tensors in pages):
            out, lse = kernel(q.squeeze(2).float() * scoring.scale, tables, decoding.pool, pages)
            return finished(out.unsqueeze(1).to(q.dtype), lambda: lse.unsqueeze(1), shard, sinks)

    # The query heads that share a key head are that head's queries: [batch, key heads, group, width].
    grouped = q.squeeze(2).unflatten(1, (decoding.pool[0].size(1), -1))
    tokens_per_row = len(tables.owners) * tables.block_tokens // len(q)
    if scoring.window and _GATHER_COST * scoring.window < tokens_per_row:
        parts = Parts(tables, *_over_own_window(grouped, decoding, scoring, scoring.window), is_by_block=False)
    else:
        parts = Parts(tables, *_over_own_blocks(grouped, decoding, scoring), is_by_block=True)

    def scaled_queries(span: int) -> Tensor:
        return q[tables.spans[span].rows] * scoring.scale

    for span, page in decoding.span_pages(scoring.window, scaled_queries):
        parts.add(span, *_over_page(grouped, tables, span, page, scoring))
    return parts.merged(shard, sinks)


def _over_own_blocks(grouped: Tensor, decoding: Decoding, scoring: Scoring) -> tuple[Tensor, Tensor]:
    tables = decoding.tables

    def bias() -> Tensor:
        tokens = tables.block_starts.unsqueeze(1) + torch.arange(tables.block_tokens, device=grouped.device)
        ages = tables.lengths[tables.owners].unsqueeze(1) - tokens
        is_visible = ages >= 0
        if scoring.window:
            is_visible &= ages < scoring.window
        return as_bias(is_visible.unsqueeze(1), grouped.dtype)

    return masked_kernel(grouped, scoring.softcap)(
        grouped.index_select(0, tables.owners),
        decoding.pool[0],
        decoding.pool[-1],
        tables.once(("own bias", scoring.window, grouped.dtype), bias),
        scoring.scale,
    )


def _over_own_window(grouped: Tensor, decoding: Decoding, scoring: Scoring, window: int) -> tuple[Tensor, Tensor]:
    """Gather each row's last tokens, which is less to read than all of its blocks."""
    tables = decoding.tables

    def places() -> tuple[Tensor, Tensor, Tensor]:
        tokens = tables.lengths.unsqueeze(1) - torch.arange(window, device=grouped.device)
        blocks, offsets, exists = tables.locate(tokens)
        return blocks, offsets, as_bias(exists.unsqueeze(1), grouped.dtype)

    blocks, offsets, bias = tables.once(("own window", window, grouped.dtype), places)
    gathered = [gather_tokens(tensor, blocks, offsets) for tensor in decoding.pool]
    return masked_kernel(grouped, scoring.softcap)(grouped.contiguous(), gathered[0], gathered[-1], bias, scoring.scale)


def _over_page(grouped: Tensor, tables: BatchTables, span: int, page: Page, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """Attend with all of a span's rows as the queries of one batch entry, so that the page is read once."""
    rows, group = tables.spans[span].rows, grouped.size(2)
    q = grouped.transpose(0, 1).index_select(1, rows).flatten(1, 2).unsqueeze(0)
    keys, values = page.tensors[0], page.tensors[-1]
    window = scoring.window
    if window:

        def bias() -> Tensor:
            ages = tables.positions[rows].unsqueeze(1) - tables.positions_in(span, page)[-window:]
            return as_bias((ages < window).unsqueeze(1).expand(-1, group, -1).flatten(0, 1).unsqueeze(0), q.dtype)

        page_bias = tables.once(("page bias", span, page.local_range, window, group, q.dtype), bias)
        kernel = masked_kernel(q, scoring.softcap)
        out, lse = kernel(q, keys[:, :, -window:], values[:, :, -window:], page_bias, scoring.scale)
    else:
        out, lse = kernel_for(q, values, scoring).forward(q, keys, values, False, scoring.scale)
    return out[0].unflatten(1, (-1, group)).transpose(0, 1), lse[0].unflatten(1, (-1, group)).transpose(0, 1)
