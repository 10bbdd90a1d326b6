"""Llama's gated MLP, whose graph keeps two tensors of its width in place of four."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import silu
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP

from longstraw.models.fused.recognising import is_untouched, runs_the_code_of

_SILU = (torch.nn.SiLU, type(ACT2FN["silu"]))


def fused_mlp(module: Any) -> Callable[[Tensor], Tensor] | None:
    applies = runs_the_code_of(module, LlamaMLP) and type(module.act_fn) in _SILU and is_untouched(module.act_fn)
    return partial(_forward, module) if applies else None


def _forward(module: Any, x: Tensor) -> Tensor:
    gate, up = module.gate_proj(x), module.up_proj(x)
    if not torch.is_grad_enabled():
        return module.down_proj(_gated(gate, up))
    product = _Gated.apply(gate, up)
    version = product._version
    again, place = partial(_gated, gate.detach(), up.detach()), (product.data_ptr(), product.numel())

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        shape = saved.shape
        is_product = (saved.data_ptr(), saved.numel()) == place and saved.is_contiguous() and saved._version == version
        return (lambda: again().reshape(shape)) if is_product else saved.detach().detach

    with saved_tensors_hooks(pack, lambda get: get()):
        return module.down_proj(product)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        of_gate = gradient * up
        return torch.ops.aten.silu_backward(of_gate, gate, grad_input=of_gate), silu(gate).mul_(gradient)
