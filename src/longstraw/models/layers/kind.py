"""The interface of a layer kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from longstraw.specs.layers import LayerSpec
from longstraw.state.memory import Memory


class Layer(ABC):
    """A stock module that mixes tokens, and how to make it take the earlier ones from a `Memory`."""

    layer_types: ClassVar[tuple[str, ...]] = ()  # the entries of a config's `layer_types` that need this kind
    has_convolution: ClassVar[bool] = False  # a Conv1d in a module of any other kind gets the model refused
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

    @abstractmethod
    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        """Return the attributes, such as `forward`, that the module has while the engine runs it.

        They include either `forward` or the attention function (`ATTEND` in `attention.py`), and that one calls
        `next_memory` once in each forward pass.
        """


def has_parts(module: Any, *names: str) -> bool:
    """Return whether the module has all of these attributes, and none of them is None."""
    return all(getattr(module, name, None) is not None for name in names)
