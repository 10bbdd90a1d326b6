"""Llama's RMS norm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from longstraw.models.fused.recognising import runs_the_code_of


def fused_norm(module: Any) -> Callable[[Tensor], Tensor] | None:
    return partial(_forward, module) if runs_the_code_of(module, LlamaRMSNorm) else None


def _forward(module: Any, hidden_states: Tensor) -> Tensor:
    x, weight = hidden_states, module.weight
    if x.dtype != weight.dtype or x.element_size() > 4 or weight.shape != x.shape[-1:]:
        return type(module).forward(module, x)
    if torch.is_grad_enabled():
        return _Norm.apply(x, weight, module.variance_epsilon)
    return _normed(x, weight, module.variance_epsilon)[0]


def _normed(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result, rounded as the stock one is, and each token's factor."""
    wide = x.float()
    factor = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.size(-1)).add_(epsilon).rsqrt_()
    return (wide * factor).to(x.dtype).mul_(weight), factor


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out, factor = _normed(x, weight, epsilon)
        ctx.save_for_backward(x, weight, factor)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """With r the factor and g the gradient times the weight, x has the gradient r g - r^3 x mean(g x)."""
        x, weight, factor = ctx.saved_tensors
        x, gradient = x.float(), gradient.float()
        of_weight = (gradient * x).mul_(factor).sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
        scaled = (gradient * weight.float()).mul_(factor)
        along_x = (scaled * x).mean(-1, keepdim=True).mul_(factor.square())
        return scaled.addcmul_(x, along_x, value=-1), of_weight, None
