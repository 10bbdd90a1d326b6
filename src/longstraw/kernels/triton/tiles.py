"""What the kernels share: loading a tile of rows, the running softmax, and the limits of the GPU."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in base 2, for which a GPU has an instruction
NO_WINDOW = 2**30

_LEAST_SIDE = 16  # of a matrix product
_LOWEST = tl.constexpr(-1e30)  # stands for an LSE of -inf, from which nothing could be subtracted
_LARGE_SHARED_BYTES = 160 * 1024


def padded(size: int) -> int:
    """Return the side of the least tile that holds `size` elements."""
    return max(_LEAST_SIDE, triton.next_power_of_2(size))


def widths(key_width: int, value_width: int) -> dict[str, int]:
    """Return the constants for keys that have a head as wide as the values, and then a tail, which may be empty."""
    tail = key_width - value_width
    return {"WIDTH": value_width, "WIDTH_TILE": padded(value_width), "TAIL": tail, "TAIL_TILE": padded(tail)}


@cache
def gpu_properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def has_large_shared_memory(device: torch.device) -> bool:
    """Return whether a block may have as much shared memory as on an A100. On an RTX 4090 it has 99 KiB."""
    return gpu_properties(device).shared_memory_per_block_optin >= _LARGE_SHARED_BYTES


@triton.jit
def places(starts: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Return the pointers and the mask of a tile whose rows begin at the pointers `starts`."""
    columns = tl.arange(0, TILE)[None, :]
    return starts[:, None] + columns, is_row[:, None] & (columns < WIDTH)


@triton.jit
def load_rows(starts: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Load a tile, with zeros past its last row and column."""
    pointers, mask = places(starts, is_row, WIDTH, TILE)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def store_rows(starts: tl.tensor, is_row: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    pointers, mask = places(starts, is_row, WIDTH, TILE)
    tl.store(pointers, tile, mask)


@triton.jit
def add_rows(starts: tl.tensor, is_row: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    """Add a tile to rows to which other programs may be adding too."""
    pointers, mask = places(starts, is_row, WIDTH, TILE)
    tl.atomic_add(pointers, tile, mask, sem="relaxed")


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def to_scores(products: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Scale and cap the products of queries and keys, and return them in base 2."""
    if SOFTCAP > 0:  # tanh(x) is 2 sigmoid(2 x) - 1
        scores = (2 * tl.sigmoid(products * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)
    else:
        scores = products * (scale * LOG2_E)
    return scores


@triton.jit
def resume_softmax(lse: tl.tensor) -> tl.tuple:
    """Return the best score and the total weight with which a softmax goes on from an output that has this LSE."""
    return tl.maximum(lse * LOG2_E, _LOWEST), tl.full(lse.shape, 1.0, tl.float32)


@triton.jit
def extend_softmax(out: tl.tensor, best: tl.tensor, total: tl.tensor, scores: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Take a tile of keys into the softmax. `out` is not divided by `total` yet, and both are relative to `best`."""
    new_best = tl.maximum(best, tl.max(scores, 1))
    weights = tl.exp2(scores - new_best[:, None])
    shrink = tl.exp2(best - new_best)
    return add_product(out * shrink[:, None], weights, values), new_best, total * shrink + tl.sum(weights, 1)


@triton.jit
def finish_softmax(out: tl.tensor, best: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Return the output and the LSE, which is -inf for a query that has seen no key."""
    return out / total[:, None], tl.where(best > _LOWEST, (best + tl.log2(total)) / LOG2_E, -float("inf"))
