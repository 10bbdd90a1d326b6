"""The store of one span's pages, boundaries and their gradients."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from longstraw.compat.autograd import is_full_backward
from longstraw.errors import StalePagesError, UserError
from longstraw.snapshots.record import Location, Record
from longstraw.state.entry import Entry
from longstraw.state.pages import Boundary, OwnPage, Page, Tensors, accumulation_dtype
from longstraw.state.partition import TokenPartition
from longstraw.state.stored_page import StoredPage, add_rows, by_head, by_token, read_by_head, read_rows
from longstraw.state.tiers.base import DeviceSlab, Fetch, Slab
from longstraw.state.tiers.storage import Claim, Tiers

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


class PageStore:
    """Holds this rank's part of a span in every layer: pages of `page_size` tokens, and boundaries.

    A page is larger than a chunk, so that attention makes few kernel calls. Writes and gradient reads must not straddle
    pages. A layer's pages on the device are parts of one tensor, which decoding attends to in one call.
    """

    def __init__(self, partition: TokenPartition, page_size: int, claim: Claim, tiers: Tiers) -> None:
        self._partition = partition
        self._start = partition.start
        self._stop = partition.stop
        self._page_size = page_size
        self._claim = claim
        self._keeps_gradient = claim.state.shape.keeps_gradient
        self._tiers = tiers
        self._pages: dict[tuple[int, int], Entry] = {}  # keyed by layer and the page's first position
        self._boundaries: dict[tuple[int, int], Entry] = {}  # keyed by layer and position
        self._layers: set[int] = set()  # those that have a page or a boundary on this rank
        self._strides: dict[int, int] = {}  # of each layer that keeps pages, even if this rank has none
        self._closed = False
        # The device's part of each layer's pages, and any copy of offloaded pages that lie just before that.
        self._device_start = self._start + claim.state.device_start
        self._borrowed_start = self._device_start
        self._on_device: dict[int, list[DeviceSlab]] = {}
        self._borrowed: dict[int, list[DeviceSlab]] = {}
        self._joined: dict[int, list[StoredPage]] = {}  # those two as pages

    @property
    def is_on_device(self) -> bool:
        """Whether the device has all pages, or copies of them."""
        return self._borrowed_start == self._start

    @property
    def paged_layers(self) -> list[int]:
        return list(self._strides)

    @property
    def state_bytes(self) -> int:
        return sum(entry.bytes for entry in self._entries())

    @property
    def has_gradient(self) -> bool:
        return any(entry.has_gradient for entry in self._entries())

    def write(
        self, layer: int, start: int, tensors: Sequence[Tensor], stride: int = 1, saved_at: Location | None = None
    ) -> None:
        """Store the state of this rank's tokens of the chunk at `start`, or that of the blocks which end among them."""
        self._strides[layer] = stride
        page_start, first_row = self._locate(layer, start)
        rows = [by_token(tensor) for tensor in tensors]
        if not len(rows[0]):
            return
        self._layers.add(layer)
        if (layer, page_start) not in self._pages:
            self._pages[layer, page_start] = self._new_page(layer, page_start, rows)
        self._pages[layer, page_start].write(first_row, rows, saved_at)

    def pages(self, layer: int, since: int, before: int) -> Iterator[StoredPage]:
        """Yield the pages that hold any of the positions from `since` and under `before`, oldest first."""
        self.require_open()
        since = max(since, self._start)
        before = min(before, self._stop)
        if since >= before:
            return
        partition = self._partition_of(layer)
        first_page_start, _ = self._locate(layer, since)
        prefetched: dict[int, list[Fetch]] = {}  # keyed by the page's first position

        def local_range(page_start: int) -> range:
            if page_start >= before:
                return range(0)
            return partition.local_range(page_start, min(page_start + self._page_size, before))

        def start_reading(page_start: int) -> list[Fetch]:
            rows = slice(0, len(local_range(page_start)))
            return [slab.read(rows) for slab in self._pages[layer, page_start].slabs]

        def load(page_start: int) -> Tensors:
            fetches = prefetched.pop(page_start, None) or start_reading(page_start)
            next_start = page_start + self._page_size
            if local_range(next_start):  # the next page arrives while this one is attended to
                prefetched[next_start] = start_reading(next_start)
            return tuple(by_head(fetch()) for fetch in fetches)

        for page_start in range(first_page_start, before, self._page_size):
            indices = local_range(page_start)
            if not indices:
                continue
            entry = self._pages[layer, page_start]
            positions = range(page_start, min(page_start + self._page_size, before))
            gradients = partial(self._gradient_slabs, entry, page_start) if self._keeps_gradient else None
            yield StoredPage(indices, positions, partition, entry.slabs, partial(load, page_start), gradients)

    def joined_pages(self, layer: int, tokens: range, since: int = 0) -> Iterator[Page]:
        """Yield the pages of these tokens for decoding: each offloaded one, and then those on the device as one.

        Pages that end before `since` are left out.
        """
        since = max(since, tokens.start)
        if not self.is_on_device:
            for page in self.pages(layer, since, min(self._borrowed_start, tokens.stop)):
                yield from page.part(tokens)
        if layer not in self._joined:
            self.require_open()
            self._joined[layer] = [
                *self._as_page(layer, self._borrowed.get(layer), self._borrowed_start, self._device_start),
                *self._as_page(layer, self._on_device.get(layer), self._device_start, self._stop),
            ]
        for page in self._joined[layer]:
            if min(page.positions.stop, tokens.stop) > since:
                yield from page.part(tokens)

    @contextmanager
    def borrowing(self, first_offset: int) -> Iterator[None]:
        """Copy the offloaded pages from `first_offset` on to the device, for the length of the block."""
        start = self._start + first_offset
        try:
            for layer in sorted(self._strides):
                first = self._partition_of(layer).local_index(start)
                tokens = self._partition_of(layer).local_index(self._device_start) - first
                for page in self.pages(layer, start, self._device_start):
                    rows = [by_token(tensor) for tensor in page.tensors]
                    if layer not in self._borrowed:
                        self._borrowed[layer] = self._device_slabs(tokens, rows)
                    for slab, tensor in zip(self._borrowed[layer], rows, strict=True):
                        slab.write(slice(page.local_range.start - first, page.local_range.stop - first), tensor)
            self._borrowed_start = start
            self._joined.clear()
            yield
        finally:
            self._borrowed_start = self._device_start
            self._borrowed.clear()
            self._joined.clear()

    def gather(self, layer: int, offsets: Tensor) -> Page:
        """Return some tokens as one page, whose own indices and positions mean nothing.

        `offsets` are ascending, and count this rank's tokens from the span's start.
        """
        tokens_per_page = self._tokens_in_page(layer, self._start)
        page_numbers, counts = (offsets // tokens_per_page).unique_consecutive(return_counts=True)
        page_starts = (self._start + page_numbers * self._page_size).tolist()
        fetches_by_page = []
        for page_start, page_offsets in zip(page_starts, offsets.split(counts.tolist()), strict=True):
            slabs = self._pages[layer, page_start].slabs
            fetches_by_page.append([slab.read(page_offsets % tokens_per_page) for slab in slabs])
        tensors = []
        for fetches in zip(*fetches_by_page, strict=True):  # those of the keys, and then those of the values
            tensors.append(by_head(torch.cat([fetch() for fetch in fetches])))
        return OwnPage(0, tuple(tensors))

    def gradients(self, start: int, stop: int) -> dict[int, Tensors]:
        """Return the gradient of one chunk's state, for each layer that has any."""
        by_layer = {}
        for layer in sorted(self._layers):
            if (layer, stop) in self._boundaries:
                by_layer[layer] = read_rows(self._loaded_gradient(self._boundaries[layer, stop], None), _ALL)
            elif tokens := len(self._partition_of(layer).local_range(start, stop)):
                page_start, first_row = self._locate(layer, start)
                rows = slice(first_row, first_row + tokens)
                by_layer[layer] = read_by_head(self._loaded_gradient(self._pages[layer, page_start], page_start), rows)
        return {layer: gradients for layer, gradients in by_layer.items() if gradients}

    def take_gradients(self, start: int, stop: int) -> dict[int, Tensors]:
        """Return `gradients`, and free what no earlier chunk needs.

        A sweep takes the chunks from last to first, so a page's gradient is freed with the page's first chunk.
        """
        by_layer = self.gradients(start, stop)
        for layer in self._layers:
            finished = self._pages.get((layer, start)) or self._boundaries.get((layer, stop))
            if finished:
                finished.free_gradient()
        return by_layer

    def write_boundary(
        self, layer: int, start: int, stop: int, tensors: Sequence[Tensor], saved_at: Location | None = None
    ) -> None:
        """Store the recurrent state after the chunk from `start` to `stop`."""
        self._layers.add(layer)
        if not self._keeps_gradient:  # only a sweep needs the earlier boundaries
            self._boundaries.pop((layer, start), None)
        stays_on_device = stop == self._stop or not self._keeps_gradient
        slabs = self._device_slabs(1, tensors) if stays_on_device else self._placed_slabs(start, 1, tensors)
        entry = Entry(self._tiers, slabs, 1, tensors)
        self._boundaries[layer, stop] = entry
        entry.write(0, tensors, saved_at)

    def boundaries_at(self, position: int) -> dict[int, Tensors]:
        """Return each recurrent layer's state after the chunk that ends at `position`."""
        layers = [layer for layer in self._layers if (layer, position) in self._boundaries]
        return {layer: self.boundary(layer, position).tensors for layer in layers}

    def boundary(self, layer: int, position: int) -> Boundary:
        """Return the recurrent state after the chunk that ends at `position`."""
        self.require_open()
        entry = self._boundaries[layer, position]
        add_gradient = partial(add_rows, partial(self._gradient_slabs, entry, None), _ALL)
        return Boundary(read_rows(entry.slabs, _ALL), add_gradient if self._keeps_gradient else None)

    def as_record(self) -> Record:
        """Return all that it holds, for a snapshot."""
        parts = {}
        for kind, entries in (("page", self._pages), ("boundary", self._boundaries)):
            for (layer, position), entry in entries.items():
                parts[f"{kind}/{layer}/{position}"] = entry.part()
                if entry.has_gradient:
                    parts[f"gradient/{kind}/{layer}/{position}"] = entry.gradient_part(f"gradient of {layer}")
        return Record(list(self._strides.items()), parts, self.has_gradient)

    def restore(self, record: Record) -> None:
        """Fill a new store from a snapshot. Each gradient stays there until it is first needed."""
        self._strides = dict(record.facts)
        for kind, entries in (("page", self._pages), ("boundary", self._boundaries)):
            for name, part in record.parts_in(kind).items():
                layer, position = map(int, name.split("/"))
                tensors = list(part.load(self._tiers.device))
                if kind == "page":
                    self.write(layer, position, list(map(by_head, tensors)), self._strides[layer], part.location)
                else:
                    start = position - 1 - (position - 1 - self._start) % self._partition.chunk_size
                    self.write_boundary(layer, start, position, tensors, part.location)
                entries[layer, position].saved_gradient = record.parts.get(f"gradient/{kind}/{name}")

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
        self._on_device.clear()
        self._joined.clear()

    def _new_page(self, layer: int, page_start: int, like: Sequence[Tensor]) -> Entry:
        tokens, partition = self._tokens_in_page(layer, page_start), self._partition_of(layer)
        if page_start < self._device_start:
            return Entry(self._tiers, self._placed_slabs(page_start, tokens, like), tokens, like)
        if layer not in self._on_device:
            device_tokens = len(partition.local_range(self._device_start, self._stop))
            self._on_device[layer] = self._device_slabs(device_tokens, like)
        first = len(partition.local_range(self._device_start, page_start))
        slabs = [DeviceSlab(slab.tensor[first : first + tokens]) for slab in self._on_device[layer]]
        return Entry(self._tiers, slabs, tokens, like)

    def _device_slabs(self, rows: int, like: Sequence[Tensor]) -> list[DeviceSlab]:
        return [self._tiers.allocate_on_device((rows, *tensor.shape[1:]), tensor.dtype) for tensor in like]

    def _placed_slabs(self, position: int, rows: int, like: Sequence[Tensor]) -> list[Slab]:
        allocate = partial(self._tiers.allocate, self._claim.state, position - self._start)
        return [allocate((rows, *tensor.shape[1:]), tensor.dtype) for tensor in like]

    def _as_page(self, layer: int, slabs: Sequence[DeviceSlab] | None, start: int, stop: int) -> list[StoredPage]:
        """Return slabs that hold this rank's tokens between two positions as a list of one page, or of none."""
        if not slabs:
            return []
        load, partition = partial(read_by_head, slabs, _ALL), self._partition_of(layer)
        return [StoredPage(partition.local_range(start, stop), range(start, stop), partition, slabs, load)]

    def _entries(self) -> list[Entry]:
        return [*self._pages.values(), *self._boundaries.values()]

    def _partition_of(self, layer: int) -> TokenPartition:
        return self._partition.strided(self._strides.get(layer, 1))

    def _locate(self, layer: int, position: int) -> tuple[int, int]:
        """Return where the page of `position` starts, and how many of this rank's tokens lie between the two."""
        page_start = position - (position - self._start) % self._page_size
        return page_start, len(self._partition_of(layer).local_range(page_start, position))

    def _tokens_in_page(self, layer: int, page_start: int) -> int:
        """Return how many of a page's tokens this rank holds."""
        return len(self._partition_of(layer).local_range(page_start, min(page_start + self._page_size, self._stop)))

    def _gradient_slabs(self, entry: Entry, page_start: int | None) -> Sequence[Slab]:
        """Return the gradient of a page or a boundary, to which a backward pass is about to add."""
        self.require_open()
        require_whole_backward()
        entry.gradients = self._loaded_gradient(entry, page_start) or self._new_gradient(entry, page_start, zeroed=True)
        entry.before_gradient_changes()
        return entry.gradients

    def _loaded_gradient(self, entry: Entry, page_start: int | None) -> list[Slab]:
        """Return any gradient of a page or a boundary, bringing it into the tiers if only the snapshot has it."""
        if entry.saved_gradient and not entry.gradients:
            slabs = self._new_gradient(entry, page_start, zeroed=False)
            for slab, tensor in zip(slabs, entry.saved_gradient.load(self._tiers.device), strict=True):
                slab.write(_ALL, tensor)
            entry.gradients = slabs
        return entry.gradients

    def _new_gradient(self, entry: Entry, page_start: int | None, zeroed: bool) -> list[Slab]:
        allocate: Callable[..., Slab] = self._tiers.allocate_on_device  # a boundary's is soon taken again
        if page_start is not None:
            assert self._claim.gradient is not None
            allocate = partial(self._tiers.allocate, self._claim.gradient, page_start - self._start)
        return [allocate(shape, accumulation_dtype(dtype), zeroed) for shape, dtype in entry.shapes_and_dtypes]
