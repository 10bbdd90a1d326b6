"""What torch's autograd engine knows about the running backward pass, and about in-place edits."""

from collections.abc import Callable

import torch
from torch import Tensor

from longstraw.compat.lookup import find, require


def is_full_backward() -> bool | None:
    """Return whether the running backward pass fills `.grad` of every leaf, or None if this torch cannot say.

    It is false under `torch.autograd.grad` and `backward(inputs=...)`, which compute only some gradients.
    """
    for path in ("_is_checkpoint_valid", "Variable._execution_engine.is_checkpoint_valid"):
        ask = find(torch.autograd, path)
        if ask is not None:
            return ask()
    return None


def call_after_backward(callback: Callable[[], None]) -> None:
    """Have `callback` called once, when the running backward pass has accumulated all of its gradients."""
    require(torch.autograd, "Variable._execution_engine.queue_callback", "shard_weights")(callback)


def edit_count(tensor: Tensor) -> int:
    """Return a number that grows with every in-place edit of `tensor` or of a view of it, except through `.data`."""
    return tensor._version
