"""A leaner forward pass for PEFT's plain LoRA layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D


def lean_lora_forward(module: Any) -> Callable[[Tensor], Tensor] | None:
    """The same function as `module`'s own forward with dropout off, or None if it is not plain LoRA.

    PEFT scales and adds the update in two more passes over the output, and keeps an fp32 copy of a 16-bit
    input for the backward pass. Here the update is accumulated by its own matrix product, in the input's type.
    """
    if type(module) is not lora.Linear or module.disable_adapters or module.merged:
        return None
    active = [name for name in module.active_adapters if name in module.lora_A]
    if len(active) != 1 or active[0] in module.lora_variant:
        return None
    base, down, up = module.base_layer, module.lora_A[active[0]], module.lora_B[active[0]]
    if "forward" in vars(module) or up.bias is not None or not all(map(_is_plain_linear, (base, down, up))):
        return None
    return partial(_forward, base, down.weight, up.weight, module.scaling[active[0]])


def _is_plain_linear(module: nn.Module) -> bool:
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module) and not any(hooks)


def _forward(base: Any, down: Tensor, up: Tensor, scaling: float, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    out = linear(rows, base.weight.t() if type(base) is Conv1D else base.weight, base.bias)
    out.addmm_(linear(rows, down.to(out.dtype)), up.to(out.dtype).t(), alpha=scaling)
    return out.view(*x.shape[:-1], -1)
