"""Intercepting torch's operators below autograd."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any


def converting_operands(convert: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """Return a context in which every operator but a view gets `convert(x)` in place of each argument `x`.

    Lists of arguments are converted item by item. Autograd does not see the conversion, so it saves the originals.
    """
    # Only models in 16 bits need this, so the private module is imported here.
    from torch.utils._python_dispatch import TorchDispatchMode

    def convert_all(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [convert_all(item) for item in value]
        return convert(value)

    class ConvertingMode(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if op.is_view:
                return op(*args, **kwargs)
            return op(*convert_all(args), **{name: convert_all(value) for name, value in kwargs.items()})

    return ConvertingMode()
