"""The dictionaries in which an `nn.Module` registers its parameters and children.

Writing to them swaps a part without the checks and registration hooks of `setattr`, and keeps the order of the parts.
"""

from typing import Any

from torch import nn


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """Return the live dictionary of the module's own parameters. An absent one, such as a bias, is None."""
    return module._parameters


def child_slots(module: nn.Module) -> dict[str, Any]:
    """Return the live dictionary of the module's direct children."""
    return module._modules
