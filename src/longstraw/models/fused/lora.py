"""PEFT's plain LoRA layers, with dropout off."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from longstraw.models.fused.recognising import is_untouched


@dataclass(frozen=True)
class FusedLora:
    """PEFT scales and adds the update in two more passes over the output, and keeps an fp32 copy of a 16-bit
    input for the backward pass. Here the update is accumulated by its own matrix product, in the input's type.
    """

    base: Any
    down: Tensor
    up: Tensor
    scaling: float

    @classmethod
    def of(cls, module: Any) -> Self | None:
        if type(module) is not lora.Linear or module.disable_adapters or module.merged:
            return None
        active = [name for name in module.active_adapters if name in module.lora_A]
        if len(active) != 1 or active[0] in module.lora_variant:
            return None
        base, down, up = parts = module.base_layer, module.lora_A[active[0]], module.lora_B[active[0]]
        are_plain = all(type(part) in (nn.Linear, Conv1D) and is_untouched(part) for part in parts)
        dropout = module.lora_dropout[active[0]]
        are_plain &= type(dropout) in (nn.Dropout, nn.Identity) and is_untouched(dropout)
        if "forward" in vars(module) or up.bias is not None or not are_plain:
            return None
        return cls(base, down.weight, up.weight, module.scaling[active[0]])

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        out = linear(rows, self._weight, self.base.bias)
        out.addmm_(linear(rows, self.down.to(out.dtype)), self.up.to(out.dtype).t(), alpha=self.scaling)
        return out.view(*x.shape[:-1], -1)

    @torch.no_grad()
    def for_decoding(self, merges: bool) -> Callable[[Tensor], Tensor]:
        """With no gradient. Merged into a 16-bit weight, a small update would round away, so only fp32 is merged."""
        down, up = self.down.to(self._weight.dtype), self.up.to(self._weight.dtype)
        if not merges or self._weight.element_size() < 4:
            return replace(self, down=down, up=up)
        # Stored as [inputs, outputs], a CPU multiplies a few rows by it a third faster.
        merged = (
            self._weight.t().clone(memory_format=torch.contiguous_format).addmm_(down.t(), up.t(), alpha=self.scaling)
        )
        return partial(linear, weight=merged.t(), bias=self.base.bias)

    @property
    def _weight(self) -> Tensor:
        return self.base.weight.t() if type(self.base) is Conv1D else self.base.weight
