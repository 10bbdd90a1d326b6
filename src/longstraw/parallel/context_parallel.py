"""Context parallelism: how the tokens of one forward pass are divided among a group's ranks, and moving between them.

In the arguments below, a `local` tensor has this rank's tokens along `axis`, and a `whole` one has all tokens of the
pass. A `partial` one has all tokens, but only this rank's contribution to each, such as attention over its own keys.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longstraw.parallel.groups import RankGroup
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.parallel_layout import part_of


class SequenceShard:
    """This rank's part of the tokens of one forward pass. A layer finds it as `memory.share`.

    In this base class every rank has every token. That is so on a single rank, and in decoding, which has no gradient.
    """

    def __init__(self, cp_group: RankGroup) -> None:
        self.cp_group = cp_group
        self.is_alone = cp_group.size == 1

    @staticmethod
    def of(cp_group: RankGroup, tokens: int) -> "SequenceShard":
        """Divide a pass of `tokens` tokens among the ranks of `cp_group`."""
        return _DividedSequence(cp_group, tokens) if cp_group.size > 1 else SequenceShard(cp_group)

    def total(self, local_tokens: int) -> int:
        """Return how many tokens the pass has, given how many this rank's tensors have."""
        return local_tokens

    def own(self, local_tokens: int) -> range:
        """Return which of the pass's tokens are this rank's, given how many its tensors have."""
        return range(local_tokens)

    def take(self, whole: Tensor, axis: int) -> Tensor:
        """Return this rank's tokens. All ranks get equally many, so the last may be padding, which nothing reads."""
        return whole

    def trim(self, local: Tensor, axis: int) -> Tensor:
        """Return this rank's tokens without the padding that `take` may have added."""
        return local

    def whole(self, local: Tensor, axis: int) -> Tensor:
        """All-gather the tokens, for a result that all ranks use alike. Each rank keeps its own tokens' gradient."""
        return local

    def everywhere(self, local: Tensor) -> Tensor:
        """All-gather `[batch, tokens, ...]`, for a result of which each rank makes its own use. Gradients are added."""
        return local

    def parts(self, partial: Tensor, axis: int) -> Tensor:
        """Return every rank's contribution to this rank's tokens, stacked along a new first axis (an all-to-all)."""
        return self.cp_group.all_gather(partial)

    def summed(self, partial: Tensor, axis: int) -> Tensor:
        """Return the sum of `parts`, with 0 for the padding (a reduce-scatter)."""
        return partial if self.is_alone else self.parts(partial, axis).sum(0)

    def together(self, move: Callable[[Tensor], Tensor], *tensors: Tensor) -> Sequence[Tensor]:
        """Apply the collective `move` to all `tensors` in one call, with no graph.

        They may differ only in their dtype and last axis, along which their bytes are joined.
        """
        if self.is_alone:
            return [move(tensor) for tensor in tensors]
        as_bytes = [_as_bytes(tensor) for tensor in tensors]
        moved = move(torch.cat(as_bytes, -1)).split([part.size(-1) for part in as_bytes], -1)
        results = []
        for part, tensor in zip(moved, tensors, strict=True):
            results.append(part.clone(memory_format=torch.contiguous_format).view(tensor.dtype))
        return results

    def own_heads(self, tensor: Tensor, axis: int) -> Tensor:
        """Return this rank's run of the heads that lie along `axis`."""
        return _padded_part(tensor, axis, self.cp_group.rank, self.cp_group.size)

    def by_head(self, local: Tensor) -> Tensor:
        """Turn this rank's tokens of all heads into all tokens of its own heads, as `[batch, tokens, heads, ...]`."""
        return self.own_heads(local, 2)

    def by_token(self, own_heads: Tensor, heads: int) -> Tensor:
        """Undo `by_head`, for a tensor that has `heads` heads on all ranks together."""
        return own_heads if self.is_alone else _join_parts(self.cp_group.all_gather(own_heads), 2, heads)


class _DividedSequence(SequenceShard):
    """A pass of which each rank has one run of consecutive tokens."""

    def __init__(self, cp_group: RankGroup, tokens: int) -> None:
        super().__init__(cp_group)
        self._tokens = tokens
        self._own = part_of(tokens, cp_group.rank, cp_group.size)

    def total(self, local_tokens: int) -> int:
        return self._tokens

    def own(self, local_tokens: int) -> range:
        return self._own

    def take(self, whole: Tensor, axis: int) -> Tensor:
        return _padded_part(whole, axis, self.cp_group.rank, self.cp_group.size)

    def trim(self, local: Tensor, axis: int) -> Tensor:
        return local.narrow(axis, 0, len(self._own))

    def whole(self, local: Tensor, axis: int) -> Tensor:
        return _join_parts(_AllGather.apply(local, self.cp_group), axis, self._tokens)

    def everywhere(self, local: Tensor) -> Tensor:
        copies = torch.stack([local] * self.cp_group.size)
        return _join_parts(_AllToAll.apply(copies, self.cp_group), 1, self._tokens)

    def parts(self, partial: Tensor, axis: int) -> Tensor:
        ranks = self.cp_group.size
        by_rank = torch.stack([_padded_part(partial, axis, rank, ranks) for rank in range(ranks)])
        return _AllToAll.apply(by_rank, self.cp_group)

    def summed(self, partial: Tensor, axis: int) -> Tensor:
        total = super().summed(partial, axis)
        total.narrow(axis, len(self._own), total.size(axis) - len(self._own)).zero_()
        return total

    def by_head(self, local: Tensor) -> Tensor:
        return _join_parts(self.parts(local, 2), 1, self._tokens)

    def by_token(self, own_heads: Tensor, heads: int) -> Tensor:
        return _join_parts(self.parts(own_heads, 1), 2, heads)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8).view(*tensor.shape[:-1], -1)


def _padded_part(tensor: Tensor, axis: int, rank: int, ranks: int) -> Tensor:
    """Return a rank's run along `axis`, padded to the longest run's length.

    A shorter run is never the last, so the next run's first entry serves as its padding.
    """
    if ranks == 1:
        return tensor
    count = tensor.size(axis)
    longest = ceil_div(count, ranks)
    return tensor.narrow(axis, part_of(count, rank, ranks).start, longest)


def _join_parts(parts: Tensor, axis: int, count: int) -> Tensor:
    """Concatenate the ranks' stacked runs without their padding, into `count` entries along `axis`."""
    runs = []
    for rank, part in enumerate(parts.unbind()):
        runs.append(part.narrow(axis, 0, len(part_of(count, rank, len(parts)))))
    return torch.cat(runs, axis)


class _AllGather(torch.autograd.Function):
    """An all-gather whose result has the same gradient on every rank, so that the backward pass sends nothing."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, cp_group: RankGroup) -> Tensor:
        ctx.rank = cp_group.rank
        return cp_group.all_gather(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[ctx.rank], None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, cp_group: RankGroup) -> Tensor:
        ctx.cp_group = cp_group
        return cp_group.all_to_all(tensor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.cp_group.all_to_all(gradient), None
