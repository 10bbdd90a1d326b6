"""A fused forward for Llama's RMS norm, whose graph keeps the input in its own type and not in fp32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import rms_norm

from longstraw.compat.registries import child_slots, parameter_slots
from longstraw.models.fused.interface import Forward, Fusion, RandomTensor


def fused_norm(module: Any) -> Forward | None:
    """Return the fused forward if the module consists of a weight and an epsilon, or else None."""
    if "variance_epsilon" not in vars(module) or child_slots(module):
        return None
    parameters = parameter_slots(module)
    if parameters.keys() != {"weight"} or parameters["weight"] is None:
        return None
    return partial(_forward, module)


def decoding_norm(module: Any) -> Forward:
    """Return a forward of as few operators as torch allows, with no gradient, for a module that has a fused one.

    A GPU has one kernel for it. On a CPU, x / rms(x) is sqrt(width) x / hypot(|x|, sqrt(width epsilon)).
    """
    weight, epsilon = module.weight, module.variance_epsilon
    width = weight.size(-1)
    scaled_weight = weight.float() * width**0.5
    least_norm = torch.tensor((width * epsilon) ** 0.5, dtype=torch.float32, device=weight.device)

    def forward(x: Tensor) -> Tensor:
        if x.dtype != weight.dtype or x.element_size() > 4 or weight.shape != x.shape[-1:]:
            return type(module).forward(module, x)
        if x.is_cuda:
            return rms_norm(x, (width,), weight, epsilon)
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).hypot_(least_norm)
        return (x / norm).mul_(scaled_weight).to(x.dtype)

    return forward


def _forward(module: Any, hidden_states: Tensor) -> Tensor:
    x, weight = hidden_states, module.weight
    if x.dtype != weight.dtype or x.element_size() > 4 or weight.shape != x.shape[-1:]:
        return type(module).forward(module, x)
    if x.is_cuda and not (weight.requires_grad and torch.is_grad_enabled()):
        return rms_norm(x, weight.shape, None, module.variance_epsilon).to(x.dtype) * weight  # torch has fused it
    if torch.is_grad_enabled():
        return _Norm.apply(x, weight, module.variance_epsilon)
    return _normalize(x, weight, module.variance_epsilon)[0]


def _normalize(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the norm's output, rounded as the stock one is, and each token's factor 1 / rms."""
    wide = x.float()
    mean_square = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.size(-1))
    factor = mean_square.add_(epsilon).rsqrt_()
    return (wide * factor).to(x.dtype).mul_(weight), factor


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out, factor = _normalize(x, weight, epsilon)
        ctx.save_for_backward(x, weight, factor)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """Return the gradients of the input and the weight.

        With r the factor and g the gradient times the weight, x has the gradient r g - r^3 x mean(g x).
        """
        x, weight, factor = ctx.saved_tensors
        x, gradient = x.float(), gradient.float()
        weight_gradient = None
        if ctx.needs_input_grad[1]:
            weight_gradient = (gradient * x).mul_(factor).sum_to_size(weight.shape)
        scaled = (gradient * weight.float()).mul_(factor)
        along_x = (scaled * x).mean(-1, keepdim=True).mul_(factor.square())
        return scaled.addcmul_(x, along_x, value=-1), weight_gradient, None


def _install_stand_ins(module: Any, draw: RandomTensor) -> int:
    width = module.weight.size(-1)
    parameter_slots(module)["weight"] = nn.Parameter(draw(width))
    return width


NORM_FUSION = Fusion(fused_norm, _install_stand_ins)
