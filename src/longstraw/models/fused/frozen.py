"""The product with a weight that is not trained, through oneDNN on the CPUs where that is faster.

In fp32 torch multiplies with MKL, which does not use AVX-512 on AMD's processors and is then under half as fast.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from longstraw.compat.packed_linear import packed_linear
from longstraw.kernels.probing import are_close, seeded_normal
from longstraw.kernels.registry import Candidate, Case, FastPath, Trial

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_LEAST_ROWS, _LEAST_WEIGHTS = 16, 2**16  # a smaller product is quicker to compute than to set up


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `linear(x, weight, bias)`, with a gradient for the weight and the bias if they need one."""
    is_frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    is_large = weight.numel() >= _LEAST_WEIGHTS and x.numel() >= _LEAST_ROWS * x.size(-1)
    is_plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_frozen and is_large and is_plain and (weight.is_contiguous() or weight.t().is_contiguous()):
        return FROZEN_PRODUCTS.choose(Case(x.device, x.dtype))(x, weight, bias)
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


def _suits_onednn(case: Case) -> bool:
    capabilities = torch.cpu.get_capabilities()
    has_idle_units = "AMD" in str(capabilities.get("cpu_name")) and bool(capabilities.get("avx512_f"))
    return case.on_cpu and case.dtype == torch.float32 and has_idle_units


@torch.enable_grad()
def _agrees(product: Linear, case: Case) -> bool:
    draw = seeded_normal(case.device, case.dtype)
    x, weight, bias, gradient = draw(5, 40).requires_grad_(), draw(24, 40), draw(24), draw(5, 24)
    out = product(x, weight, bias)
    return are_close((out, *torch.autograd.grad(out, x, gradient)), (linear(x, weight, bias), gradient @ weight), 1e-6)


def _trial(product: Linear, case: Case) -> Trial:
    draw = seeded_normal(case.device, case.dtype)
    x, weight = draw(512, 1024), draw(2048, 1024)
    return Trial(2 * len(x) * weight.numel(), "FLOP", partial(product, x, weight, None))


FROZEN_PRODUCTS = FastPath[Linear](
    "products with frozen weights",
    [Candidate("oneDNN", lambda _: _FrozenProduct.apply, _suits_onednn)],
    Candidate("torch's operators", lambda _: linear),
    _agrees,
    _trial,
)
