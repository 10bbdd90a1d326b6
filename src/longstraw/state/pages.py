"""The store of one span's pages and gradient pages."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from longstraw.errors import StalePagesError


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums of `dtype` are kept: fp32, or fp64 for fp64."""
    return torch.promote_types(dtype, torch.float32)


@dataclass(frozen=True)
class Page:
    """One layer's state for a run of tokens, lent to attention."""

    start: int  # absolute position of the first token
    tensors: tuple[Tensor, ...]  # each [1, heads, tokens, width]
    add_gradient: Callable[[Sequence[Tensor]], None] | None  # None where the gradient is dropped


class PageStore:
    """Holds positions `start` to `stop` of every layer, in pages of `page_size` tokens.

    A page is larger than a chunk, so that attention makes few kernel calls. Writes and gradient reads
    must not straddle pages.
    """

    def __init__(self, start: int, stop: int, page_size: int, keeps_gradient: bool) -> None:
        self._start, self._stop, self._page_size = start, stop, page_size
        self._keeps_gradient = keeps_gradient
        # Both are keyed by (layer, position of the page's first token).
        self._pages: dict[tuple[int, int], tuple[Tensor, ...]] = {}
        self._gradients: dict[tuple[int, int], tuple[Tensor, ...]] = {}
        self._closed = False

    @property
    def state_bytes(self) -> int:
        return sum(tensor.nbytes for page in self._pages.values() for tensor in page)

    @property
    def has_gradient(self) -> bool:
        return bool(self._gradients)

    def write(self, layer: int, start: int, tensors: Sequence[Tensor]) -> None:
        first, offset = self._locate(start)
        if (layer, first) not in self._pages:
            tokens = min(self._page_size, self._stop - first)
            self._pages[layer, first] = tuple(t.new_empty(1, t.size(1), tokens, t.size(3)) for t in tensors)
        for page, tensor in zip(self._pages[layer, first], tensors, strict=True):
            page.narrow(2, offset, tensor.size(2)).copy_(tensor)

    def pages(self, layer: int, before: int) -> Iterator[Page]:
        """The layer's state at positions under `before`, oldest first."""
        self.require_open()
        for first in range(self._start, min(before, self._stop), self._page_size):
            tensors = tuple(tensor[:, :, : before - first] for tensor in self._pages[layer, first])
            add = partial(self._add_gradient, layer, first) if self._keeps_gradient else None
            yield Page(first, tensors, add)

    def take_gradient(self, layer: int, start: int, stop: int) -> tuple[Tensor, ...] | None:
        """The gradient of one chunk. Chunks are taken last to first, so a page's first one frees it."""
        first, offset = self._locate(start)
        gradients = self._gradients.get((layer, first))
        if gradients is None:
            return None
        if offset == 0:
            del self._gradients[layer, first]
        return tuple(gradient.narrow(2, offset, stop - start) for gradient in gradients)

    def require_open(self) -> None:
        if self._closed:
            raise StalePagesError(
                "This prompt is closed and its pages are gone. Sample, replay and call backward() inside "
                "the `with longstraw.read(...)` block."
            )

    def close(self) -> None:
        self._closed = True
        self._pages.clear()
        self._gradients.clear()

    def _locate(self, position: int) -> tuple[int, int]:
        offset = (position - self._start) % self._page_size
        return position - offset, offset

    def _add_gradient(self, layer: int, first: int, gradients: Sequence[Tensor]) -> None:
        if (layer, first) not in self._gradients:
            self._gradients[layer, first] = tuple(
                torch.zeros_like(t, dtype=accumulation_dtype(t.dtype)) for t in self._pages[layer, first]
            )
        for total, gradient in zip(self._gradients[layer, first], gradients, strict=True):
            total[:, :, : gradient.size(2)].add_(gradient)
