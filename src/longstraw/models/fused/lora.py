"""A fused forward for PEFT's plain LoRA layers, with dropout off."""

from dataclasses import dataclass
from typing import Any, Self

from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from longstraw.compat.registries import parameter_slots
from longstraw.models.fused.frozen import frozen_linear
from longstraw.models.fused.interface import Fusion, RandomTensor, is_untouched

_STAND_IN_INPUTS, _STAND_IN_OUTPUTS = 16, 24


@dataclass(frozen=True)
class FusedLora:
    """A LoRA layer whose update is accumulated by its own matrix product, in the input's type.

    PEFT scales and adds the update in two more passes over the output, and keeps an fp32 copy of a 16-bit input for
    the backward pass.
    """

    base: Any
    down: Tensor  # LoRA's A
    up: Tensor  # LoRA's B
    scaling: float

    @classmethod
    def of(cls, module: Any) -> Self | None:
        """Return the fused forward if the module is a linear layer with one plain, active adapter, or else None."""
        if type(module) is not lora.Linear or module.disable_adapters or module.merged:
            return None
        active = _active_adapters(module)
        if len(active) != 1 or active[0] in module.lora_variant:
            return None
        name = active[0]
        base, down, up = module.base_layer, module.lora_A[name], module.lora_B[name]
        for part in (base, down, up):
            if type(part) not in (nn.Linear, Conv1D) or not is_untouched(part):
                return None
        dropout = module.lora_dropout[name]
        if type(dropout) not in (nn.Dropout, nn.Identity) or not is_untouched(dropout) or up.bias is not None:
            return None
        return cls(base, down.weight, up.weight, module.scaling[name])

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        out = frozen_linear(rows, self.weight, self.base.bias)
        out.addmm_(linear(rows, self.down.to(out.dtype)), self.up.to(out.dtype).t(), alpha=self.scaling)
        return out.view(*x.shape[:-1], -1)

    @property
    def weight(self) -> Tensor:
        """The base layer's weight, as `[outputs, inputs]`."""
        return self.base.weight.t() if type(self.base) is Conv1D else self.base.weight


def _active_adapters(module: Any) -> list[str]:
    return [name for name in module.active_adapters if name in module.lora_A]


def _install_stand_ins(module: Any, draw: RandomTensor) -> int:
    """Give the layer small random weights, and return the width of its input.

    The stand-in for B is not zero, as a new adapter's is, so that a wrong formula for the update shows.
    """
    (name,) = _active_adapters(module)
    base, down, up = module.base_layer, module.lora_A[name], module.lora_B[name]
    rank = down.weight.size(0)
    parameter_slots(down)["weight"] = nn.Parameter(draw(rank, _STAND_IN_INPUTS))
    parameter_slots(up)["weight"] = nn.Parameter(draw(_STAND_IN_OUTPUTS, rank) / rank)
    weight = draw(_STAND_IN_OUTPUTS, _STAND_IN_INPUTS)
    if type(base) is Conv1D:
        weight, base.nf = weight.t(), _STAND_IN_OUTPUTS
    parameter_slots(base)["weight"] = nn.Parameter(weight)
    if base.bias is not None:
        parameter_slots(base)["bias"] = nn.Parameter(draw(_STAND_IN_OUTPUTS))
    return _STAND_IN_INPUTS


# It computes the update in the input's type, where PEFT uses fp32, and so it rounds differently.
LORA_FUSION = Fusion(FusedLora.of, _install_stand_ins, is_drop_in=False)
