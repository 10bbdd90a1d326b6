"""The interface between a layer and the engine, which takes the place of transformers' `past_key_values`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from longstraw.parallel.context_parallel import SequenceShard
from longstraw.state.decoding import Decoding
from longstraw.state.pages import Page, Tensors


class Past(Protocol):
    """The earlier tokens, as one layer sees them from batch rows that all follow those same tokens."""

    @property
    def start(self) -> int:
        """Return the position of the first new token, whichever rank has it."""
        ...

    @property
    def share(self) -> SequenceShard:
        """Return how the new tokens are divided among the ranks."""
        ...

    def pages(self, since: int = 0) -> Iterable[Page]:
        """Return this rank's pages of the earlier tokens, oldest first, without those that end before `since`."""
        ...

    def reuse(self, compute: Callable[[], Tensors]) -> Tensors:
        """Return what `compute` gives for the new tokens, or what it gave in an earlier pass over the same tokens.

        It is for a result that has no graph, is costly, and is small. Each tensor has the batch as its first axis.
        """
        ...


class Memory(Protocol):
    """A memory stores and returns state for one call of one layer, in the same way in every phase.

    A layer with state for each token uses `keep` and `branches`. A layer with state of a fixed size uses `recall`
    and `carry`. Either of `keep` and `carry` may end the forward pass by raising, once no more state is needed.
    """

    @property
    def share(self) -> SequenceShard:
        """Return how the new tokens are divided among the ranks. A layer is given only this rank's."""
        ...

    @property
    def decoding(self) -> Decoding | None:
        """Return the decoder's tables and pool, or None in every other phase."""
        ...

    def keep(self, *tensors: Tensor, stride: int = 1) -> Tensors:
        """Store the new tokens' state, such as keys and values, each `[batch, heads, tokens, width]`.

        Returns the state of this rank's tokens that are in no page, with the new ones last. Only in decoding are there
        others: the response so far, which the context-parallel group's first rank holds. A kind that
        `decodes_from_tables` finds those through `decoding` instead.

        With a `stride`, the state is that of the blocks which end among the new tokens. While decoding, every row
        gives one as if its token ended a block.
        """
        ...

    def branches(self) -> Sequence[tuple[slice, Past]]:
        """Return the batch rows, grouped by the tokens that they follow. Only decoding can have several groups."""
        ...

    def shared_pages(self, q: Tensor, scale: float) -> Iterable[tuple[slice, Page]]:
        """Return each page of all branches once, after the batch rows that see it. `q` has one query in each row."""
        ...

    def recall(self, *sources: Tensor) -> Tensors | None:
        """Return the recurrent state that the earlier tokens left, each tensor `[batch, ...]`.

        Before the first token it is None, which stands for zeros. `sources` are what the next state is computed from.
        If any of them requires a gradient, so does the recalled state.
        """
        ...

    def carry(self, *tensors: Tensor) -> None:
        """Store the recurrent state that the new tokens leave."""
        ...


def by_branch(memory: Memory, compute: Callable[..., Tensor], *tensors: Tensor, filler: int = 0) -> Tensor:
    """Call `compute` with each branch's rows of `tensors` and its `Past`, and concatenate the results.

    A result that is narrower than the others is padded with `filler`.
    """
    branches = memory.branches()
    if len(branches) == 1:
        _, past = branches[0]
        return compute(*tensors, past)
    results = []
    for rows, past in branches:
        branch_tensors = [tensor[rows] for tensor in tensors]
        results.append(compute(*branch_tensors, past))
    width = max(result.size(-1) for result in results)
    return torch.cat([pad(result, (0, width - result.size(-1)), value=filler) for result in results])


def new_and_kept(past: Past, local_tokens: int, kept_tokens: int) -> tuple[range, range]:
    """Return the positions of the new tokens of all ranks, and those of the tokens that `Memory.keep` returned.

    This rank's layer was given `local_tokens` tokens, and `keep` returned `kept_tokens`.
    """
    new = range(past.start, past.start + past.share.total(local_tokens))
    kept_stop = past.start + past.share.own(local_tokens).stop
    return new, range(kept_stop - kept_tokens, kept_stop)


def own_positions(past: Past, local_tokens: int) -> range:
    """Return the positions of this rank's new tokens, without any padding."""
    own = past.share.own(local_tokens)
    return range(past.start + own.start, past.start + own.stop)


def positions_of(memory: Memory, local_tokens: int, device: torch.device) -> Tensor:
    """Return the positions of the tokens that a layer was given, as `[batch or 1, tokens]`."""
    if memory.decoding:
        return memory.decoding.tables.positions.unsqueeze(1)
    [(_, past)] = memory.branches()
    first = own_positions(past, local_tokens).start
    return torch.arange(first, first + local_tokens, device=device).unsqueeze(0)


def preceded(memory: Memory, inputs: Tensor, count: int) -> Tensor:
    """Return `[batch, tokens, width]` with the `count` tokens before them in front, and carry the last so many.

    Before the first token they are zeros. It is all the state of a layer that looks back only so far.
    """
    whole = memory.share.everywhere(inputs)
    (earlier,) = memory.recall(whole) or (whole.new_zeros(len(whole), count, whole.size(2)),)
    joined = torch.cat([earlier, whole], dim=1)
    memory.carry(joined[:, whole.size(1) :])
    return joined.narrow(1, memory.share.own(inputs.size(1)).start, count + inputs.size(1))
