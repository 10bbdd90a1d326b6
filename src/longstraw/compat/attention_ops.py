"""torch's fused attention operators, which unlike its public function return the log-sum-exp (LSE) of the scores.

Tensors are `[batch, heads, tokens, width]`, and the LSE is `[batch, heads, queries]`. An operator that was removed
raises AttributeError when it is called, and `attention.select` then goes on to the next kernel.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

_NO_DROPOUT = 0.0
_LSE_ALIGNMENT = 32  # the memory-efficient operator pads the LSE's query axis to a multiple of this, with +inf


def cpu_flash_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE. Keys and values may have fewer heads than queries."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, _NO_DROPOUT, causal, scale=scale)


def cpu_flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `q`, `k` and `v`. `out` and `lse` may cover more keys than `k` holds."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, q, k, v, out, lse, _NO_DROPOUT, causal, scale=scale
    )


def cuda_flash_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE. Keys and values may have fewer heads than queries."""
    out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, _NO_DROPOUT, causal, scale=scale)
    return out, lse


def cuda_flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `q`, `k` and `v`. `out` and `lse` may cover more keys than `k` holds."""
    seed = torch.empty(2, dtype=torch.uint64, device=q.device)  # read only under dropout
    lengths = (None, None, q.size(2), k.size(2))  # no ragged batch: every row has these lengths
    return torch.ops.aten._scaled_dot_product_flash_attention_backward(
        grad, q, k, v, out, lse.contiguous(), *lengths, _NO_DROPOUT, causal, seed, seed[0], scale=scale
    )


def cuda_efficient_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE. Keys and values need as many heads as queries."""
    out, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
        q, k, v, None, True, _NO_DROPOUT, causal, scale=scale
    )
    return out, lse[..., : q.size(2)]


def cuda_efficient_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `q`, `k` and `v`. `out` and `lse` may cover more keys than `k` holds."""
    lse = pad(lse, (0, -q.size(2) % _LSE_ALIGNMENT), value=torch.inf).contiguous()
    # The operator takes the output's memory to be [batch, tokens, heads, width], as its forward pass leaves it.
    out = out.transpose(1, 2).contiguous().transpose(1, 2)
    seed = torch.empty((), dtype=torch.long)  # read only under dropout
    dq, dk, dv, _ = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
        grad, q, k, v, None, out, lse, seed, seed, _NO_DROPOUT, [True, True, True, False], causal, scale=scale
    )
    return dq, dk, dv


def cpu_flash_masked(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE, with `bias` added to the scores."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)


def cuda_efficient_masked(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE, with `bias` added to the scores. Each row of `bias` must be aligned."""
    bias = bias.expand(*q.shape[:3], k.size(2))
    out, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, scale=scale)
    return out, lse[..., : q.size(2)]
