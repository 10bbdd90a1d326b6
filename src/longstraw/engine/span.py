"""A span: a run of tokens, its pages, and the span it follows. Reading fills the pages; sweeping
carries their gradient to the weights."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Self

import torch
from torch import Tensor

from longstraw.engine.gradient_sums import GradientSums
from longstraw.engine.memory import LayerState, SpanMemory
from longstraw.models.attach import AttachedModel
from longstraw.state.pages import Boundary, Page, PageStore

Progress = Callable[[int], None]  # told how many more tokens are done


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
    ) -> None:
        self.model, self.ids, self.chunk_size, self.parent = model, ids, chunk_size, parent
        self.start: int = parent.stop if parent else 0
        self.stop: int = self.start + len(ids)
        whole_chunks = -(-page_size // chunk_size) * chunk_size
        self.store = PageStore(self.start, self.stop, whole_chunks, keeps_gradient)

    def pages(self, layer: int, since: int, before: int) -> Iterator[Page]:
        if self.parent:
            yield from self.parent.pages(layer, since, before)
        yield from self.store.pages(layer, since, before)

    def boundary(self, layer: int, position: int) -> Boundary | None:
        if position > self.start:
            return self.store.boundary(layer, position)
        return self.parent.boundary(layer, position) if self.parent else None

    @torch.no_grad()
    def read(self, progress: Progress) -> None:
        with self.model.running():
            for start, stop in self._chunks():
                for state in self._compute_state(start, stop):
                    if state.paged:
                        self.store.write(state.layer, start, state.tensors)
                    else:
                        self.store.write_boundary(state.layer, start, stop, state.tensors)
                progress(stop - start)

    @torch.enable_grad()
    def sweep(self, progress: Progress) -> None:
        """Last chunk to first. A chunk's gradient is complete once everything after it has been swept."""
        if not self.store.has_gradient:
            return
        with self.model.running(), GradientSums(self.model.lm) as sums:
            for start, stop in reversed(self._chunks()):
                self._sweep_chunk(start, stop)
                sums.collect()
                progress(stop - start)

    def _sweep_chunk(self, start: int, stop: int) -> None:
        roots, seeds = [], []
        for state in self._compute_state(start, stop):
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

    def _compute_state(self, start: int, stop: int) -> list[LayerState]:
        """Each layer's state for one chunk."""
        ids = self.ids[start - self.start : stop - self.start].to(self.model.device, torch.long)
        found: list[LayerState] = []

        def record(state: LayerState) -> None:
            found.append(state)
            if len(found) == self.model.num_states:
                raise _StateComplete

        with suppress(_StateComplete):
            self.model.hidden_states(ids.unsqueeze(0), start, lambda layer: SpanMemory(self, layer, start, record))
        states, found = found, []  # the graph holds `record`, which must not hold the graph
        return states
