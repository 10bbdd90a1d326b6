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

_SCORES_PER_THREAD = 2**20  # of a tile
_KEYS_PER_TILE = {False: 1024, True: 256}  # by "causal", whose tiles step down the triangle
_LEAST_KEYS_PER_TILE = 128
_LEAST_FORWARD, _LEAST_BACKWARD = (64, 2**18), (32, 2**16)  # queries and scores, below which one fused call wins
_MORE_COLUMNS = (0, 4)  # as padding. Three hold an fp32 number, and the units take pairs.
_LIFT = 16  # the weight of a key at its row's shift. Rounding is finest at a weight of 1, and most keys are far below.

_Index = tuple[slice, slice]  # of heads and tokens


class Shifted:
    name = "shifted"

    def __init__(self, for_small_inputs: Kernel) -> None:
        self._fused = for_small_inputs

    @staticmethod
    def suits(device: torch.device, dtype: torch.dtype) -> bool:
        """torch's kernel packs its operands only for AMX."""
        units = torch.cpu.get_capabilities()
        has_only_vectors = bool(units.get("avx512_bf16")) and not units.get("amx_bf16")
        return device.type == "cpu" and dtype == torch.bfloat16 and has_only_vectors

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        if _is_below(q, k, *_LEAST_FORWARD):
            return self._fused.forward(q, k, v, causal, scale)
        shape, (k, v) = q.shape[:3], (repeat_heads(tensor, q.size(1)).flatten(0, 1) for tensor in (k, v))
        q, k = pad(q.flatten(0, 1), _MORE_COLUMNS), pad(k, _MORE_COLUMNS, value=1)
        out = q.new_empty(*q.shape[:2], v.size(2), dtype=torch.float32)
        lse = out.new_empty(q.shape[:2])
        for rows, keys, (scores, _) in _tiles(q, k, causal):
            own_q, own_k = q[rows].clone(), k[keys].contiguous()
            _masked(torch.bmm(own_q, own_k.mT, out=scores), causal)
            shift = _largest(scores).float() - math.log(_LIFT) / scale
            weights = _weights(scores, _less(own_q, shift), own_k, causal, scale)
            total = weights.sum(-1).float()
            part = (weights @ v[keys]) / total.unsqueeze(-1), shift * scale + total.log()
            out[rows], lse[rows] = merge_lse(out[rows], lse[rows], *part) if keys[1].start else part
        return out.view(*shape, -1), lse.view(shape)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Gradients:
        if _is_below(q, k, *_LEAST_BACKWARD):
            return self._fused.backward(grad, q, k, v, out, lse, causal, scale)
        (batch, heads), key_heads = q.shape[:2], k.size(1)
        k, v = repeat_heads(k, heads), repeat_heads(v, heads)
        grad, q, k, v, out, lse = (tensor.flatten(0, 1) for tensor in (grad, q, k, v, out, lse))
        # With P = exp(S - lse): dS = P * (dP - sum_j P_j dP_j), and that sum over all keys is grad . out.
        shifted_grad = _less(pad(grad, _MORE_COLUMNS), (grad.float() * out).sum(-1))
        shifted_q = _less(pad(q, _MORE_COLUMNS), (lse - math.log(_LIFT)) / scale)
        wide_k, wide_v = pad(k, _MORE_COLUMNS, value=1), pad(v, _MORE_COLUMNS, value=1)
        dq, dk, dv = lse.new_zeros(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        for rows, keys, (scores, dscores) in _tiles(q, k, causal):
            torch.bmm(shifted_grad[rows], wide_v[keys].mT, out=dscores)
            weights = _weights(scores, shifted_q[rows], wide_k[keys], causal, scale)
            dv[keys] = (grad[rows].mT @ weights).mT
            dk[keys] = (q[rows].mT @ dscores.mul_(weights)).mT
            dq[rows] += dscores @ k[keys]
        factors = ((dq, scale), (dk.float(), scale), (dv, 1))
        dq, dk, dv = (tensor.mul_(factor / _LIFT).unflatten(0, (batch, heads)) for tensor, factor in factors)
        return dq, sum_heads(dk, key_heads), sum_heads(dv, key_heads)


def _is_below(q: Tensor, k: Tensor, queries: int, scores: int) -> bool:
    return q.size(2) < queries or q.shape[:3].numel() * k.size(2) < scores


def _tiles(q: Tensor, k: Tensor, causal: bool) -> Iterator[tuple[_Index, _Index, Tensor]]:
    """Each tile's queries, its keys, and room for two sets of its scores. A causal one begins at its first key."""
    most = min(_SCORES_PER_THREAD * torch.get_num_threads(), UNFUSED_SCORES_PER_TILE)
    width = min(_KEYS_PER_TILE[causal], k.size(1), max(_LEAST_KEYS_PER_TILE, most // q.size(1)))
    fitting = range(1, max(1, most // (q.size(1) * width)) + 1)
    at_once = max(count for count in fitting[: len(q)] if len(q) % count == 0)  # each new shape is compiled
    # glibc would hand several smaller blocks back to the system after each call, and fault them in again.
    room = q.new_empty(2, max(most, q.size(1) * width))
    for head, first in product(range(0, len(q), at_once), range(0, k.size(1), width)):
        heads = slice(head, head + at_once)
        rows, keys = (heads, slice(first if causal else 0, None)), (heads, slice(first, first + width))
        shape = torch.Size([*q[rows].shape[:2], k[keys].size(1)])
        yield rows, keys, room[:, : shape.numel()].unflatten(1, shape)


def _less(wide: Tensor, shift: Tensor) -> Tensor:
    """Writes minus the fp32 `shift` to the last three columns. Each takes what rounding left of the one before."""
    rest = -shift
    for column in wide[..., -3:].unbind(-1):
        rest -= column.copy_(rest)
    return wide


def _weights(room: Tensor, shifted_q: Tensor, wide_k: Tensor, causal: bool, scale: float) -> Tensor:
    return _masked(room.baddbmm_(shifted_q, wide_k.mT, beta=0, alpha=scale * math.log2(math.e)), causal).exp2_()


def _masked(scores: Tensor, causal: bool) -> Tensor:
    if causal:
        keys = scores.size(2)
        scores[:, :keys] += scores.new_full((keys, keys), -torch.inf).triu_(1)
    return scores


def _largest(scores: Tensor) -> Tensor:
    """Of each row, from its bits, which is several times faster. As integers, negative floats are in reverse order."""
    bits = scores.view(torch.int16)
    most = bits.amax(-1)
    return torch.where(most >= 0, most, bits.amin(-1)).view(scores.dtype)
