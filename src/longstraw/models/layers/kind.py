"""The interface of a layer kind."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from longstraw.specs.layers import LayerSpec
from longstraw.state.memory import Memory


class Layer(ABC):
    """A stock module that mixes tokens, and how to make it take the earlier ones from a `Memory`."""

    def __init__(self, module: Any, config: Any) -> None:
        """Refuse here whatever the module does and this kind does not. Its weights may be on the meta device."""
        self.module, self.config = module, config

    @staticmethod
    @abstractmethod
    def matches(module: Any) -> bool:
        """Whether `module` is of this kind, going by its parts and not by its family."""

    @abstractmethod
    def spec(self) -> LayerSpec: ...

    @abstractmethod
    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        """Attributes that the module has for the length of one phase. It calls `next_memory` once a forward."""


def has_parts(module: Any, *names: str) -> bool:
    return all(getattr(module, name, None) is not None for name in names)


def names_in_forward(module: Any) -> tuple[str, ...]:
    """The globals and attributes that the module's own `forward` mentions."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code.co_names if code else ()
