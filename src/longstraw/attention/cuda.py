"""torch's fused attention kernels for CUDA."""

from torch import Tensor

from longstraw.attention.kernel import Gradients, repeat_heads, sum_heads
from longstraw.compat import attention_ops


class CudaFlash:
    """FlashAttention, which takes 16-bit types on Ampere and later GPUs."""

    name = "CUDA flash"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        return attention_ops.cuda_flash_forward(q, k, v, causal, scale)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Gradients:
        return attention_ops.cuda_flash_backward(grad, q, k, v, out, lse, causal, scale)


class CudaEfficient:
    """Memory-efficient attention, which also takes fp32 and older GPUs. It needs a key head for each query head."""

    name = "CUDA memory-efficient"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        k, v = repeat_heads(k, q.size(1)), repeat_heads(v, q.size(1))
        return attention_ops.cuda_efficient_forward(q, k, v, causal, scale)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Gradients:
        key_heads = k.size(1)
        k, v = repeat_heads(k, q.size(1)), repeat_heads(v, q.size(1))
        dq, dk, dv = attention_ops.cuda_efficient_backward(grad, q, k, v, out, lse, causal, scale)
        return dq, sum_heads(dk, key_heads), sum_heads(dv, key_heads)
