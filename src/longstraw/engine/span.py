"""A span: a run of tokens, its pages, and the span it follows. Reading fills the pages; sweeping
carries their gradient to the weights."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Self
from weakref import WeakSet

import torch
from torch import Tensor

from longstraw.engine.gradient_sums import GradientSums
from longstraw.engine.memory import LayerState, SpanMemory
from longstraw.models.attach import AttachedModel
from longstraw.plan.placement import StateShape, whole_chunks
from longstraw.state.pages import Boundary, Page
from longstraw.state.store import PageStore
from longstraw.state.tiers import Storage, Tiers

Progress = Callable[[int], None]  # told how many more tokens are done
Output = Callable[[slice, Tensor], Tensor | None]  # given a chunk's place in the span, and the LM head's input for it


def no_progress(tokens: int) -> None:
    """The `Progress` of a caller who is not watching."""


class _StateComplete(Exception):
    """Ends a forward pass at the last layer's state: nothing after it is ever used."""


class Span:
    def __init__(
        self,
        model: AttachedModel,
        ids: Tensor,
        chunk_size: int,
        page_size: int,
        keeps_gradient: bool,
        parent: Self | None = None,
        storage: Storage | None = None,
    ) -> None:
        self.model, self.ids, self.chunk_size, self.parent = model, ids, chunk_size, parent
        self.start: int = parent.stop if parent else 0
        self.stop: int = self.start + len(ids)
        self.page_size = whole_chunks(page_size, chunk_size)
        storage = storage or (parent.storage if parent else Storage())
        shape = StateShape(model.plan, model.lm.dtype.itemsize, len(ids), chunk_size, self.page_size, keeps_gradient)
        placement = storage.room.place(shape)
        self.storage: Storage = storage.after(placement)
        tiers = Tiers(model.device, placement, storage)
        self.store = PageStore(self.start, self.stop, self.page_size, keeps_gradient, tiers)
        self._children: WeakSet[Span] = WeakSet()
        if parent:
            parent._children.add(self)

    def close(self) -> None:
        for child in list(self._children):
            child.close()
        self.store.close()

    def pages(self, layer: int, since: int, before: int) -> Iterator[Page]:
        if self.parent:
            yield from self.parent.pages(layer, since, before)
        yield from self.store.pages(layer, since, before)

    def boundary(self, layer: int, position: int) -> Boundary | None:
        if position > self.start:
            return self.store.boundary(layer, position)
        return self.parent.boundary(layer, position) if self.parent else None

    @torch.no_grad()
    def read(self, progress: Progress, output: Output | None = None) -> None:
        with self.model.running():
            for start, stop in self._chunks():
                states, _ = self._compute_state(start, stop, output)
                for state in states:
                    if state.paged:
                        self.store.write(state.layer, start, state.tensors)
                    else:
                        self.store.write_boundary(state.layer, start, stop, state.tensors)
                progress(stop - start)

    @torch.enable_grad()
    def sweep(self, progress: Progress, loss: Output | None = None) -> None:
        """Last chunk to first. A chunk's gradient is complete once everything after it has been swept."""
        if not (loss or self.store.has_gradient):
            return
        with self.model.running(), GradientSums(self.model.lm) as sums:
            for start, stop in reversed(self._chunks()):
                self._sweep_chunk(start, stop, loss)
                sums.collect()
                progress(stop - start)

    def _sweep_chunk(self, start: int, stop: int, loss: Output | None) -> None:
        states, value = self._compute_state(start, stop, loss)
        roots, seeds = ([value], [torch.ones_like(value)]) if value is not None else ([], [])
        for state in states:
            if state.paged:
                gradients = self.store.take_gradient(state.layer, start, stop)
            else:
                gradients = self.store.take_boundary_gradient(state.layer, stop)
            for tensor, gradient in zip(state.tensors, gradients, strict=True) if gradients else ():
                if tensor.requires_grad:
                    roots.append(tensor)
                    seeds.append(gradient.to(tensor.dtype))
        torch.autograd.backward(roots, seeds)

    def _chunks(self) -> list[tuple[int, int]]:
        starts = range(self.start, self.stop, self.chunk_size)
        return [(start, min(start + self.chunk_size, self.stop)) for start in starts]

    def _compute_state(self, start: int, stop: int, output: Output | None) -> tuple[list[LayerState], Tensor | None]:
        """Each layer's state for one chunk, and what `output` makes of the chunk."""
        ids = self.ids[start - self.start : stop - self.start].to(self.model.device, torch.long)
        found: list[LayerState] = []

        def record(state: LayerState) -> None:
            found.append(state)
            if output is None and len(found) == self.model.num_states:
                raise _StateComplete

        value = None
        with suppress(_StateComplete):
            hidden = self.model.hidden_states(ids[None], start, lambda layer: SpanMemory(self, layer, start, record))
            value = output(slice(start - self.start, stop - self.start), hidden[0]) if output else None
        states, found = found, []  # the graph holds `record`, which must not hold the graph
        return states, value
