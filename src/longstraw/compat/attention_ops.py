"""torch's fused attention operators, which unlike its public function return the log-sum-exp (LSE) of the scores.

Tensors are `[batch, heads, tokens, width]`, and the LSE is `[batch, heads, queries]`. An operator that was removed
raises AttributeError when it is called, and the registry then goes on to the next kernel.
"""

from importlib import import_module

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


def cudnn_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE. Keys and values may have fewer heads than queries."""
    q, k, v = map(_plainly_strided, (q, k, v))
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        q, k, v, None, True, _NO_DROPOUT, causal, scale=scale
    )
    return out, lse.view(q.shape[:3])


def cudnn_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `q`, `k` and `v`. `out` and `lse` may cover more keys than `k` holds."""
    tensors = map(_plainly_strided, (grad, q, k, v, out, lse.unsqueeze(3)))
    seed = torch.empty((), dtype=torch.long, device=q.device)  # read only under dropout
    lengths = (None, None, q.size(2), k.size(2))
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *tensors, seed, seed, None, *lengths, _NO_DROPOUT, causal, scale=scale
    )


def _plainly_strided(tensor: Tensor) -> Tensor:
    """Give a tensor the one layout of its shape. cuDNN compiles for each layout, and torch's cache ignores some."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def varlen_forward(q: Tensor, k: Tensor, v: Tensor, window: int, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of causal attention under a window, with as many queries as keys."""
    batch, _, tokens, _ = q.shape
    band = {"scale": scale, "window_size_left": window - 1, "window_size_right": 0}
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        *map(_packed, (q, k, v)), *_ragged_lengths(q), _NO_DROPOUT, True, False, **band
    )
    return _unpacked(out, batch), lse.unflatten(1, (batch, tokens)).transpose(0, 1)


def varlen_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, window: int, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `q`, `k` and `v`. `out` and `lse` may cover more keys than `k` holds."""
    tensors = (*map(_packed, (grad, q, k, v, out)), lse.transpose(0, 1).flatten(1).contiguous())
    seed = torch.empty(2, dtype=torch.uint64, device=q.device)  # read only under dropout
    band = {"scale": scale, "window_size_left": window - 1, "window_size_right": 0}
    dq, dk, dv = torch.ops.aten._flash_attention_backward(
        *tensors, *_ragged_lengths(q), _NO_DROPOUT, True, seed, seed[0], **band
    )
    return _unpacked(dq, len(q)), _unpacked(dk, len(q)), _unpacked(dv, len(q))


def _packed(tensor: Tensor) -> Tensor:
    """Lay the batch rows end to end, as `[tokens, heads, width]`."""
    return tensor.transpose(1, 2).flatten(0, 1)


def _unpacked(tensor: Tensor, batch: int) -> Tensor:
    return tensor.unflatten(0, (batch, -1)).transpose(1, 2)


def _ragged_lengths(q: Tensor) -> tuple[Tensor, Tensor, int, int]:
    """Return where each row's queries and keys begin, and the most that a row has of each."""
    batch, _, tokens, _ = q.shape
    starts = torch.arange(0, (batch + 1) * tokens, tokens, dtype=torch.int32, device=q.device)
    return starts, starts, tokens, tokens


def flash3_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE. Keys and values may have fewer heads than queries."""
    import_module("flash_attn_interface")  # which registers the operators
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    out, lse, *_ = torch.ops.flash_attn_3.fwd(q, k, v, softmax_scale=scale, is_causal=causal)
    return out.transpose(1, 2), lse


def flash3_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `q`, `k` and `v`. `out` and `lse` may cover more keys than `k` holds."""
    grad, q, k, v, out = (tensor.transpose(1, 2) for tensor in (grad, q, k, v, out))
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    torch.ops.flash_attn_3.bwd(grad, q, k, v, out, lse.contiguous(), dq, dk, dv, softmax_scale=scale, is_causal=causal)
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)
