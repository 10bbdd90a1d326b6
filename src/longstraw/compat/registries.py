"""The dictionaries in which an `nn.Module` registers its parameters, children and hooks.

Writing to them swaps a part without the checks and registration hooks of `setattr`, and keeps the order of the parts.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from longstraw.compat.lookup import require


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """Return the live dictionary of the module's own parameters. An absent one, such as a bias, is None."""
    return module._parameters


def child_slots(module: nn.Module) -> dict[str, Any]:
    """Return the live dictionary of the module's direct children."""
    return module._modules


@contextmanager
def discarding_new_state_dict_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Remove, on exit, every `state_dict` pre-hook that was registered on `modules` inside the block."""
    earlier = [(module, require(module, "_state_dict_pre_hooks", "shard_weights").copy()) for module in modules]
    try:
        yield
    finally:
        for module, hooks in earlier:
            module._state_dict_pre_hooks = hooks
