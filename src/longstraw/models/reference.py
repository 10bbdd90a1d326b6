"""The frozen reference model of GRPO's KL term and of DPO."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from peft import PeftModel
from torch import Tensor, nn

from longstraw.compat.registries import parameter_slots
from longstraw.models.patching import replaced
from longstraw.models.sharding.weights import frozen_copy


class Reference:
    """The model as it is now. Of a model with an adapter it is the base, unless it `keeps_adapter`."""

    def __init__(self, model: nn.Module, keeps_adapter: bool = False) -> None:
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        self._drops_adapter = isinstance(model, PeftModel) and not keeps_adapter
        self._first_adapter: dict[Tensor | None, nn.Parameter] = {}
        self.module = model
        if isinstance(model, PeftModel) and keeps_adapter:
            self._first_adapter = {weight: nn.Parameter(weight.detach().clone(), False) for weight in trained}
        elif trained and not self._drops_adapter:
            self.module = frozen_copy(model)

    @contextmanager
    def model(self) -> Iterator[nn.Module]:
        """Yield the reference model. With an adapter, the policy cannot be used inside the block."""
        with self._without_adapter() if self._drops_adapter else self._with_first_adapter():
            yield self.module

    @contextmanager
    def _without_adapter(self) -> Iterator[None]:
        assert isinstance(self.module, PeftModel)
        # Switching an adapter back on makes all of it trainable, even parts that its owner froze.
        trainable = [(weight, weight.requires_grad) for weight in self.module.parameters()]
        try:
            with self.module.disable_adapter():
                yield
        finally:
            for weight, requires_grad in trainable:
                weight.requires_grad_(requires_grad)

    @contextmanager
    def _with_first_adapter(self) -> Iterator[None]:
        """Put the copies in the weights' places. The weights are left alone, so open graphs and saves stay valid."""
        with ExitStack() as undo:
            for module in self.module.modules():
                slots = parameter_slots(module)
                for name, weight in list(slots.items()):
                    if weight in self._first_adapter:
                        undo.enter_context(replaced(slots, name, self._first_adapter[weight]))
            yield
