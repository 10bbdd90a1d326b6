"""A span: a run of tokens, its pages, and the span it follows. Reading fills the pages; sweeping
carries their gradient to the weights."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Self

import torch
from torch import Tensor

from longstraw.attention.paged import paged_attention
from longstraw.engine.gradient_sums import GradientSums
from longstraw.models.attach import AttachedModel
from longstraw.state.pages import Page, PageStore

Progress = Callable[[int], None]  # told how many more tokens are done


def no_progress(tokens: int) -> None:
    """The `Progress` of a caller who is not watching."""


class _StateComplete(Exception):
    """Ends a forward pass at the last layer's keys and values: nothing after them is ever used."""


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

    def past(self, layer: int, before: int | None = None) -> Iterator[Page]:
        """The pages seen from position `before`, or from a child of this span."""
        if self.parent:
            yield from self.parent.past(layer)
        yield from self.store.pages(layer, self.stop if before is None else before)

    @torch.no_grad()
    def read(self, progress: Progress) -> None:
        with self.model.running():
            for start, stop in self._chunks():
                for layer, state in enumerate(self._compute_state(start, stop)):
                    self.store.write(layer, start, state)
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
        for layer, state in enumerate(self._compute_state(start, stop)):
            gradients = self.store.take_gradient(layer, start, stop)
            for tensor, gradient in zip(state, gradients, strict=True) if gradients else ():
                if tensor.requires_grad:
                    roots.append(tensor)
                    seeds.append(gradient.to(tensor.dtype))
        torch.autograd.backward(roots, seeds)

    def _chunks(self) -> list[tuple[int, int]]:
        starts = range(self.start, self.stop, self.chunk_size)
        return [(start, min(start + self.chunk_size, self.stop)) for start in starts]

    def _compute_state(self, start: int, stop: int) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values for one chunk."""
        state: list[tuple[Tensor, Tensor]] = []

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            state.append((k, v))
            if len(state) == self.model.num_layers:
                raise _StateComplete
            return paged_attention(q, k, v, partial(self.past, layer, start), scale)

        ids = self.ids[start - self.start : stop - self.start].to(self.model.device, torch.long)
        with suppress(_StateComplete):
            self.model.hidden_states(ids.unsqueeze(0), start, attend)
        return state
