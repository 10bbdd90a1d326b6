"""Noticing that a model's weights have changed."""

from collections.abc import Sequence

import torch
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from longstraw.compat.autograd import edit_count
from longstraw.compat.registries import parameter_slots
from longstraw.parallel.shards import local_tensor


class WeightsVersion:
    """The weights and adapter switches as they were when this was made."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._adapted = [module for module in modules if isinstance(module, BaseTunerLayer)]
        self._trained = list({id(p): p for p in self._parameters() if p.requires_grad}.values())
        self._fingerprint = self._take_fingerprint()

    def is_current(self) -> bool:
        return self._take_fingerprint() == self._fingerprint

    def _parameters(self) -> list[nn.Parameter]:
        return [p for module in self._modules for p in parameter_slots(module).values() if p is not None]

    def _take_fingerprint(self) -> tuple[object, ...]:
        # Each forward pass of PEFT's adapter for fused experts reorders their weights and counts as an edit.
        wrapped = {id(layer.get_param()) for layer in self._adapted if isinstance(layer, ParamWrapper)}
        edits = sorted(
            (local_tensor(p).data_ptr(), 0 if p.is_inference() or id(p) in wrapped else edit_count(p))
            for p in self._parameters()
        )
        switches = [
            (
                layer.disable_adapters,
                *layer.active_adapters,
                layer.merged,
                *getattr(layer, "scaling", {}).values(),
            )
            for layer in self._adapted
        ]
        # Fused optimizers and writes through `.data` are not counted as edits, so trained weights are summed too.
        sums = torch.stack([_sum_of_bits(local_tensor(p)) for p in self._trained]).tolist() if self._trained else []
        return edits, switches, sums


def _sum_of_bits(parameter: Tensor) -> Tensor:
    """A wrapping integer sum, which a change in any one bit alters and which needs no copy."""
    word = {2: torch.int16, 4: torch.int32, 8: torch.int64}[parameter.element_size()]
    return parameter.detach().view(word).sum(dtype=word)
