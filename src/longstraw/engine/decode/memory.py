"""The `Memory` that a layer gets while decoding, and the recurrent state of the batch's rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby, zip_longest

import torch
from torch import Tensor

from longstraw.engine.decode.rows import Batch, Row
from longstraw.engine.memory import SpanMemory
from longstraw.engine.span import Span
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.state.decoding import gather_tokens
from longstraw.state.memory import Past
from longstraw.state.pages import Page, Tensors
from longstraw.state.pool import BlockPool


class SlotStates:
    """Each recurrent layer's state for every slot of the batch. A step updates it where it lies."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._layers: dict[int, Tensors] = {}

    def of_batch(self, layer: int, batch: int) -> Tensors | None:
        """Return a layer's state in the first `batch` slots, or None if it has had none yet."""
        if layer not in self._layers:
            return None
        return tuple(tensor[:batch] for tensor in self._layers[layer])

    def of_layers(self, batch: int) -> dict[int, Tensors]:
        return {layer: tuple(tensor[:batch] for tensor in tensors) for layer, tensors in self._layers.items()}

    def store(self, layer: int, slots: slice, tensors: Tensors) -> None:
        if layer not in self._layers:
            self._layers[layer] = tuple(tensor.new_zeros(self._slots, *tensor.shape[1:]) for tensor in tensors)
        for held, tensor in zip(self._layers[layer], tensors, strict=True):
            if held[slots].data_ptr() != tensor.data_ptr():  # or else the layer has updated it in place
                held[slots] = tensor

    def copy_of(self, slots: slice, device: str | None = None) -> dict[int, Tensors]:
        copies = {}
        for layer, tensors in self._layers.items():
            copies[layer] = tuple(held[slots].to(device or held.device, copy=True) for held in tensors)
        return copies

    def load(self, slots: slice, state: dict[int, Tensors]) -> None:
        """Put `state` into these slots. A layer that it lacks starts from zeros."""
        for layer in self._layers.keys() - state.keys():
            for held in self._layers[layer]:
                held[slots].zero_()
        for layer, tensors in state.items():
            self.store(layer, slots, tensors)


class DecodeMemory:
    """One layer's `Memory` for one step of decoding. It is also that layer's `Decoding`."""

    def __init__(self, layer: int, batch: Batch, pool: BlockPool, states: SlotStates, shard: SequenceShard) -> None:
        self._layer = layer
        self._batch = batch
        self._pool = pool
        self._states = states
        self.share = shard
        self.tables = batch.tables
        self.compiles = batch.compiles

    @property
    def decoding(self) -> "DecodeMemory":
        return self

    @cached_property
    def pool(self) -> Tensors:
        return tuple(tensor[: self._batch.shape.extent] for tensor in self._pool.layers[self._layer])

    def span_pages(
        self, window: int | None = None, queries: Callable[[int], Tensor] | None = None
    ) -> Iterator[tuple[int, Page]]:
        for index, (span, start, stop) in enumerate(self._batch.pieces):
            if queries and span.hides_blocks(self._layer):
                yield index, span.likeliest_blocks(self._layer, queries(index))
                continue
            since = stop - window + 1 if window else start
            for page in span.store.joined_pages(self._layer, range(start, stop), since):
                yield index, page

    def keep(self, *tensors: Tensor, stride: int = 1) -> Tensors:
        self._pool.write(self._layer, *self.tables.write_places, tensors, stride)
        return tensors

    def recall(self, *sources: Tensor) -> Tensors | None:
        return self._states.of_batch(self._layer, self._batch.shape.batch)

    def carry(self, *tensors: Tensor) -> None:
        self._states.store(self._layer, slice(self._batch.shape.batch), tensors)

    def branches(self) -> Sequence[tuple[slice, Past]]:
        raise NotImplementedError("A layer kind that uses `branches` must leave `decodes_from_tables` false.")

    def shared_pages(self, q: Tensor, scale: float) -> Iterator[tuple[slice, Page]]:
        raise NotImplementedError("A layer kind that uses `shared_pages` must leave `decodes_from_tables` false.")


class LockstepMemory(DecodeMemory):
    """The memory of a model with a layer kind that knows nothing of the tables.

    Such a kind gets all of the rows' own tokens as one tensor, so they must be equally many, and on the first rank.
    """

    def __init__(
        self, layer: int, batch: Batch, pool: BlockPool, states: SlotStates, shard: SequenceShard, rows: Sequence[Row]
    ) -> None:
        super().__init__(layer, batch, pool, states, shard)
        self._parents = [row.parent for row in rows]
        self._length = rows[0].length

    def keep(self, *tensors: Tensor, stride: int = 1) -> Tensors:
        super().keep(*tensors, stride=stride)
        count = 0 if self.share.cp_group.rank else self._length + 1
        tokens = torch.arange(count, device=tensors[0].device).expand(len(self._parents), -1)
        blocks, offsets, _ = self.tables.locate(tokens)
        return tuple(gather_tokens(tensor, blocks, offsets).contiguous() for tensor in self.pool)

    def branches(self) -> Sequence[tuple[slice, Past]]:
        pasts: list[tuple[slice, Past]] = []
        for rows, span in _runs(self._parents):
            pasts.append((rows, SpanMemory(span, self._layer, span.stop + self._length, self.share)))
        return pasts

    def shared_pages(self, q: Tensor, scale: float) -> Iterator[tuple[slice, Page]]:
        for level in zip_longest(*(span.lineage for span in self._parents)):
            for rows, span in _runs(level):
                if span.hides_blocks(self._layer):
                    yield rows, span.likeliest_blocks(self._layer, q[rows] * scale)
                    continue
                for page in span.store.joined_pages(self._layer, range(span.start, span.stop)):
                    yield rows, page


def _runs(spans: Sequence[Span | None]) -> Iterator[tuple[slice, Span]]:
    """Yield each run of neighbouring rows that have the same span."""
    start = 0
    for span, run in groupby(spans):
        stop = start + len(list(run))
        if span:
            yield slice(start, stop), span
        start = stop
