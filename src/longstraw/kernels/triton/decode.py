"""Attention of one query for each row, with the keys split among enough programs to fill the GPU.

Each split keeps a running output and LSE for every row. The rows' own blocks begin them, each page of a prompt adds to
those of the rows that follow it, and a last kernel merges the splits.
"""

from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstraw.kernels.triton.tiles import (
    NO_WINDOW,
    add_product,
    extend_softmax,
    finish_softmax,
    gpu_properties,
    has_large_shared_memory,
    load_rows,
    padded,
    product,
    resume_softmax,
    store_rows,
    to_scores,
    widths,
)
from longstraw.state.decoding import BatchTables
from longstraw.state.pages import Page, Tensors

_PROGRAMS_PER_MULTIPROCESSOR = 2
_LEAST_KEYS_PER_SPLIT = 256
_MOST_SPLITS = 64
_MERGED_COLUMNS = 128


def attend(
    q: Tensor,
    tables: BatchTables,
    pool: Tensors,
    pages: Iterable[tuple[int, Page]],
    value_width: int,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of `[batch, heads, width]` queries. Each page comes after its span's index."""
    batch, heads, width = q.shape
    key_heads = pool[0].size(1)
    group = heads // key_heads
    splits = _splits(q, tables, key_heads, window)
    outs = q.new_empty(splits, batch, heads, value_width, dtype=torch.float32)
    lses = outs.new_empty(splits, batch, heads)
    constants = {"GROUP": group, "SOFTCAP": softcap or 0.0, "HAS_WINDOW": bool(window), **widths(width, value_width)}

    def launch(tensors: Tensors, rows: int, entries: int, table: tuple[Any, ...], keys: int, block_tokens: int) -> None:
        """Attend for so many `entries`, each of which has its own keys and so many `rows` that see them."""
        tiles = _tiles(q, rows * group, value_width)
        grid = (triton.cdiv(rows * group, tiles["QUERIES"]) * entries, key_heads, splits)
        k, v = ((tensor, *tensor.stride()[:3]) for tensor in (tensors[0], tensors[-1]))
        lengths = (batch, rows, keys, window or NO_WINDOW)
        options = {"BLOCK_TOKENS": block_tokens, "IS_LATENT": len(tensors) == 1, **constants, **tiles}
        _over_keys[grid]((q, *q.stride()[:2]), k, v, outs, lses, table, *lengths, scale, **options)

    launch(pool, 1, batch, (tables.blocks, tables.lengths), tables.blocks.size(1), tables.block_tokens)
    for span, page in pages:
        span_rows, tensors = tables.spans[span], page.tensors
        table: tuple[Tensor, ...] = (span_rows.rows, span_rows.places)
        if window:
            tensors = tuple(tensor[:, :, -window:] for tensor in tensors)
            table += (tables.positions, tables.positions_in(span, page)[-window:])
        launch(tensors, len(span_rows.rows), 1, table, tensors[0].size(2), 0)

    out, lse = q.new_empty(batch, heads, value_width), lses.new_empty(batch, heads)
    columns = min(_MERGED_COLUMNS, padded(value_width))
    grid = (batch * heads, triton.cdiv(value_width, columns))
    _merge[grid](outs, lses, out, lse, splits, WIDTH=value_width, COLUMNS=columns, SPLITS=_MOST_SPLITS)
    return out, lse


def _splits(q: Tensor, tables: BatchTables, key_heads: int, window: int | None) -> int:
    """Return into how many runs the keys are cut. One page must fill the GPU, but a short run is not worth a merge."""
    queries = max((len(span.rows) for span in tables.spans), default=1) * q.size(1) // key_heads
    programs = key_heads * triton.cdiv(queries, _tiles(q, queries, q.size(2))["QUERIES"])
    to_fill = _PROGRAMS_PER_MULTIPROCESSOR * gpu_properties(q.device).multi_processor_count // programs
    keys = min(window or NO_WINDOW, max(tables.longest_span, tables.blocks.size(1) * tables.block_tokens))
    return max(1, min(to_fill, keys // _LEAST_KEYS_PER_SPLIT, _MOST_SPLITS))


def _tiles(q: Tensor, queries: int, value_width: int) -> dict[str, int]:
    """Return the queries of a program and the keys of each step of its loop, so that they fit in shared memory."""
    row_bytes = padded(value_width) * q.element_size()
    is_large = has_large_shared_memory(q.device)
    most_queries = 64 if row_bytes <= 512 else 32 if is_large else 16
    keys = 64 if row_bytes <= 256 else 32
    stages = 3 if is_large else 2
    queries = min(padded(queries), most_queries)
    return {
        "QUERIES": queries,
        "KEYS": keys,
        "num_warps": 8 if queries * row_bytes > 2**14 else 4,
        "num_stages": stages,
    }


@triton.jit(do_not_specialize=("batch", "rows", "keys", "window"))
def _over_keys(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    outs: tl.tensor,
    lses: tl.tensor,
    table: tl.tuple,
    batch: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    IS_LATENT: tl.constexpr,
    HAS_WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_TILE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Attend over one split of a page or, with `BLOCK_TOKENS`, of one row's blocks.

    For blocks, `table` has the block table, whose width is `keys`, and the rows' lengths. For a page it has the span's
    rows and their places, and with a window also the positions of the rows and of the keys.
    """
    key_head, split = tl.program_id(1), tl.program_id(2)
    tiles = tl.cdiv(rows * GROUP, QUERIES)
    entry = tl.program_id(0) // tiles
    i = tl.program_id(0) % tiles * QUERIES + tl.arange(0, QUERIES)
    is_query = i < rows * GROUP
    head = key_head * GROUP + i % GROUP
    if BLOCK_TOKENS:
        row = entry + tl.zeros_like(i)
        stop = tl.load(table[1] + entry).to(tl.int32) + 1
        start = tl.maximum(0, stop - window)
    else:
        row = tl.load(table[0] + i // GROUP, is_query, 0).to(tl.int32)
        is_query &= tl.load(table[1] + row) == i // GROUP  # padding repeats a row
        start, stop = 0, keys
    run = tl.cdiv(tl.cdiv(stop - start, tl.num_programs(2)), KEYS) * KEYS
    start += split * run
    stop = tl.minimum(stop, start + run)

    q_starts = q[0] + row * q[1] + head * q[2]
    tile_q = load_rows(q_starts, is_query, WIDTH, WIDTH_TILE)
    if TAIL:
        tail_q = load_rows(q_starts + WIDTH, is_query, TAIL, TAIL_TILE)
    slot = (split.to(tl.int64) * batch + row) * (tl.num_programs(1) * GROUP) + head
    if BLOCK_TOKENS:
        out = tl.zeros((QUERIES, WIDTH_TILE), tl.float32)
        best, total = resume_softmax(tl.full((QUERIES,), -float("inf"), tl.float32))
    else:
        out = load_rows(outs + slot * WIDTH, is_query, WIDTH, WIDTH_TILE)
        best, total = resume_softmax(tl.load(lses + slot, is_query, 0.0))

    for first_key in range(start, stop, KEYS):
        j = first_key + tl.arange(0, KEYS)
        is_key = j < stop
        if BLOCK_TOKENS:
            block = tl.load(table[0] + entry * keys + j // BLOCK_TOKENS, is_key, -1)
            is_key &= block >= 0  # another rank may hold the row's blocks
            token = j % BLOCK_TOKENS
        else:
            block = 0
            token = j.to(tl.int64)
        k_starts = k[0] + block * k[1] + key_head.to(tl.int64) * k[2] + token * k[3]
        tile_k = load_rows(k_starts, is_key, WIDTH, WIDTH_TILE)
        products = product(tile_q, tl.trans(tile_k))
        if TAIL:
            products = add_product(products, tail_q, tl.trans(load_rows(k_starts + WIDTH, is_key, TAIL, TAIL_TILE)))
        if IS_LATENT:
            tile_v = tile_k
        else:
            tile_v = load_rows(
                v[0] + block * v[1] + key_head.to(tl.int64) * v[2] + token * v[3], is_key, WIDTH, WIDTH_TILE
            )
        scores = tl.where(is_key[None, :], to_scores(products, scale, SOFTCAP), -float("inf"))
        if HAS_WINDOW and not BLOCK_TOKENS:
            ages = tl.load(table[2] + row)[:, None] - tl.load(table[3] + j, is_key, 0)[None, :]
            scores = tl.where(ages < window, scores, -float("inf"))
        out, best, total = extend_softmax(out, best, total, scores, tile_v)

    out, lse = finish_softmax(out, best, total)
    store_rows(outs + slot * WIDTH, is_query, out, WIDTH, WIDTH_TILE)
    tl.store(lses + slot, lse, is_query)


@triton.jit(do_not_specialize=("splits",))
def _merge(
    outs: tl.tensor,
    lses: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Merge some columns of the splits of one row and head."""
    query = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_split = tl.arange(0, SPLITS) < splits
    slots = tl.arange(0, SPLITS).to(tl.int64) * tl.num_programs(0) + query
    by_split = tl.load(lses + slots, is_split, -float("inf"))
    parts = tl.load(
        outs + slots[:, None] * WIDTH + columns[None, :], is_split[:, None] & (columns < WIDTH)[None, :], 0.0
    )

    best = tl.maximum(tl.max(by_split), -1e30)  # a row may have no key on this rank
    weights = tl.exp(by_split - best)
    total = tl.maximum(tl.sum(weights), 1.0)
    tl.store(out + query * WIDTH + columns, tl.sum(weights[:, None] * parts, 0) / total, columns < WIDTH)
    tl.store(lse + query, best + tl.log(total))
