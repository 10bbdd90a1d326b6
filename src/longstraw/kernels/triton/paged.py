"""Attention of a chunk's queries over one run of keys, which adds to the running output and to the gradients.

Query i sees key j if `0 <= distance + i - j < window`. Tensors are `[batch, heads, tokens, width]`, and keys may have
one batch row for all. The running output, the LSE and the gradients are in fp32, and the LSE is contiguous.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from longstraw.kernels.triton.tiles import (
    LOG2_E,
    NO_WINDOW,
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
    to_scores,
)

_LENGTHS = ("queries", "keys", "distance", "window")  # a new value of one of these needs no new compilation


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    distance: int,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> None:
    """Merge the attention over `k` and `v` into `out` and `lse`."""
    batch, heads, queries, _ = q.shape
    constants = _constants(q, k, softcap) | _tiles(q, is_backward=False)
    k, v = (tensor.expand(batch, -1, -1, -1) for tensor in (k, v))
    grid = (triton.cdiv(queries, constants["OUTER"]), heads, batch)
    lengths = (queries, k.size(2), distance, window or NO_WINDOW)
    assert lse.is_contiguous()
    _forward[grid](*_strided(q, k, v, out), lse, *lengths, scale, HAS_WINDOW=bool(window), **constants)


def add_gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    gradients: tuple[Tensor, ...],
    distance: int,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> None:
    """Add these keys' contribution to `gradients`: that of `q`, and those of `k` and `v` if they are given too."""
    batch, heads, queries, _ = q.shape
    key_rows, key_heads, keys, _ = k.shape
    dq, *dk_and_dv = gradients
    constants = _constants(q, k, softcap) | _tiles(q, is_backward=True)
    k, v = (tensor.expand(batch, -1, -1, -1) for tensor in (k, v))
    lse, expected = lse.contiguous(), lse.new_empty(lse.shape)
    lengths = (queries, keys, distance, window or NO_WINDOW)
    grid = (triton.cdiv(queries, constants["OUTER"]), heads, batch)
    _query_gradient[grid](*_strided(q, k, v, grad, out, dq), lse, expected, *lengths, scale, **constants)
    if dk_and_dv:
        grid = (triton.cdiv(keys, constants["OUTER"]), key_heads, key_rows)
        tensors = (*_strided(q, k, v, grad, *dk_and_dv), lse, expected)
        _key_gradients[grid](*tensors, *lengths, batch // key_rows, scale, **constants)


def _strided(*tensors: Tensor) -> list[tuple[Any, ...]]:
    """Return each tensor with the strides of its batch rows, heads and tokens."""
    return [(tensor, *tensor.stride()[:3]) for tensor in tensors]


def _constants(q: Tensor, k: Tensor, softcap: float | None) -> dict[str, Any]:
    width = q.size(3)
    return {"GROUP": q.size(1) // k.size(1), "WIDTH": width, "TILE": padded(width), "SOFTCAP": softcap or 0.0}


def _tiles(q: Tensor, is_backward: bool) -> dict[str, int]:
    """Return the tokens that a program owns and those of each step of its loop, so that they fit in shared memory."""
    is_wide = padded(q.size(3)) * q.element_size() > 256
    if has_large_shared_memory(q.device):
        forward = (64, 32, 4, 2) if is_wide else (128, 64, 8, 3)
        backward = (64, 32, 8, 2) if is_wide else (128, 32, 8, 3)
    else:
        forward = (64, 32, 4, 1) if is_wide else (64, 64, 4, 2)
        backward = (32, 16, 4, 1) if is_wide else (64, 32, 4, 2)
    return dict(zip(("OUTER", "INNER", "num_warps", "num_stages"), backward if is_backward else forward, strict=True))


@triton.jit
def _starts(strided: tl.tuple, row: tl.tensor, head: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Return the pointers to some tokens of one batch row and head."""
    first = strided[0] + row.to(tl.int64) * strided[1] + head.to(tl.int64) * strided[2]
    return first + tokens.to(tl.int64) * strided[3]


@triton.jit
def _is_visible(ages: tl.tensor, window: tl.tensor) -> tl.tensor:
    return (ages >= 0) & (ages < window)


@triton.jit
def _score_gradient(
    scores: tl.tensor, weights: tl.tensor, surplus: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr
) -> tl.tensor:
    """Return the gradient of q . k. `surplus` is that of the key's weight, less its mean over all keys."""
    gradient = weights * surplus * scale
    if SOFTCAP > 0:  # the cap's slope is 1 - tanh^2
        tanh = scores / (SOFTCAP * LOG2_E)
        gradient *= 1 - tanh * tanh
    return gradient


@triton.jit(do_not_specialize=_LENGTHS)
def _forward(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    lse: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    distance: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HAS_WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    first, head, row = tl.program_id(0) * OUTER, tl.program_id(1), tl.program_id(2)
    i = first + tl.arange(0, OUTER)
    is_query, slots = i < queries, (row * tl.num_programs(1) + head).to(tl.int64) * queries + i
    tile_q = load_rows(_starts(q, row, head, i), is_query, WIDTH, TILE)
    tile_out = load_rows(_starts(out, row, head, i), is_query, WIDTH, TILE)
    best, total = resume_softmax(tl.load(lse + slots, is_query, 0.0))

    # The first loop takes the tiles of keys that all of these queries see, and the second those that need a mask.
    start = tl.maximum(0, distance + first - window + 1)
    middle = start if HAS_WINDOW else tl.maximum(0, tl.minimum(keys, distance + first + 1)) // INNER * INNER
    stop = tl.minimum(keys, distance + first + OUTER)
    for needs_mask in tl.static_range(2):
        for first_key in range(middle if needs_mask else start, stop if needs_mask else middle, INNER):
            j = first_key + tl.arange(0, INNER)
            tile_k = load_rows(_starts(k, row, head // GROUP, j), j < keys, WIDTH, TILE)
            tile_v = load_rows(_starts(v, row, head // GROUP, j), j < keys, WIDTH, TILE)
            scores = to_scores(product(tile_q, tl.trans(tile_k)), scale, SOFTCAP)
            if needs_mask:
                is_seen = _is_visible(distance + i[:, None] - j[None, :], window) & (j < keys)[None, :]
                scores = tl.where(is_seen, scores, -float("inf"))
            tile_out, best, total = extend_softmax(tile_out, best, total, scores, tile_v)

    tile_out, tile_lse = finish_softmax(tile_out, best, total)
    store_rows(_starts(out, row, head, i), is_query, tile_out, WIDTH, TILE)
    tl.store(lse + slots, tile_lse, is_query)


@triton.jit(do_not_specialize=_LENGTHS)
def _query_gradient(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    grad: tl.tuple,
    out: tl.tuple,
    dq: tl.tuple,
    lse: tl.tensor,
    expected: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    distance: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Add to `dq`, and write `expected`: the mean gradient of a query's weights, which is grad . out."""
    first, head, row = tl.program_id(0) * OUTER, tl.program_id(1), tl.program_id(2)
    i = first + tl.arange(0, OUTER)
    is_query, slots = i < queries, (row * tl.num_programs(1) + head).to(tl.int64) * queries + i
    tile_q = load_rows(_starts(q, row, head, i), is_query, WIDTH, TILE)
    tile_grad = load_rows(_starts(grad, row, head, i), is_query, WIDTH, TILE)
    tile_out = load_rows(_starts(out, row, head, i), is_query, WIDTH, TILE)
    tile_expected = tl.sum(tile_grad.to(tl.float32) * tile_out.to(tl.float32), 1)
    tl.store(expected + slots, tile_expected, is_query)
    tile_lse = tl.load(lse + slots, is_query, float("inf")) * LOG2_E

    tile_dq = tl.zeros((OUTER, TILE), tl.float32)
    start = tl.maximum(0, distance + first - window + 1)
    for first_key in range(start, tl.minimum(keys, distance + first + OUTER), INNER):
        j = first_key + tl.arange(0, INNER)
        tile_k = load_rows(_starts(k, row, head // GROUP, j), j < keys, WIDTH, TILE)
        tile_v = load_rows(_starts(v, row, head // GROUP, j), j < keys, WIDTH, TILE)
        scores = to_scores(product(tile_q, tl.trans(tile_k)), scale, SOFTCAP)
        is_seen = _is_visible(distance + i[:, None] - j[None, :], window) & (j < keys)[None, :]
        weights = tl.where(is_seen, tl.exp2(scores - tile_lse[:, None]), 0.0)
        surplus = product(tile_grad, tl.trans(tile_v)) - tile_expected[:, None]
        tile_dq = add_product(tile_dq, _score_gradient(scores, weights, surplus, scale, SOFTCAP), tile_k)
    add_rows(_starts(dq, row, head, i), is_query, tile_dq, WIDTH, TILE)


@triton.jit(do_not_specialize=(*_LENGTHS, "rows"))
def _key_gradients(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    grad: tl.tuple,
    dk: tl.tuple,
    dv: tl.tuple,
    lse: tl.tensor,
    expected: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    distance: tl.tensor,
    window: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Add to `dk` and `dv`, over all `rows` batch rows and all heads that share the keys. Tiles are keys by queries."""
    first_key, key_head, key_row = tl.program_id(0) * OUTER, tl.program_id(1), tl.program_id(2)
    j = first_key + tl.arange(0, OUTER)
    is_key = j < keys
    tile_k = load_rows(_starts(k, key_row, key_head, j), is_key, WIDTH, TILE)
    tile_v = load_rows(_starts(v, key_row, key_head, j), is_key, WIDTH, TILE)

    tile_dk = tl.zeros((OUTER, TILE), tl.float32)
    tile_dv = tl.zeros((OUTER, TILE), tl.float32)
    start = tl.maximum(0, first_key - distance)
    stop = tl.minimum(queries, first_key + OUTER - 1 + window - distance)
    for sharer in range(rows * GROUP):
        row, head = key_row + sharer // GROUP, key_head * GROUP + sharer % GROUP
        for first in range(start, stop, INNER):
            i = first + tl.arange(0, INNER)
            is_query, slots = i < queries, (row * tl.num_programs(1) * GROUP + head).to(tl.int64) * queries + i
            tile_q = load_rows(_starts(q, row, head, i), is_query, WIDTH, TILE)
            tile_grad = load_rows(_starts(grad, row, head, i), is_query, WIDTH, TILE)
            tile_lse = tl.load(lse + slots, is_query, float("inf")) * LOG2_E
            tile_expected = tl.load(expected + slots, is_query, 0.0)
            scores = to_scores(product(tile_k, tl.trans(tile_q)), scale, SOFTCAP)
            is_seen = _is_visible(distance + i[None, :] - j[:, None], window) & is_key[:, None]
            weights = tl.where(is_seen, tl.exp2(scores - tile_lse[None, :]), 0.0)
            tile_dv = add_product(tile_dv, weights, tile_grad)
            surplus = product(tile_v, tl.trans(tile_grad)) - tile_expected[None, :]
            tile_dk = add_product(tile_dk, _score_gradient(scores, weights, surplus, scale, SOFTCAP), tile_q)
    add_rows(_starts(dk, key_row, key_head, j), is_key, tile_dk, WIDTH, TILE)
    add_rows(_starts(dv, key_row, key_head, j), is_key, tile_dv, WIDTH, TILE)
