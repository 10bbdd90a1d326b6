"""Attention of each query over those of its selected latents that lie in one page.

A program has one query and some of its heads, which all see the same latents. Queries are `[batch, tokens, heads,
width]` and contiguous. A query's selection is in ascending order, so the part of it that is in a page is one run.
A page is `[batch or 1, tokens, width]`. The first channels of a latent are its value, and all of them are its key.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from longstraw.kernels.triton.tiles import (
    LOG2_E,
    add_product,
    add_rows,
    extend_softmax,
    finish_softmax,
    has_large_shared_memory,
    load_rows,
    padded,
    product,
    resume_softmax,
    store_rows,
    widths,
)

_LENGTHS = ("tokens", "count", "page_start", "page_stop")  # a new value of one of these needs no new compilation


def attend(q: Tensor, page: Tensor, page_start: int, selection: Tensor, out: Tensor, lse: Tensor, scale: float) -> None:
    """Merge the attention over the page into the fp32 `out` and `lse`. Its first latent has the index `page_start`."""
    grid, arguments, constants = _launch(q, page, page_start, selection, out.size(3), scale, is_backward=False)
    _forward[grid](*arguments, out, lse, **constants)


def add_gradients(
    grad: Tensor,
    q: Tensor,
    page: Tensor,
    page_start: int,
    selection: Tensor,
    expected: Tensor,
    lse: Tensor,
    dq: Tensor,
    dpage: Tensor | None,
    scale: float,
) -> None:
    """Add the page's contribution to the fp32 `dq`, and to `dpage` if there is one. `expected` is grad . out."""
    grid, arguments, constants = _launch(q, page, page_start, selection, grad.size(3), scale, is_backward=True)
    strided = None if dpage is None else _strided(dpage, len(q))
    _backward[grid](*arguments, grad, expected, lse, dq, strided, **constants)


def _strided(page: Tensor, batch: int) -> tuple[Any, ...]:
    return page, *page.expand(batch, -1, -1).stride()[:2]


def _launch(
    q: Tensor, page: Tensor, page_start: int, selection: Tensor, value_width: int, scale: float, is_backward: bool
) -> tuple[tuple[int, int], tuple[Any, ...], dict[str, int]]:
    """Return the grid, the arguments that both kernels begin with, and their constants."""
    batch, tokens, heads, width = q.shape
    count = selection.size(2)
    if has_large_shared_memory(q.device):
        most_heads, keys, stages = (32, 32, 2) if is_backward else (64, 32, 2)
    else:
        most_heads, keys, stages = (16, 16, 1) if is_backward else (16, 32, 1)
    tile = min(padded(heads), most_heads)
    constants = {"HEADS": heads, "HEAD_TILE": tile, "KEYS": keys, "COUNT_TILE": padded(count)}
    arguments = (q, _strided(page, batch), selection, tokens, count, page_start, page_start + page.size(1), scale)
    options = {**constants, **widths(width, value_width), "num_warps": 8, "num_stages": stages}
    return (batch * tokens, triton.cdiv(heads, tile)), arguments, options


@triton.jit
def _run_in_page(
    selected: tl.tensor, count: tl.tensor, page_start: tl.tensor, page_stop: tl.tensor, COUNT_TILE: tl.constexpr
) -> tl.tuple:
    """Return where the page's indices begin and end in a query's selection."""
    entries = tl.arange(0, COUNT_TILE)
    indices = tl.load(selected + entries, entries < count, page_stop)
    return tl.sum((indices < page_start).to(tl.int32)), tl.sum((indices < page_stop).to(tl.int32))


@triton.jit(do_not_specialize=_LENGTHS)
def _forward(
    q: tl.tensor,
    page: tl.tuple,
    selection: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    page_start: tl.tensor,
    page_stop: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    COUNT_TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_TILE: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64)
    selected = selection + query * count
    start, stop = _run_in_page(selected, count, page_start, page_stop, COUNT_TILE)
    if start == stop:
        return
    heads = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)
    is_head, slots = heads < HEADS, query * HEADS + heads
    tile_q = load_rows(q + slots * (WIDTH + TAIL), is_head, WIDTH, WIDTH_TILE)
    tail_q = load_rows(q + slots * (WIDTH + TAIL) + WIDTH, is_head, TAIL, TAIL_TILE)
    tile_out = load_rows(out + slots * WIDTH, is_head, WIDTH, WIDTH_TILE)
    best, total = resume_softmax(tl.load(lse + slots, is_head, 0.0))

    for first in range(start, stop, KEYS):
        j = first + tl.arange(0, KEYS)
        is_key = j < stop
        indices = tl.load(selected + j, is_key, page_start) - page_start
        starts = page[0] + query // tokens * page[1] + indices.to(tl.int64) * page[2]
        latents = load_rows(starts, is_key, WIDTH, WIDTH_TILE)
        tails = load_rows(starts + WIDTH, is_key, TAIL, TAIL_TILE)
        products = add_product(product(tile_q, tl.trans(latents)), tail_q, tl.trans(tails))
        scores = tl.where(is_key[None, :], products * (scale * LOG2_E), -float("inf"))
        tile_out, best, total = extend_softmax(tile_out, best, total, scores, latents)

    tile_out, tile_lse = finish_softmax(tile_out, best, total)
    store_rows(out + slots * WIDTH, is_head, tile_out, WIDTH, WIDTH_TILE)
    tl.store(lse + slots, tile_lse, is_head)


@triton.jit(do_not_specialize=_LENGTHS)
def _backward(
    q: tl.tensor,
    page: tl.tuple,
    selection: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    page_start: tl.tensor,
    page_stop: tl.tensor,
    scale: tl.tensor,
    grad: tl.tensor,
    expected: tl.tensor,
    lse: tl.tensor,
    dq: tl.tensor,
    dpage: tl.tuple,
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    COUNT_TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_TILE: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64)
    selected = selection + query * count
    start, stop = _run_in_page(selected, count, page_start, page_stop, COUNT_TILE)
    if start == stop:
        return
    heads = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)
    is_head, slots = heads < HEADS, query * HEADS + heads
    tile_q = load_rows(q + slots * (WIDTH + TAIL), is_head, WIDTH, WIDTH_TILE)
    tail_q = load_rows(q + slots * (WIDTH + TAIL) + WIDTH, is_head, TAIL, TAIL_TILE)
    tile_grad = load_rows(grad + slots * WIDTH, is_head, WIDTH, WIDTH_TILE)
    tile_expected = tl.load(expected + slots, is_head, 0.0)
    tile_lse = tl.load(lse + slots, is_head, float("inf")) * LOG2_E

    tile_dq = tl.zeros((HEAD_TILE, WIDTH_TILE), tl.float32)
    tail_dq = tl.zeros((HEAD_TILE, TAIL_TILE), tl.float32)
    for first in range(start, stop, KEYS):
        j = first + tl.arange(0, KEYS)
        is_key = j < stop
        indices = (tl.load(selected + j, is_key, page_start) - page_start).to(tl.int64)
        starts = page[0] + query // tokens * page[1] + indices * page[2]
        latents = load_rows(starts, is_key, WIDTH, WIDTH_TILE)
        tails = load_rows(starts + WIDTH, is_key, TAIL, TAIL_TILE)
        products = add_product(product(tile_q, tl.trans(latents)), tail_q, tl.trans(tails))
        weights = tl.where(is_key[None, :], tl.exp2(products * (scale * LOG2_E) - tile_lse[:, None]), 0.0)
        dproducts = weights * (product(tile_grad, tl.trans(latents)) - tile_expected[:, None]) * scale
        tile_dq = add_product(tile_dq, dproducts, latents)
        tail_dq = add_product(tail_dq, dproducts, tails)
        if dpage is not None:  # a latent's gradient is the sum of its gradient as a key and as a value
            dstarts = dpage[0] + query // tokens * dpage[1] + indices * dpage[2]
            dlatents = add_product(product(tl.trans(dproducts), tile_q), tl.trans(weights), tile_grad)
            add_rows(dstarts, is_key, dlatents, WIDTH, WIDTH_TILE)
            add_rows(dstarts + WIDTH, is_key, product(tl.trans(dproducts), tail_q), TAIL, TAIL_TILE)

    add_rows(dq + slots * (WIDTH + TAIL), is_head, tile_dq, WIDTH, WIDTH_TILE)
    add_rows(dq + slots * (WIDTH + TAIL) + WIDTH, is_head, tail_dq, TAIL, TAIL_TILE)
