"""torch's fused attention kernels for CUDA."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from longstraw.attention.kernel import Gradients, repeat_heads, sum_heads


class CudaFlash:
    """FlashAttention: 16-bit types, on Ampere and later."""

    name = "CUDA flash"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Gradients:
        seed = torch.empty(2, dtype=torch.uint64, device=q.device)  # read only under dropout
        lengths = (None, None, q.size(2), k.size(2))  # no ragged batch: every row has these lengths
        return torch.ops.aten._scaled_dot_product_flash_attention_backward(
            grad, q, k, v, out, lse.contiguous(), *lengths, 0.0, causal, seed, seed[0], scale=scale
        )


class CudaEfficient:
    """Memory-efficient attention: fp32 too, and older GPUs. It wants a key head for each query head."""

    name = "CUDA memory-efficient"
    _LSE_ALIGNMENT = 32  # the kernel pads the LSE's query axis to a multiple of this, with +inf

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        k, v = repeat_heads(k, q.size(1)), repeat_heads(v, q.size(1))
        out, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            q, k, v, None, True, 0.0, causal, scale=scale
        )
        return out, lse[..., : q.size(2)]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Gradients:
        key_heads = k.size(1)
        k, v = repeat_heads(k, q.size(1)), repeat_heads(v, q.size(1))
        lse = pad(lse, (0, -q.size(2) % self._LSE_ALIGNMENT), value=torch.inf).contiguous()
        # The kernel takes the output's memory to be [batch, tokens, heads, width], as its forward leaves it.
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
        seed = torch.empty((), dtype=torch.long)  # read only under dropout
        dq, dk, dv, _ = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
            grad, q, k, v, None, out, lse, seed, seed, 0.0, [True, True, True, False], causal, scale=scale
        )
        return dq, sum_heads(dk, key_heads), sum_heads(dv, key_heads)
