"""The forms in which a layer sees stored state: pages of state for each token, and boundaries of recurrent state."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from longstraw.state.tiers.base import RowIndex, add_to_rows

Tensors = tuple[Tensor, ...]


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which sums of `dtype` are kept: fp32, or fp64 for fp64."""
    return torch.promote_types(dtype, torch.float32)


def positions_tensor(runs: Iterable[range], device: torch.device) -> Tensor:
    """Return the positions of these runs, in order."""
    parts = [torch.arange(run.start, run.stop, run.step, device=device) for run in runs if run]
    return torch.cat(parts) if parts else torch.empty(0, dtype=torch.long, device=device)


class Page(Protocol):
    """A page is one layer's state for this rank's part of a run of tokens. Tensors are `[1, heads, tokens, width]`."""

    @property
    def local_range(self) -> range:
        """Return its tokens' local indices, which count only the tokens that this rank holds."""
        ...

    @property
    def runs(self) -> Sequence[range]:
        """Return its tokens' positions in the whole sequence, as runs in order, whose step is `stride`."""
        ...

    @property
    def stride(self) -> int:
        """Return how many tokens each entry stands for. A block's entry has the position of its last token."""
        ...

    @property
    def tensors(self) -> Tensors:
        """Fetch the page from its tier, and prefetch the next one. It takes memory for as long as the page is held."""
        ...

    def gather(self, tokens: Tensor) -> Tensors:
        """Fetch only the tokens at these distinct indices into the page."""
        ...

    def add_gradient(self, tokens: RowIndex, *gradients: Tensor) -> None:
        """Add to the gradient of these tokens, one for each of `tensors`. A span that keeps no gradient drops it."""
        ...

    def device_gradients(self) -> Tensors:
        """Return the gradient of each of `tensors` if those lie on the device, for a kernel to add to, or else none."""
        ...


@contextmanager
def accumulating(page: Page, tokens: slice) -> Iterator[Tensors]:
    """Yield tensors to which a kernel adds the gradient of these tokens, whichever tier that gradient is in."""
    if held := page.device_gradients():
        yield tuple(gradient[:, :, tokens] for gradient in held)
        return
    parts = [tensor[:, :, tokens] for tensor in page.tensors]
    totals = tuple(torch.zeros_like(part, dtype=accumulation_dtype(part.dtype)) for part in parts)
    yield totals
    page.add_gradient(tokens, *totals)


@dataclass(frozen=True)
class OwnPage:
    """A `Page` around tensors that are already on the device, such as the new tokens' own. It may have several rows."""

    # Both `local_range` and `runs` begin here, so only the one that the caller counts in is meaningful.
    start: int
    tensors: Tensors
    gradients: Tensors = ()
    stride: int = 1

    @property
    def local_range(self) -> range:
        return range(self.start, self.start + self.tensors[0].size(2))

    @property
    def runs(self) -> Sequence[range]:
        return [self.local_range]

    def gather(self, tokens: Tensor) -> Tensors:
        return tuple(tensor.index_select(2, tokens) for tensor in self.tensors)

    def add_gradient(self, tokens: RowIndex, *gradients: Tensor) -> None:
        for total, gradient in zip(self.gradients, gradients, strict=True):
            add_to_rows(total.movedim(2, 0), tokens, gradient.movedim(2, 0))

    def device_gradients(self) -> Tensors:
        return self.gradients


@dataclass(frozen=True)
class Boundary:
    """A recurrent layer's state between two chunks."""

    tensors: Tensors  # each [1, ...]
    add_gradient: Callable[[Tensors], None] | None  # None where the gradient is dropped
