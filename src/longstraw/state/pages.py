"""State as it is lent to a layer: pages of state for each token, and boundaries of recurrent state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from longstraw.state.tiers.base import Rows, add_to_rows

Tensors = tuple[Tensor, ...]


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums of `dtype` are kept: fp32, or fp64 for fp64."""
    return torch.promote_types(dtype, torch.float32)


class Page(Protocol):
    """One layer's state for this rank's share of a run of tokens. Tensors are `[1, heads, tokens, width]`."""

    @property
    def local_range(self) -> range:
        """Its tokens, as counted among all that this rank holds."""
        ...

    @property
    def runs(self) -> Sequence[range]:
        """Their positions, in order."""
        ...

    @property
    def tensors(self) -> Tensors:
        """Fetches the page from its tier, and starts on the next one. It takes memory for as long as it is held."""
        ...

    def gather(self, tokens: Tensor) -> Tensors:
        """Only the tokens at these distinct indices."""
        ...

    def add_gradient(self, tokens: Rows, *gradients: Tensor) -> None:
        """One for each tensor. It does nothing where the gradient is dropped."""
        ...


@dataclass(frozen=True)
class OwnPage:
    """The new tokens' own state, in the form of a page with several rows. `start` is a position or a place."""

    start: int
    tensors: Tensors
    gradients: Tensors = ()

    @property
    def local_range(self) -> range:
        return range(self.start, self.start + self.tensors[0].size(2))

    @property
    def runs(self) -> Sequence[range]:
        return [self.local_range]

    def gather(self, tokens: Tensor) -> Tensors:
        return tuple(tensor.index_select(2, tokens) for tensor in self.tensors)

    def add_gradient(self, tokens: Rows, *gradients: Tensor) -> None:
        for total, gradient in zip(self.gradients, gradients, strict=True):
            add_to_rows(total.movedim(2, 0), tokens, gradient.movedim(2, 0))


@dataclass(frozen=True)
class Boundary:
    """A recurrent layer's state between two chunks."""

    tensors: Tensors  # each [1, ...]
    add_gradient: Callable[[Tensors], None] | None  # None where the gradient is dropped
