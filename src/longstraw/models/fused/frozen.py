"""The product with a weight that is not trained, through oneDNN on the CPUs where that is faster.

In fp32 torch multiplies with MKL, which does not use AVX-512 on AMD's processors and is then under half as fast.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from longstraw.attention.probing import are_close, seeded_normal, why_unusable
from longstraw.compat.packed_linear import packed_linear

_LEAST_ROWS, _LEAST_WEIGHTS = 16, 2**16  # a smaller product is quicker to compute than to set up


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `linear(x, weight, bias)`, with a gradient for the weight and the bias if they need one."""
    is_frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    is_large = weight.numel() >= _LEAST_WEIGHTS and x.numel() >= _LEAST_ROWS * x.size(-1)
    is_plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_frozen and is_large and is_plain and onednn_is_faster():
        return _FrozenProduct.apply(x, weight, bias)
    return linear(x, weight, bias)


def frozen_forward(module: nn.Linear, x: Tensor) -> Tensor:
    """The forward of a plain linear layer."""
    return frozen_linear(x, module.weight, module.bias)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return packed_linear(x, weight, bias).detach()  # it is no view, so that the caller may add to it in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        return packed_linear(gradient, weight.t(), None), None, None


@cache
def onednn_is_faster() -> bool:
    """Go by the processor and not by a timing, so that the same run always rounds alike."""
    capabilities = torch.cpu.get_capabilities()
    return "AMD" in str(capabilities.get("cpu_name")) and bool(capabilities.get("avx512_f")) and _is_correct()


def _is_correct() -> bool:
    def agrees() -> bool:
        draw = seeded_normal(torch.device("cpu"), torch.float32)
        x, weight, bias, gradient = draw(5, 40), draw(24, 40), draw(24), draw(5, 24)
        found = (packed_linear(x, weight, bias), packed_linear(gradient, weight.t(), None))
        return are_close(found, (linear(x, weight, bias), gradient @ weight), 1e-6)

    with torch.no_grad():
        return why_unusable(agrees) is None
