"""Summing the gradients of 16-bit weights in fp32."""

from typing import Self

from torch import Tensor, nn


class GradientSums:
    """A context in which the gradients of 16-bit weights are summed in fp32.

    Autograd adds to a bf16 `.grad` in bf16, where one chunk's share of a thousand would round away. `collect` moves
    such gradients into fp32 sums, and leaving the block puts them back, rounded once.
    """

    def __init__(self, model: nn.Module) -> None:
        self._narrow = [p for p in model.parameters() if p.requires_grad and p.element_size() < 4]
        self._sums: dict[nn.Parameter, Tensor] = {}

    def __enter__(self) -> Self:
        self.collect()
        return self

    def collect(self) -> None:
        for parameter in self._narrow:
            if parameter.grad is None or parameter.grad.element_size() >= 4:
                continue
            if parameter in self._sums:
                self._sums[parameter] += parameter.grad
            else:
                self._sums[parameter] = parameter.grad.float()
            parameter.grad = None

    def __exit__(self, *_exception: object) -> None:
        while self._sums:
            parameter, total = self._sums.popitem()
            parameter.grad = total.to(parameter.dtype)
