"""A fused forward for Llama's gated MLP, whose graph keeps two tensors of the MLP's width in place of four."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import silu
from transformers.activations import ACT2FN

from longstraw.compat.autograd import edit_count
from longstraw.compat.registries import child_slots, parameter_slots
from longstraw.models.fused.interface import Forward, Fusion, RandomTensor, is_untouched

_SILU_CLASSES = (nn.SiLU, type(ACT2FN["silu"]))
_PARTS = frozenset({"gate_proj", "up_proj", "down_proj", "act_fn"})
_STAND_IN_HIDDEN, _STAND_IN_INNER = 16, 24


def fused_mlp(module: Any) -> Forward | None:
    """Return the fused forward if the module consists of three projections and a SiLU, or else None."""
    if child_slots(module).keys() != _PARTS or parameter_slots(module):
        return None
    if type(module.act_fn) not in _SILU_CLASSES or not is_untouched(module.act_fn):
        return None
    return partial(_forward, module)


def _forward(module: Any, x: Tensor) -> Tensor:
    gate = module.gate_proj(x)
    up = module.up_proj(x)
    if not torch.is_grad_enabled():
        return module.down_proj(_gated(gate, up))
    product = _Gated.apply(gate, up)
    recompute = partial(_gated, gate.detach(), up.detach())
    storage = (product.data_ptr(), product.numel())
    edits = edit_count(product)

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        """Where `down_proj` would save the product, save a function that computes it again."""
        shape = saved.shape
        if (saved.data_ptr(), saved.numel()) == storage and saved.is_contiguous() and edit_count(saved) == edits:
            return lambda: recompute().reshape(shape)
        detached = saved.detach()
        return lambda: detached

    with saved_tensors_hooks(pack, lambda unpack: unpack()):
        return module.down_proj(product)


def mlp_saving_all(module: Any, x: Tensor) -> Tensor:
    """The fused forward of a block that is recomputed. The usual one's hooks would keep tensors past the block."""
    return module.down_proj(_Gated.apply(module.gate_proj(x), module.up_proj(x)))


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


class _Gated(torch.autograd.Function):
    """Computes `silu(gate) * up`, and saves only its inputs."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_gradient = gradient * up
        gate_gradient = torch.ops.aten.silu_backward(gate_gradient, gate, grad_input=gate_gradient)
        return gate_gradient, silu(gate).mul_(gradient)


class _StandInProjection(nn.Module):
    """A projection that has no `weight`. A forward that read it would skip an adapter, so it must fail the check."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.matrix = nn.Parameter(matrix * len(matrix) ** -0.5)

    def forward(self, x: Tensor) -> Tensor:
        return (x.float() @ self.matrix.float()).to(x.dtype)


def _install_stand_ins(module: Any, draw: RandomTensor) -> int:
    child_slots(module).update(
        gate_proj=_StandInProjection(draw(_STAND_IN_HIDDEN, _STAND_IN_INNER)),
        up_proj=_StandInProjection(draw(_STAND_IN_HIDDEN, _STAND_IN_INNER)),
        down_proj=_StandInProjection(draw(_STAND_IN_INNER, _STAND_IN_HIDDEN)),
    )
    return _STAND_IN_HIDDEN


MLP_FUSION = Fusion(fused_mlp, _install_stand_ins)
