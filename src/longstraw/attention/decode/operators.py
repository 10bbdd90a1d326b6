"""The reference kernel of decoding, from torch's operators.

It takes two calls: all rows of a prompt over its pages, and every block of the pool under its own row's query. A prompt
in several spans takes one call for each, and so does each page that is offloaded.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from longstraw.attention.decode.masked import as_bias, masked_kernel
from longstraw.attention.decode.parts import Decoded, Parts
from longstraw.attention.dense.select import kernel_for
from longstraw.attention.kernel import KeyRun, Scoring
from longstraw.state.decoding import BatchTables, gather_tokens
from longstraw.state.pages import Page, Tensors

_GATHER_COST = 3  # a gathered token is read, written and read again


def in_operators(
    q: Tensor, tables: BatchTables, pool: Tensors, pages: Iterable[tuple[int, Page]], scoring: Scoring, width: int
) -> Decoded:
    # The query heads that share a key head are that head's queries: [batch, key heads, group, width].
    grouped = q.unflatten(1, (pool[0].size(1), -1))
    tokens_per_row = len(tables.owners) * tables.block_tokens // len(q)
    if scoring.window and _GATHER_COST * scoring.window < tokens_per_row:
        parts = Parts(tables, *_over_own_window(grouped, tables, pool, scoring, scoring.window), is_by_block=False)
    else:
        parts = Parts(tables, *_over_own_blocks(grouped, tables, pool, scoring), is_by_block=True)
    for span, page in pages:
        parts.add(span, *_over_page(grouped, tables, span, page, scoring))
    out, lse = parts.merged()
    return Decoded(out[..., :width], lse)


def _is_in_window(ages: Tensor, tables: BatchTables, rows: Tensor | slice, scoring: Scoring) -> Tensor:
    """Return whether these rows' queries see the keys that lie `[rows, keys]` tokens before them."""
    assert scoring.window
    if scoring.is_chunked:
        return ages <= tables.positions[rows].unsqueeze(1) % scoring.window
    return ages < scoring.window


def _over_own_blocks(grouped: Tensor, tables: BatchTables, pool: Tensors, scoring: Scoring) -> tuple[Tensor, Tensor]:

    def bias() -> Tensor:
        tokens = tables.block_starts.unsqueeze(1) + torch.arange(tables.block_tokens, device=grouped.device)
        ages = tables.lengths[tables.owners].unsqueeze(1) - tokens
        is_visible = ages >= 0
        if scoring.window:
            is_visible &= _is_in_window(ages, tables, tables.owners, scoring)
        if scoring.stride > 1:
            is_visible &= (tokens + tables.starts[tables.owners].unsqueeze(1)) % scoring.stride == scoring.stride - 1
        return as_bias(is_visible.unsqueeze(1), grouped.dtype)

    return masked_kernel(grouped, scoring.softcap)(
        grouped.index_select(0, tables.owners),
        pool[0],
        pool[-1],
        tables.once(("own bias", scoring.visibility, grouped.dtype), bias),
        scoring.scale,
    )


def _over_own_window(
    grouped: Tensor, tables: BatchTables, pool: Tensors, scoring: Scoring, window: int
) -> tuple[Tensor, Tensor]:
    """Gather each row's last tokens, which is less to read than all of its blocks."""

    def places() -> tuple[Tensor, Tensor, Tensor]:
        ages = torch.arange(window, device=grouped.device)
        blocks, offsets, exists = tables.locate(tables.lengths.unsqueeze(1) - ages)
        exists &= _is_in_window(ages, tables, slice(None), scoring)
        return blocks, offsets, as_bias(exists.unsqueeze(1), grouped.dtype)

    blocks, offsets, bias = tables.once(("own window", scoring.visibility, grouped.dtype), places)
    gathered = [gather_tokens(tensor, blocks, offsets) for tensor in pool]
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
            is_visible = _is_in_window(ages, tables, rows, scoring)
            return as_bias(is_visible.unsqueeze(1).expand(-1, group, -1).flatten(0, 1).unsqueeze(0), q.dtype)

        page_bias = tables.once(("page bias", span, page.local_range, scoring.visibility, group, q.dtype), bias)
        kernel = masked_kernel(q, scoring.softcap)
        out, lse = kernel(q, keys[:, :, -window:], values[:, :, -window:], page_bias, scoring.scale)
    else:
        tokens = keys.size(2)
        run, later = KeyRun(page, slice(0, tokens), range(tokens)), range(tokens, tokens + q.size(2))
        out, lse = kernel_for(q, keys, values, scoring).attend(q, later, run, scoring, None)
        out = out.to(q.dtype)
    return out[0].unflatten(1, (-1, group)).transpose(0, 1), lse[0].unflatten(1, (-1, group)).transpose(0, 1)
