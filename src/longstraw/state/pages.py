"""The store of one span's pages and gradient pages."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from longstraw.errors import StalePagesError, UserError

Tensors = tuple[Tensor, ...]
_Table = dict[tuple[int, int], Tensors]  # by layer and position


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums of `dtype` are kept: fp32, or fp64 for fp64."""
    return torch.promote_types(dtype, torch.float32)


@dataclass(frozen=True)
class Page:
    """One layer's state for a run of tokens, lent to that layer."""

    start: int  # absolute position of the first token
    tensors: Tensors  # each [1, heads, tokens, width]
    # Gives the tensors that this page's gradient is added to, in place. None where the gradient is dropped.
    gradients: Callable[[], Tensors] | None

    @property
    def positions(self) -> range:
        return range(self.start, self.start + self.tensors[0].size(2))


@dataclass(frozen=True)
class Boundary:
    """A recurrent layer's state between two chunks, lent like a page."""

    tensors: Tensors  # each [1, ...]
    gradients: Callable[[], Tensors] | None


class PageStore:
    """Holds positions `start` to `stop` of every layer: pages of `page_size` tokens, and boundaries.

    A page is larger than a chunk, so that attention makes few kernel calls. Writes and gradient reads
    must not straddle pages.
    """

    def __init__(self, start: int, stop: int, page_size: int, keeps_gradient: bool) -> None:
        self._start, self._stop, self._page_size = start, stop, page_size
        self._keeps_gradient = keeps_gradient
        self._pages: _Table = {}
        self._page_gradients: _Table = {}
        self._boundaries: _Table = {}
        self._boundary_gradients: _Table = {}
        self._closed = False

    @property
    def state_bytes(self) -> int:
        return sum(t.nbytes for table in (self._pages, self._boundaries) for held in table.values() for t in held)

    @property
    def has_gradient(self) -> bool:
        return bool(self._page_gradients or self._boundary_gradients)

    def write(self, layer: int, start: int, tensors: Sequence[Tensor]) -> None:
        first, offset = self._locate(start)
        if (layer, first) not in self._pages:
            tokens = min(self._page_size, self._stop - first)
            self._pages[layer, first] = tuple(t.new_empty(1, t.size(1), tokens, t.size(3)) for t in tensors)
        for page, tensor in zip(self._pages[layer, first], tensors, strict=True):
            page.narrow(2, offset, tensor.size(2)).copy_(tensor)

    def pages(self, layer: int, since: int, before: int) -> Iterator[Page]:
        """The pages that hold any of the positions from `since` and under `before`, oldest first."""
        self.require_open()
        since, before = max(since, self._start), min(before, self._stop)
        for first in range(self._locate(since)[0], before, self._page_size) if since < before else ():
            tensors = tuple(tensor[:, :, : before - first] for tensor in self._pages[layer, first])
            yield Page(first, tensors, self._lend(self._pages, self._page_gradients, layer, first))

    def take_gradient(self, layer: int, start: int, stop: int) -> Tensors | None:
        """The gradient of one chunk. Chunks are taken last to first, so a page's first one frees it."""
        first, offset = self._locate(start)
        gradients = self._page_gradients.get((layer, first))
        if gradients is None:
            return None
        if offset == 0:
            del self._page_gradients[layer, first]
        return tuple(gradient.narrow(2, offset, stop - start) for gradient in gradients)

    def write_boundary(self, layer: int, start: int, stop: int, tensors: Sequence[Tensor]) -> None:
        """The state after the chunk from `start` to `stop`. Only a sweep needs the one before it."""
        if not self._keeps_gradient:
            self._boundaries.pop((layer, start), None)
        self._boundaries[layer, stop] = tuple(tensor.clone() for tensor in tensors)  # a view would hold the chunk

    def boundary(self, layer: int, position: int) -> Boundary:
        self.require_open()
        gradients = self._lend(self._boundaries, self._boundary_gradients, layer, position)
        return Boundary(self._boundaries[layer, position], gradients)

    def take_boundary_gradient(self, layer: int, position: int) -> Tensors | None:
        return self._boundary_gradients.pop((layer, position), None)

    def require_open(self) -> None:
        if self._closed:
            raise StalePagesError(
                "This prompt is closed and its pages are gone. Sample, replay and call backward() inside "
                "the `with longstraw.read(...)` block."
            )

    def close(self) -> None:
        self._closed = True
        for table in (self._pages, self._page_gradients, self._boundaries, self._boundary_gradients):
            table.clear()

    def _locate(self, position: int) -> tuple[int, int]:
        offset = (position - self._start) % self._page_size
        return position - offset, offset

    def _lend(self, state: _Table, gradients: _Table, layer: int, position: int) -> Callable[[], Tensors] | None:
        return partial(self._gradients, state, gradients, (layer, position)) if self._keeps_gradient else None

    def _gradients(self, state: _Table, gradients: _Table, key: tuple[int, int]) -> Tensors:
        self.require_open()
        if not torch.autograd._is_checkpoint_valid():  # false in a pass that computes only some gradients
            raise UserError(
                "torch.autograd.grad and backward(inputs=...) cannot include the prompt's share of the gradient. "
                "Call loss.backward() and then prompt.backward(), and read each weight's .grad."
            )
        if key not in gradients:
            gradients[key] = tuple(torch.zeros_like(t, dtype=accumulation_dtype(t.dtype)) for t in state[key])
        return gradients[key]
