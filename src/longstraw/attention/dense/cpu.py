"""torch's fused flash attention for CPUs."""

import math

import torch
from torch import Tensor

from longstraw.attention.kernel import Gradients, repeat_heads, sum_heads
from longstraw.compat.attention_ops import cpu_flash_backward, cpu_flash_forward
from longstraw.state.pages import accumulation_dtype

_MIN_QUERIES_PER_TASK = 32


class CpuFlash:
    """The CPU operator behind `scaled_dot_product_attention`, with its backward pass spread over more threads."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        return cpu_flash_forward(q, k, v, causal, scale)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Gradients:
        # The backward op runs one task for each batch row and key head, so three key heads leave one of two
        # threads idle for a third of the time, and most of a large CPU idle throughout. Make more tasks.
        key_heads = k.size(1)
        k, v = repeat_heads(k, q.size(1)), repeat_heads(v, q.size(1))
        parts = 1
        if not causal and q.size(0) == 1:
            parts = _query_parts(heads=q.size(1), queries=q.size(2))
        if parts > 1:  # each run of queries becomes a batch row, and all rows see the same keys
            grad, q, out, lse = (t[0].unflatten(1, (parts, -1)).transpose(0, 1) for t in (grad, q, out, lse))
            k = k.expand(parts, -1, -1, -1)
            v = v.expand(parts, -1, -1, -1)
        dq, dk, dv = cpu_flash_backward(grad, q, k, v, out, lse, causal, scale)
        if parts > 1:
            dq = dq.transpose(0, 1).flatten(1, 2).unsqueeze(0)
            dk = dk.sum(0, keepdim=True, dtype=accumulation_dtype(dk.dtype))
            dv = dv.sum(0, keepdim=True, dtype=accumulation_dtype(dv.dtype))
        return dq, sum_heads(dk, key_heads), sum_heads(dv, key_heads)


def _query_parts(heads: int, queries: int) -> int:
    """Return into how many equal runs to cut the queries, so that the tasks divide evenly among the threads."""
    threads = torch.get_num_threads()
    ideal_parts = threads // math.gcd(threads, heads)
    parts = math.gcd(ideal_parts, queries)
    return parts if queries // parts >= _MIN_QUERIES_PER_TASK else 1
