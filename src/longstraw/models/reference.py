"""The frozen reference model of the KL term."""

from collections.abc import Iterator
from contextlib import contextmanager

from peft import PeftModel
from torch import nn

from longstraw.models.sharding.weights import frozen_copy


class Reference:
    """The model with its adapter switched off or, if it has none, a copy of its weights as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model if isinstance(model, PeftModel) else frozen_copy(model)

    @contextmanager
    def model(self) -> Iterator[nn.Module]:
        """Yield the reference model. With an adapter, the policy cannot be used inside the block."""
        if not isinstance(self._model, PeftModel):
            yield self._model
            return
        # Switching an adapter back on makes all of it trainable, even parts that its owner froze.
        trainable = [(weight, weight.requires_grad) for weight in self._model.parameters()]
        try:
            with self._model.disable_adapter():
                yield self._model
        finally:
            for weight, requires_grad in trainable:
                weight.requires_grad_(requires_grad)
