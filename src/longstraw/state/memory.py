"""All that a layer knows of the engine: its memory of the tokens before the new ones."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from longstraw.parallel.context_parallel import SequenceShard
from longstraw.state.pages import Page, Tensors


class Past(Protocol):
    """What lies before some rows that follow the same tokens."""

    @property
    def start(self) -> int:
        """The position of the first new token, on whichever rank."""
        ...

    @property
    def share(self) -> SequenceShard: ...

    def pages(self, since: int = 0) -> Iterable[Page]:
        """This rank's state of the earlier tokens, leaving out pages that end before `since`."""
        ...


class Memory(Protocol):
    """Serves one call of one layer, the same way in every phase.

    A layer with state for each token uses `keep` and `branches`. A layer with state of a fixed size uses `recall`
    and `carry`. Either of `keep` and `carry` may end the forward pass by raising, once no more state is needed.
    """

    @property
    def share(self) -> SequenceShard:
        """How the new tokens lie on the ranks. A layer is given this rank's."""
        ...

    def keep(self, *tensors: Tensor) -> Tensors:
        """Take the new tokens' state, each `[batch, heads, tokens, width]`.

        Returns that of this rank's tokens that are in no page, the new ones last. Only in decoding are there others,
        and there they are all the first rank's.
        """
        ...

    def branches(self) -> Sequence[tuple[slice, Past]]:
        """The rows, by what lies before them. Only in decoding can there be several branches."""
        ...

    def shared_pages(self, q: Tensor, scale: float) -> Iterable[tuple[slice, Page]]:
        """For one query a row: each page of all branches once, with the rows that see it."""
        ...

    def recall(self, *sources: Tensor) -> Tensors | None:
        """The state that the earlier tokens left, each `[batch, ...]`, or None before the first token, where it is 0.

        `sources` are what the next state is computed from. If any has a gradient, so has the recalled state.
        """
        ...

    def carry(self, *tensors: Tensor) -> None:
        """Take the state that the new tokens leave."""
        ...


def by_branch(memory: Memory, compute: Callable[..., Tensor], *tensors: Tensor, filler: int = 0) -> Tensor:
    """`compute` takes a branch's rows of each tensor, and its `Past`. A narrower result gets `filler`."""
    branches = memory.branches()
    if len(branches) == 1:
        return compute(*tensors, branches[0][1])
    results = [compute(*(tensor[rows] for tensor in tensors), past) for rows, past in branches]
    width = max(result.size(-1) for result in results)
    return torch.cat([pad(result, (0, width - result.size(-1)), value=filler) for result in results])


def new_and_kept(past: Past, here: int, kept: int) -> tuple[range, range]:
    """The positions of the new tokens of all ranks, given this rank's count, and of the `kept` that `keep` returned."""
    stop = past.start + past.share.own(here).stop
    return range(past.start, past.start + past.share.total(here)), range(stop - kept, stop)
