"""What each fused forward provides, so that it can be compared with the module that it would replace."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from longstraw.compat.modules import hook_slots

Forward = Callable[[Tensor], Tensor]
RandomTensor = Callable[..., Tensor]  # given a shape, it returns standard normal numbers in the type under test


@dataclass(frozen=True)
class Fusion:
    """One kind of fused forward."""

    # Returns the fused forward if the module has the right parts, or else None. It does not judge the module's code.
    build: Callable[[Any], Forward | None]
    # Gives the module small random parts in place of its own, and returns the width of its input. The caller restores
    # the module. The real weights may be sharded, quantized, zero or on the meta device, and are never read.
    install_stand_ins: Callable[[Any, RandomTensor], int]
    # Whether the fused forward must round in 16 bits where the module does. It must also take the same one argument.
    is_drop_in: bool = True


def is_untouched(module: nn.Module) -> bool:
    """Return whether the module has no hook and no forward of its own, either of which a fused forward would skip."""
    return "forward" not in vars(module) and not any(hook_slots(module))
