"""The store of one span's pages, boundaries and their gradients."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from longstraw.compat.autograd import is_full_backward
from longstraw.errors import StalePagesError, UserError
from longstraw.state.pages import Boundary, OwnPage, Page, Tensors, accumulation_dtype
from longstraw.state.partition import TokenPartition
from longstraw.state.tiers.base import Fetch, Rows, Slab
from longstraw.state.tiers.storage import Tiers

_ALL = slice(None)
_PARTIAL_BACKWARD = (
    "torch.autograd.grad and backward(inputs=...) cannot include the prompt's share of the gradient. "
    "Call loss.backward() and then prompt.backward(), and read each weight's .grad."
)


def require_whole_backward() -> None:
    """Refuse a backward pass that returns only some gradients, since those would lack the sweep's share."""
    is_full = is_full_backward()
    if is_full is None:
        warnings.warn(
            f"In torch {torch.__version__}, longstraw cannot tell how backward was called. Training is not affected. "
            f"{_PARTIAL_BACKWARD}",
            stacklevel=2,
        )
    elif not is_full:
        raise UserError(_PARTIAL_BACKWARD)


class _Entry:
    """The tensors of one page or boundary. Their gradient, once there is one, lies in the same tier."""

    def __init__(self, tiers: Tiers, position: int | None, rows: int, like: Sequence[Tensor]) -> None:
        self._allocate = partial(tiers.allocate, position)
        self._forms = [((rows, *tensor.shape[1:]), tensor.dtype) for tensor in like]
        self.bytes = sum(rows * tensor[0].nbytes for tensor in like)
        self.slabs = [self._allocate(shape, dtype) for shape, dtype in self._forms]
        self.gradients: list[Slab] = []

    def write(self, rows: slice, tensors: Sequence[Tensor]) -> None:
        for slab, tensor in zip(self.slabs, tensors, strict=True):
            slab.write(rows, tensor)

    def add_gradient(self, rows: Rows, gradients: Sequence[Tensor]) -> None:
        if not self.gradients:
            self.gradients = [self._allocate(shape, accumulation_dtype(dtype), True) for shape, dtype in self._forms]
        for slab, gradient in zip(self.gradients, gradients, strict=True):
            slab.add(rows, gradient)


class PageStore:
    """Holds this rank's share of a span in every layer: pages of `page_size` tokens, and boundaries.

    A page is larger than a chunk, so that attention makes few kernel calls. Writes and gradient reads
    must not straddle pages.
    """

    def __init__(self, partition: TokenPartition, page_size: int, keeps_gradient: bool, tiers: Tiers) -> None:
        self._partition, self._start, self._stop, self._page_size = (
            partition,
            partition.start,
            partition.stop,
            page_size,
        )
        self._keeps_gradient, self._tiers = keeps_gradient, tiers
        # Both are keyed by layer and position.
        self._pages: dict[tuple[int, int], _Entry] = {}
        self._boundaries: dict[tuple[int, int], _Entry] = {}
        self._layers: set[int] = set()
        self._closed = False

    @property
    def state_bytes(self) -> int:
        return sum(entry.bytes for entry in self._entries())

    @property
    def has_gradient(self) -> bool:
        return any(entry.gradients for entry in self._entries())

    def write(self, layer: int, start: int, tensors: Sequence[Tensor]) -> None:
        """This rank's tokens of the chunk at `start`."""
        first, offset = self._locate(start)
        rows = [_by_token(tensor) for tensor in tensors]
        if not len(rows[0]):
            return
        self._layers.add(layer)
        if (layer, first) not in self._pages:
            tokens = len(self._partition.local_range(first, min(first + self._page_size, self._stop)))
            self._pages[layer, first] = _Entry(self._tiers, first - self._start, tokens, rows)
        self._pages[layer, first].write(slice(offset, offset + len(rows[0])), rows)

    def pages(self, layer: int, since: int, before: int) -> Iterator[Page]:
        """The pages that hold any of the positions from `since` and under `before`, oldest first."""
        self.require_open()
        since, before = max(since, self._start), min(before, self._stop)
        firsts = range(self._locate(since)[0], before, self._page_size) if since < before else range(0)
        under_way: dict[int, list[Fetch]] = {}

        def places(first: int) -> range:
            return (
                self._partition.local_range(first, min(first + self._page_size, before))
                if first in firsts
                else range(0)
            )

        def start_reading(first: int) -> list[Fetch]:
            return [slab.read(slice(0, len(places(first)))) for slab in self._pages[layer, first].slabs]

        def load(first: int) -> Tensors:
            fetches = under_way.pop(first, None) or start_reading(first)
            if places(following := first + self._page_size):
                under_way[following] = start_reading(following)
            return tuple(_by_head(fetch()) for fetch in fetches)

        for first in firsts:
            if own := places(first):
                entry = self._pages[layer, first]
                runs = partial(self._partition.runs, first, min(first + self._page_size, before))
                yield _StoredPage(own, runs, entry, partial(load, first), self._gradient_taker(entry))

    def gather(self, layer: int, offsets: Tensor) -> Page:
        """The tokens at these ascending offsets from the first place, as one page whose own places mean nothing."""
        size = len(self._partition.local_range(self._start, min(self._start + self._page_size, self._stop)))
        numbers, counts = (offsets // size).unique_consecutive(return_counts=True)
        under_way = [
            [slab.read(rows % size) for slab in self._pages[layer, first].slabs]
            for first, rows in zip(
                (self._start + numbers * self._page_size).tolist(), offsets.split(counts.tolist()), strict=True
            )
        ]
        parts = zip(*under_way, strict=True)
        return OwnPage(0, tuple(_by_head(torch.cat([fetch() for fetch in fetches])) for fetches in parts))

    def gradients(self, start: int, stop: int) -> dict[int, Tensors]:
        """Of one chunk's state, by layer."""
        (first, offset), tokens = self._locate(start), len(self._partition.local_range(start, stop))
        found = {}
        for layer in self._layers:
            if boundary := self._boundaries.get((layer, stop)):
                found[layer] = _read(boundary.gradients, _ALL)
            elif tokens:
                rows = slice(offset, offset + tokens)
                found[layer] = tuple(map(_by_head, _read(self._pages[layer, first].gradients, rows)))
        return {layer: gradients for layer, gradients in found.items() if gradients}

    def take_gradients(self, start: int, stop: int) -> dict[int, Tensors]:
        """Chunks are taken last to first, so a page's first one frees it."""
        found = self.gradients(start, stop)
        for layer in found:
            if entry := self._pages.get((layer, start)) or self._boundaries.get((layer, stop)):
                entry.gradients = []
        return found

    def write_boundary(self, layer: int, start: int, stop: int, tensors: Sequence[Tensor]) -> None:
        """The state after the chunk from `start` to `stop`. Only a sweep needs the one before it."""
        self._layers.add(layer)
        if not self._keeps_gradient:
            self._boundaries.pop((layer, start), None)
        stays = stop == self._stop or not self._keeps_gradient
        entry = self._boundaries[layer, stop] = _Entry(self._tiers, None if stays else start - self._start, 1, tensors)
        entry.write(_ALL, tensors)

    def boundary(self, layer: int, position: int) -> Boundary:
        self.require_open()
        entry = self._boundaries[layer, position]
        taker = self._gradient_taker(entry)
        return Boundary(_read(entry.slabs, _ALL), partial(taker, _ALL) if taker else None)

    def require_open(self) -> None:
        if self._closed:
            raise StalePagesError(
                "This prompt is closed and its pages are gone. Sample, replay and call backward() inside "
                "the `with longstraw.read(...)` block."
            )

    def close(self) -> None:
        self._closed = True
        self._tiers.close()
        self._pages.clear()
        self._boundaries.clear()

    def _entries(self) -> list[_Entry]:
        return [*self._pages.values(), *self._boundaries.values()]

    def _locate(self, position: int) -> tuple[int, int]:
        """Its page's first position, and how many of this rank's tokens lie between the two."""
        first = position - (position - self._start) % self._page_size
        return first, len(self._partition.local_range(first, position))

    def _gradient_taker(self, entry: _Entry) -> Callable[[Rows, Sequence[Tensor]], None] | None:
        return partial(self._add_gradient, entry) if self._keeps_gradient else None

    def _add_gradient(self, entry: _Entry, rows: Rows, gradients: Sequence[Tensor]) -> None:
        self.require_open()
        require_whole_backward()
        entry.add_gradient(rows, gradients)


@dataclass(frozen=True)
class _StoredPage:
    local_range: range
    find_runs: Callable[[], list[range]]
    entry: _Entry
    load: Callable[[], Tensors]
    take_gradient: Callable[[Rows, Sequence[Tensor]], None] | None

    @property
    def runs(self) -> list[range]:
        return self.find_runs()

    @cached_property
    def tensors(self) -> Tensors:
        return self.load()

    def gather(self, tokens: Tensor) -> Tensors:
        return tuple(map(_by_head, _read(self.entry.slabs, tokens)))

    def add_gradient(self, tokens: Rows, *gradients: Tensor) -> None:
        if self.take_gradient:
            self.take_gradient(tokens, [_by_token(gradient) for gradient in gradients])


def _read(slabs: Sequence[Slab], rows: Rows) -> Tensors:
    fetches = [slab.read(rows) for slab in slabs]
    return tuple(fetch() for fetch in fetches)


def _by_token(tensor: Tensor) -> Tensor:
    """`[1, heads, tokens, width]` to `[tokens, heads, width]`, in which a run of tokens is one piece of a tier."""
    return tensor[0].transpose(0, 1)


def _by_head(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1).unsqueeze(0)
