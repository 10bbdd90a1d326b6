"""How the tokens of one forward pass lie on a team's ranks, and moving tensors between the ways that they can lie."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longstraw.parallel.groups import RankGroup
from longstraw.specs.parallel_layout import part_of


class SequenceShard:
    """Every rank has every token. So it is for one rank, and in decoding, which has no gradient."""

    divides = False

    def __init__(self, cp_group: RankGroup) -> None:
        self.cp_group, self.is_alone = cp_group, cp_group.size == 1

    @staticmethod
    def of(cp_group: RankGroup, tokens: int) -> "SequenceShard":
        return _Divided(cp_group, tokens) if cp_group.size > 1 else SequenceShard(cp_group)

    def total(self, here: int) -> int:
        """The tokens of the pass, given how many this rank's tensors have."""
        return here

    def own(self, here: int) -> range:
        """Which of the pass's tokens are this rank's."""
        return range(here)

    def take(self, whole: Tensor, axis: int) -> Tensor:
        """This rank's tokens. All ranks get equally many, so a last one may be filler, which nothing reads."""
        return whole

    def trim(self, here: Tensor, axis: int) -> Tensor:
        """Without the filler."""
        return here

    def whole(self, here: Tensor, axis: int) -> Tensor:
        """All tokens, for a result that every rank then uses in the same way. Each keeps its own part's gradient."""
        return here

    def parts(self, partial: Tensor, axis: int) -> Tensor:
        """Given this rank's partial result for all tokens: every rank's for this rank's, along a new first axis."""
        return self.cp_group.all_gather(partial)

    def together(self, move: Callable[[Tensor], Tensor], *tensors: Tensor) -> Sequence[Tensor]:
        """`move` each, in one collective and with no graph. They may differ only in their type and last axis."""
        if self.is_alone:
            return [move(tensor) for tensor in tensors]
        as_bytes = [tensor.contiguous().flatten().view(torch.uint8).view(*tensor.shape[:-1], -1) for tensor in tensors]
        moved = move(torch.cat(as_bytes, -1)).split([own.size(-1) for own in as_bytes], -1)
        copies = (own.clone(memory_format=torch.contiguous_format) for own in moved)
        return [own.view(tensor.dtype) for own, tensor in zip(copies, tensors, strict=True)]

    def summed(self, partial: Tensor, axis: int) -> Tensor:
        """The sum of `parts`, and 0 for the filler."""
        return partial if self.is_alone else self.parts(partial, axis).sum(0)

    def own_heads(self, tensor: Tensor, axis: int) -> Tensor:
        return _part(tensor, axis, self.cp_group.rank, self.cp_group.size)

    def by_head(self, here: Tensor) -> Tensor:
        """`[batch, tokens, heads, ...]`: from this rank's tokens of all heads to all tokens of its own heads."""
        return self.own_heads(here, 2)

    def by_token(self, own: Tensor, heads: int) -> Tensor:
        """The way back."""
        return own if self.is_alone else _joined(self.cp_group.all_gather(own), 2, heads)


class _Divided(SequenceShard):
    """Each rank has a run of the tokens."""

    divides = True

    def __init__(self, cp_group: RankGroup, tokens: int) -> None:
        super().__init__(cp_group)
        self._tokens, self._own = tokens, part_of(tokens, cp_group.rank, cp_group.size)

    def total(self, here: int) -> int:
        return self._tokens

    def own(self, here: int) -> range:
        return self._own

    def take(self, whole: Tensor, axis: int) -> Tensor:
        return _part(whole, axis, self.cp_group.rank, self.cp_group.size)

    def trim(self, here: Tensor, axis: int) -> Tensor:
        return here.narrow(axis, 0, len(self._own))

    def whole(self, here: Tensor, axis: int) -> Tensor:
        return _joined(_Stack.apply(here, self.cp_group), axis, self._tokens)

    def parts(self, partial: Tensor, axis: int) -> Tensor:
        size = self.cp_group.size
        return _Swap.apply(torch.stack([_part(partial, axis, rank, size) for rank in range(size)]), self.cp_group)

    def summed(self, partial: Tensor, axis: int) -> Tensor:
        total = super().summed(partial, axis)
        total.narrow(axis, len(self._own), total.size(axis) - len(self._own)).zero_()
        return total

    def by_head(self, here: Tensor) -> Tensor:
        return _joined(self.parts(here, 2), 1, self._tokens)

    def by_token(self, own: Tensor, heads: int) -> Tensor:
        return _joined(self.parts(own, 1), 2, heads)


def _part(tensor: Tensor, axis: int, rank: int, ranks: int) -> Tensor:
    """As long as the longest. A shorter run is never the last, so the next one's first entry can fill it."""
    count = tensor.size(axis)
    return tensor if ranks == 1 else tensor.narrow(axis, part_of(count, rank, ranks).start, -(-count // ranks))


def _joined(parts: Tensor, axis: int, count: int) -> Tensor:
    runs = (part_of(count, rank, len(parts)) for rank in range(len(parts)))
    return torch.cat([part.narrow(axis, 0, len(run)) for part, run in zip(parts.unbind(), runs, strict=True)], axis)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, cp_group: RankGroup) -> Tensor:
        ctx.rank = cp_group.rank
        return cp_group.all_gather(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[ctx.rank], None


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, cp_group: RankGroup) -> Tensor:
        ctx.cp_group = cp_group
        return cp_group.all_to_all(tensor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.cp_group.all_to_all(gradient), None
