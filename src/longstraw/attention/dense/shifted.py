"""Attention from bfloat16 matrix products, for CPUs on which torch's fused kernel leaves the bfloat16 units idle.

A product is summed in fp32 and then rounded, and a score of 20 would lose 6% of its weight in that rounding. So a few
more columns of the queries, against ones in the keys, subtract each row's shift inside the sum. What is rounded is then
near 0 for the keys that matter. The backward pass subtracts the mean of the weights' gradient in the same way.
"""

import math
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from longstraw.attention.kernel import Gradients, Kernel, repeat_heads, sum_heads
from longstraw.attention.merge import merge_lse
from longstraw.specs.tiles import UNFUSED_SCORES_PER_TILE

_SCORES_PER_THREAD = 2**20  # a tile holds this many scores for each thread
_KEYS_PER_TILE = {False: 1024, True: 256}  # indexed by `causal`; narrow tiles follow the triangle more closely
_LEAST_KEYS_PER_TILE = 128
# The numbers of queries and of scores below which one call of the fused kernel is faster.
_LEAST_FORWARD = (64, 2**18)
_LEAST_BACKWARD = (32, 2**16)
# The padding that holds the shift. An fp32 number takes three bfloat16 columns, and the CPU multiplies them in pairs.
_SHIFT_COLUMNS = (0, 4)
# Every weight is multiplied by this. Rounding is finest at a weight of 1, and most keys are far below their row's best.
_WEIGHT_SCALE = 16

_Index = tuple[slice, slice]  # selects heads and tokens


class Shifted:
    """Attention from bfloat16 products with a shift inside each sum. Small inputs go to the fused kernel."""

    def __init__(self, for_small_inputs: Kernel) -> None:
        self._fused = for_small_inputs

    @staticmethod
    def suits(device: torch.device, dtype: torch.dtype) -> bool:
        """Return whether this kernel beats the fused one, which packs its bfloat16 operands only for AMX."""
        capabilities = torch.cpu.get_capabilities()
        has_only_vectors = bool(capabilities.get("avx512_bf16")) and not capabilities.get("amx_bf16")
        return device.type == "cpu" and dtype == torch.bfloat16 and has_only_vectors

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        if _is_below(q, k, *_LEAST_FORWARD):
            return self._fused.forward(q, k, v, causal, scale)
        shape = q.shape[:3]
        # From here on, the batch rows are more heads: `[batch * heads, tokens, width]`.
        k = repeat_heads(k, q.size(1)).flatten(0, 1)
        v = repeat_heads(v, q.size(1)).flatten(0, 1)
        q = pad(q.flatten(0, 1), _SHIFT_COLUMNS)
        k = pad(k, _SHIFT_COLUMNS, value=1)
        out = q.new_empty(*q.shape[:2], v.size(2), dtype=torch.float32)
        lse = out.new_empty(q.shape[:2])
        for rows, keys, (scores, _) in _tiles(q, k, causal):
            tile_q = q[rows].clone()
            tile_k = k[keys].contiguous()
            # A first product finds each row's shift, and a second one subtracts it before rounding.
            _mask_future(torch.bmm(tile_q, tile_k.mT, out=scores), causal)
            shift = _row_maximum(scores).float() - math.log(_WEIGHT_SCALE) / scale
            weights = _weights(scores, _write_shift(tile_q, shift), tile_k, causal, scale)
            total = weights.sum(-1).float()
            tile_out = (weights @ v[keys]) / total.unsqueeze(-1)
            tile_lse = shift * scale + total.log()
            _, key_tokens = keys
            if key_tokens.start == 0:
                out[rows], lse[rows] = tile_out, tile_lse
            else:
                out[rows], lse[rows] = merge_lse(out[rows], lse[rows], tile_out, tile_lse)
        return out.view(*shape, -1), lse.view(shape)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Gradients:
        if _is_below(q, k, *_LEAST_BACKWARD):
            return self._fused.backward(grad, q, k, v, out, lse, causal, scale)
        batch, heads = q.shape[:2]
        key_heads = k.size(1)
        k, v = repeat_heads(k, heads), repeat_heads(v, heads)
        grad, q, k, v, out, lse = (tensor.flatten(0, 1) for tensor in (grad, q, k, v, out, lse))
        # With P = exp(S - lse): dS = P * (dP - sum_j P_j dP_j), and that sum over all keys is grad . out.
        shifted_grad = _write_shift(pad(grad, _SHIFT_COLUMNS), (grad.float() * out).sum(-1))
        shifted_q = _write_shift(pad(q, _SHIFT_COLUMNS), (lse - math.log(_WEIGHT_SCALE)) / scale)
        padded_k = pad(k, _SHIFT_COLUMNS, value=1)
        padded_v = pad(v, _SHIFT_COLUMNS, value=1)
        dq, dk, dv = lse.new_zeros(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        for rows, keys, (scores, dscores) in _tiles(q, k, causal):
            torch.bmm(shifted_grad[rows], padded_v[keys].mT, out=dscores)
            weights = _weights(scores, shifted_q[rows], padded_k[keys], causal, scale)
            dv[keys] = (grad[rows].mT @ weights).mT
            dk[keys] = (q[rows].mT @ dscores.mul_(weights)).mT
            dq[rows] += dscores @ k[keys]
        dk = dk.float()
        dq = dq.mul_(scale / _WEIGHT_SCALE).unflatten(0, (batch, heads))
        dk = dk.mul_(scale / _WEIGHT_SCALE).unflatten(0, (batch, heads))
        dv = dv.mul_(1 / _WEIGHT_SCALE).unflatten(0, (batch, heads))
        return dq, sum_heads(dk, key_heads), sum_heads(dv, key_heads)


def _is_below(q: Tensor, k: Tensor, queries: int, scores: int) -> bool:
    """Return whether the inputs have fewer queries or fewer scores than these."""
    return q.size(2) < queries or q.shape[:3].numel() * k.size(2) < scores


def _tiles(q: Tensor, k: Tensor, causal: bool) -> Iterator[tuple[_Index, _Index, Tensor]]:
    """Yield the index of each tile's queries, that of its keys, and two buffers of the shape of its scores.

    A tile has some heads, some keys, and all queries that see any of those keys.
    """
    heads, queries, keys = len(q), q.size(1), k.size(1)
    scores_per_tile = min(_SCORES_PER_THREAD * torch.get_num_threads(), UNFUSED_SCORES_PER_TILE)
    keys_that_fit = max(_LEAST_KEYS_PER_TILE, scores_per_tile // queries)
    keys_per_tile = min(_KEYS_PER_TILE[causal], keys, keys_that_fit)
    heads_per_tile = min(heads, max(1, scores_per_tile // (queries * keys_per_tile)))
    while heads % heads_per_tile:  # the product is compiled for each new shape, so all tiles get equally many
        heads_per_tile -= 1
    # glibc would hand several smaller blocks back to the system after each call, and fault them in again.
    buffers = q.new_empty(2, max(scores_per_tile, queries * keys_per_tile))
    for first_head, first_key in product(range(0, heads, heads_per_tile), range(0, keys, keys_per_tile)):
        tile_heads = slice(first_head, first_head + heads_per_tile)
        first_query = first_key if causal else 0
        query_index = (tile_heads, slice(first_query, None))
        key_index = (tile_heads, slice(first_key, first_key + keys_per_tile))
        shape = torch.Size([*q[query_index].shape[:2], k[key_index].size(1)])
        yield query_index, key_index, buffers[:, : shape.numel()].unflatten(1, shape)


def _write_shift(padded: Tensor, shift: Tensor) -> Tensor:
    """Write minus the fp32 `shift` to the last three columns. Each takes what rounding left of the one before."""
    rest = -shift
    for column in padded[..., -3:].unbind(-1):
        rest -= column.copy_(rest)
    return padded


def _weights(buffer: Tensor, shifted_q: Tensor, padded_k: Tensor, causal: bool, scale: float) -> Tensor:
    """Compute the exponential of the shifted scores in `buffer`, and return it."""
    buffer.baddbmm_(shifted_q, padded_k.mT, beta=0, alpha=scale * math.log2(math.e))
    return _mask_future(buffer, causal).exp2_()


def _mask_future(scores: Tensor, causal: bool) -> Tensor:
    """Apply the causal mask in place to a tile whose first query is at its first key."""
    if causal:
        keys = scores.size(2)
        scores[:, :keys] += scores.new_full((keys, keys), -torch.inf).triu_(1)
    return scores


def _row_maximum(scores: Tensor) -> Tensor:
    """Return each row's maximum. Comparing the bits as integers is several times faster than comparing floats."""
    bits = scores.view(torch.int16)
    largest = bits.amax(-1)
    # As integers, negative floats are in reverse order.
    return torch.where(largest >= 0, largest, bits.amin(-1)).view(scores.dtype)
