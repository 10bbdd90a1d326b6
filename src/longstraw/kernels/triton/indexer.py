"""An indexer's scores, summed over its heads without any head's own being stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstraw.kernels.triton.tiles import load_rows, padded, product

_MOST_QUERIES = 64
_TILE_BYTES = 2**15  # of the keys that a program holds


def index_scores(q: Tensor, weights: Tensor, k: Tensor) -> Tensor:
    """Return the sum over heads of `weights * relu(q . k)`, as `[batch, queries, keys]` in fp32.

    `q` is `[batch, queries, heads, width]`, with one of `weights` for each head, and `k` `[batch or 1, keys, width]`.
    """
    batch, queries, heads, width = q.shape
    keys = k.size(1)
    scores = q.new_empty(batch, queries, keys, dtype=torch.float32)
    query_tile = min(padded(queries), _MOST_QUERIES)
    key_tile = min(128, _TILE_BYTES // (padded(width) * q.element_size()))
    strided = [(tensor, *tensor.stride()[:3]) for tensor in (q, weights, k.expand(batch, -1, -1))]
    grid = (triton.cdiv(keys, key_tile), triton.cdiv(queries, query_tile), batch)
    constants = {"HEADS": heads, "WIDTH": width, "TILE": padded(width), "QUERIES": query_tile, "KEYS": key_tile}
    _scores[grid](*strided, scores, queries, keys, **constants, num_stages=2)
    return scores


@triton.jit(do_not_specialize=("queries",))
def _scores(
    q: tl.tuple,
    weights: tl.tuple,
    k: tl.tuple,
    scores: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    j = tl.program_id(0).to(tl.int64) * KEYS + tl.arange(0, KEYS)
    i = tl.program_id(1).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    row = tl.program_id(2).to(tl.int64)
    is_query, is_key = i < queries, j < keys
    tile_k = tl.trans(load_rows(k[0] + row * k[1] + j * k[2], is_key, WIDTH, TILE))
    total = tl.zeros((QUERIES, KEYS), tl.float32)
    for head in range(HEADS):
        tile_q = load_rows(q[0] + row * q[1] + i * q[2] + head * q[3], is_query, WIDTH, TILE)
        weight = tl.load(weights[0] + row * weights[1] + i * weights[2] + head * weights[3], is_query, 0.0)
        total += weight.to(tl.float32)[:, None] * tl.maximum(product(tile_q, tile_k), 0.0)
    tl.store(scores + (row * queries + i[:, None]) * keys + j[None, :], total, is_query[:, None] & is_key[None, :])
