"""Noticing that a model's weights have changed."""

from collections.abc import Iterator, Sequence

import torch
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from longstraw.compat.autograd import edit_count
from longstraw.compat.registries import parameter_slots
from longstraw.parallel.shards import local_tensor


class WeightsVersion:
    """A fingerprint of a model's weights and adapter switches, taken when this object is made."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._adapted = [module for module in modules if isinstance(module, BaseTunerLayer)]
        self._trained = list(dict.fromkeys(weight for weight in self._parameters() if weight.requires_grad))
        self._fingerprint = self._take_fingerprint()

    def is_current(self) -> bool:
        """Return whether the weights and adapter switches are still as they were."""
        return self._take_fingerprint() == self._fingerprint

    def _parameters(self) -> Iterator[nn.Parameter]:
        for module in self._modules:
            for weight in parameter_slots(module).values():
                if weight is not None:
                    yield weight

    def _take_fingerprint(self) -> tuple[object, ...]:
        return self._edit_counts(), self._switches(), self._checksums()

    def _edit_counts(self) -> list[tuple[int, int]]:
        """Return each weight's address, and how often it was written to in place."""
        # Each forward pass of PEFT's adapter for fused experts reorders their weights and counts as an edit.
        wrapped = {id(layer.get_param()) for layer in self._adapted if isinstance(layer, ParamWrapper)}
        counts = []
        for weight in self._parameters():
            is_counted = not weight.is_inference() and id(weight) not in wrapped
            counts.append((local_tensor(weight).data_ptr(), edit_count(weight) if is_counted else 0))
        return sorted(counts)

    def _switches(self) -> list[tuple[object, ...]]:
        """Return the state of each adapted layer: which adapters are on or merged, and how they are scaled."""
        switches: list[tuple[object, ...]] = []
        for layer in self._adapted:
            scalings = getattr(layer, "scaling", {}).values()
            switches.append((layer.disable_adapters, *layer.active_adapters, layer.merged, *scalings))
        return switches

    def _checksums(self) -> list[int]:
        """Return a sum of each trained weight, since fused optimizers and writes through `.data` count as no edit."""
        if not self._trained:
            return []
        return torch.stack([_sum_of_bits(local_tensor(weight)) for weight in self._trained]).tolist()


def _sum_of_bits(parameter: Tensor) -> Tensor:
    """Return a wrapping integer sum of the tensor, which a change in any one bit alters and which needs no copy."""
    word = {2: torch.int16, 4: torch.int32, 8: torch.int64}[parameter.element_size()]
    return parameter.detach().view(word).sum(dtype=word)
