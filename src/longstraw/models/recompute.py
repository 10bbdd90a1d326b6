"""Building one block's graph at a time. A pass keeps each block's input, and its backward pass runs the block again."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


class PassEnded(Exception):
    """Ends a forward pass early, once nothing that follows is needed."""


def blocks_of(module: nn.Module, layers: Collection[nn.Module]) -> Iterator[nn.Module]:
    """Yield the members of the outermost `ModuleList`s that hold any of the token-mixing `layers`."""
    for child in module.children():
        if not isinstance(child, nn.ModuleList):
            yield from blocks_of(child, layers)
        elif any(part in layers for part in child.modules()):
            yield from (block for block in child if not isinstance(block, nn.ModuleList))


def call_recomputing(
    forward: Callable[..., Any], as_now: AbstractContextManager[Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Call a block's `forward` so that its graph saves nothing. The backward pass calls it again inside `as_now`."""

    def run(*inputs: Any) -> Any:
        try:
            return forward(*inputs, **kwargs)
        except PassEnded:  # to `checkpoint`, the block has to look complete
            return PassEnded

    result = checkpoint(
        run, *args, use_reentrant=False, preserve_rng_state=False, context_fn=lambda: (nullcontext(), as_now)
    )
    if result is PassEnded:
        raise PassEnded
    return result


class Reentrant:
    """A context that can be entered any number of times, as a graph that is kept may be backpropagated again."""

    def __init__(self, new_context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._new_context = new_context

    def __enter__(self) -> None:
        self._context = self._new_context()
        self._context.__enter__()

    def __exit__(self, *exception: Any) -> bool | None:
        return self._context.__exit__(*exception)
