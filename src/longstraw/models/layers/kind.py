"""The interface of a layer kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn

from longstraw.models.refusal import refuse
from longstraw.specs.layers import LayerSpec
from longstraw.state.memory import Memory


class Layer(ABC):
    """A stock module that mixes tokens, and how to make it take the earlier ones from a `Memory`."""

    layer_types: ClassVar[tuple[str, ...]] = ()  # the entries of a config's `layer_types` that need this kind
    has_convolution: ClassVar[bool] = False  # a Conv1d in a module of any other kind gets the model refused
    selects_keys: ClassVar[bool] = False  # it is an indexer, which has no gradient and so gets no LoRA
    # Whether it decodes through `Memory.decoding`, or only recalls and carries. A model with any other kind samples in
    # batches of rows that begin together, and copies their state for each token.
    decodes_from_tables: ClassVar[bool] = False

    def __init__(self, module: Any, config: Any) -> None:
        """Refuse here whatever the module does and this kind does not. Its weights may be on the meta device."""
        self.module = module
        self.config = config

    @staticmethod
    @abstractmethod
    def matches(module: Any) -> bool:
        """Return whether `module` is of this kind, going by its parts and not by its family."""

    @abstractmethod
    def spec(self) -> LayerSpec:
        """Return the layer's sizes and FLOPs, for the memory budget and the planner."""

    def specs(self) -> list[LayerSpec]:
        """Return a spec for each memory that the layer takes, in order. Most take one."""
        return [self.spec()]

    @staticmethod
    def selecting_at_most(module: Any, keys: int) -> dict[str, int]:
        """Return the settings under which an indexer selects only about so many tokens."""
        return {}

    @abstractmethod
    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        """Return the attributes, such as `forward`, that the module has while the engine runs it.

        They include either `forward` or the attention function (`ATTEND` in `attention.py`), and they call
        `next_memory` once for each of `specs` in each forward pass.
        """


def has_parts(module: Any, *names: str) -> bool:
    """Return whether the module has all of these attributes, and none of them is None."""
    return all(getattr(module, name, None) is not None for name in names)


def require_plain_convolution(module: Any) -> None:
    """Refuse an adapter on the module's `conv1d`. The stock layer reads only its weight, and would ignore it too."""
    if type(module.conv1d) is not nn.Conv1d:
        refuse(f"it has an adapter on the convolution of {type(module).__name__}")
