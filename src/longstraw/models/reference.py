"""The frozen model that a KL term measures distance from."""

from collections.abc import Iterator
from contextlib import contextmanager

from peft import PeftModel
from torch import nn

from longstraw.models.sharding.weights import frozen_copy


class Reference:
    """With an adapter, the same model with it switched off. Otherwise a copy of the weights as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model if isinstance(model, PeftModel) else frozen_copy(model)

    @contextmanager
    def model(self) -> Iterator[nn.Module]:
        if not isinstance(self._model, PeftModel):
            yield self._model
            return
        # Switching an adapter back on makes all of it trainable, even parts that its owner froze.
        trainable = [(p, p.requires_grad) for p in self._model.parameters()]
        try:
            with self._model.disable_adapter():
                yield self._model
        finally:
            for parameter, requires_grad in trainable:
                parameter.requires_grad_(requires_grad)
