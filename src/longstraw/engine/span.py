"""A span: a run of tokens, its pages, and the span it follows. Reading fills the pages; sweeping
carries their gradient to the weights. The ranks of a team make the same calls, and each gets a share of every chunk."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Self
from weakref import WeakSet

import torch
from torch import Tensor

from longstraw.engine.gradient_sums import GradientSums
from longstraw.engine.memory import LayerState, SpanMemory
from longstraw.engine.sweep_sampling import ChunkSampler, SweepSampling
from longstraw.models.attach import AttachedModel
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.specs.placement import whole_chunks
from longstraw.specs.tiles import KEY_BLOCK
from longstraw.state.bounds import KeyBounds
from longstraw.state.pages import Boundary, Page, Tensors
from longstraw.state.partition import TokenPartition
from longstraw.state.store import PageStore
from longstraw.state.tiers.storage import Storage, Tiers

Progress = Callable[[int], None]  # told how many more tokens are done
# Given where a chunk lies in the span, and the LM head's input for this rank's share of it.
Output = Callable[[slice, Tensor, SequenceShard], Tensor | None]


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
        visible_tokens: int | None = None,
    ) -> None:
        """With `visible_tokens`, decoding attends to only so many of this span's tokens."""
        self.model, self.ids, self.chunk_size, self.parent = model, ids, chunk_size, parent
        self.keeps_gradient, self.visible_tokens, self._cp_group = keeps_gradient, visible_tokens, model.cp_group
        self.start: int = parent.stop if parent else 0
        self.stop: int = self.start + len(ids)
        self.page_size = whole_chunks(page_size, chunk_size)
        storage = storage or (parent.storage if parent else Storage())
        self.placement = storage.budget.assign_tiers(
            model.state_shape(len(ids), chunk_size, self.page_size, keeps_gradient)
        )
        self.storage: Storage = storage.after(self.placement)
        tiers = Tiers(model.device, self.placement, storage)
        first_index = parent._local_range.stop if parent else 0
        self._partition = TokenPartition(
            self.start, self.stop, chunk_size, self._cp_group.rank, self._cp_group.size, first_index
        )
        self._local_range: range = self._partition.local_range(self.start, self.stop)
        self.store = PageStore(self._partition, self.page_size, keeps_gradient, tiers)
        self._graphs: dict[tuple[int, int], list[LayerState]] = {}  # by chunk
        self._bounds: dict[int, KeyBounds] = {}  # by layer
        self._children: WeakSet[Span] = WeakSet()
        if parent:
            parent._children.add(self)

    @property
    def lineage(self) -> list[Self]:
        """Its ancestors, oldest first, and itself."""
        return [*(self.parent.lineage if self.parent else ()), self]

    @property
    def state_bytes(self) -> int:
        """With that of its ancestors, on the rank that holds most."""
        return max(self._cp_group.all_gather_json(sum(span.store.state_bytes for span in self.lineage)))

    @property
    def needs_sweep(self) -> bool:
        """On any rank."""
        return any(self._cp_group.all_gather_json(self.store.has_gradient))

    @property
    def kept_tokens(self) -> int:
        return sum(stop - start for start, stop in self._graphs)

    @property
    def has_gradient(self) -> bool:
        """Here, or in a span under this one."""
        return self.store.has_gradient or any(child.has_gradient for child in self._children)

    def close(self) -> None:
        for child in list(self._children):
            child.close()
        self._graphs.clear()
        self._bounds.clear()
        self.store.close()

    def pages(self, layer: int, since: int, before: int) -> Iterator[Page]:
        if self.parent:
            yield from self.parent.pages(layer, since, before)
        yield from self.store.pages(layer, since, before)

    def pages_to_decode(self, layer: int, q: Tensor, scale: float) -> Iterable[Page]:
        """This span's own, for one query a row. All rows and heads share one choice, as they share one fetch."""
        bounds = self._bounds.get(layer)
        if not bounds:
            return self.store.pages(layer, self.start, self.stop)
        by_key_head = q.unflatten(1, (len(bounds.least), -1)).transpose(0, 1).flatten(1, 3)
        blocks = bounds.likeliest(by_key_head * scale, self._visible_blocks)
        offsets = (blocks.unsqueeze(1) * KEY_BLOCK + torch.arange(KEY_BLOCK, device=q.device)).flatten()
        return [self.store.gather(layer, offsets[offsets < len(self._local_range)])]

    def boundary(self, layer: int, position: int) -> Boundary | None:
        if position > self.start:
            return self.store.boundary(layer, position)
        return self.parent.boundary(layer, position) if self.parent else None

    @torch.no_grad()
    def read(self, progress: Progress, output: Output | None = None, kept_tokens: int = 0) -> None:
        """The chunks within the last `kept_tokens` keep their graphs, so that the sweep need not compute them again.

        A span whose read fails is closed.
        """
        try:
            with self.model.running():
                for start, stop in self._chunks():
                    self._read_chunk(start, stop, output, self.keeps_gradient and self.stop - start <= kept_tokens)
                    progress(stop - start)
        except BaseException:
            self.close()
            raise

    def _read_chunk(self, start: int, stop: int, output: Output | None, keeps_graph: bool) -> None:
        with torch.set_grad_enabled(keeps_graph):
            states, _ = self._compute_state(start, stop, output)
        for state in states:
            self._write(state, start, stop)
        if keeps_graph:
            self._graphs[start, stop] = states

    @torch.enable_grad()
    def sweep(self, progress: Progress, loss: Output | None = None, sweep_sampling: SweepSampling | None = None) -> int:
        """Last chunk to first. A chunk's gradient is complete once everything after it has been swept.

        Returns how many tokens it visited, which is fewer with a `sweep_sampling`.
        """
        if not (loss or self.needs_sweep):
            return 0
        chunks, visited = self._chunks(), 0
        odds = sweep_sampling and ChunkSampler(
            sweep_sampling, [self._size(self.store.gradients(*chunk)) for chunk in chunks]
        )
        with self.model.running(), GradientSums(self.model.lm) as sums:
            for number, (start, stop) in reversed(list(enumerate(chunks))):
                gradients = self.store.take_gradients(start, stop)
                weight = odds.draw(number, self._size(gradients)) if odds else 1.0
                # Every rank runs the same backward pass, though some may have no gradient of their own for a layer.
                gradients = {
                    layer: () for layers in self._cp_group.all_gather_json(list(gradients)) for layer in layers
                } | gradients
                if weight and (gradients or loss):
                    self._sweep_chunk(start, stop, gradients, weight, loss)
                    sums.collect()
                    visited += stop - start
                self._graphs.pop((start, stop), None)
                progress(stop - start)
        return visited

    def _sweep_chunk(
        self, start: int, stop: int, gradients: dict[int, Tensors], weight: float, loss: Output | None
    ) -> None:
        kept = self._graphs.get((start, stop))
        states, value = (kept, None) if kept else self._compute_state(start, stop, loss)
        roots, seeds = ([value], [torch.ones_like(value)]) if value is not None else ([], [])
        for state in (state for state in states if state.layer in gradients):
            own = gradients.pop(state.layer) or tuple(map(torch.zeros_like, state.tensors))
            for tensor, gradient in zip(state.tensors, own, strict=True):
                if tensor.requires_grad:
                    roots.append(tensor)
                    seeds.append((gradient if weight == 1 else gradient * weight).to(tensor.dtype))
        torch.autograd.backward(roots, seeds)

    def _write(self, state: LayerState, start: int, stop: int) -> None:
        if not state.paged:
            self.store.write_boundary(state.layer, start, stop, state.tensors)
            return
        self.store.write(state.layer, start, state.tensors)
        if (
            0 < self._visible_blocks * KEY_BLOCK < len(self._local_range)
            and self.model.plan.layers[state.layer].sees_all
        ):
            if state.layer not in self._bounds:
                self._bounds[state.layer] = KeyBounds(len(self._local_range), state.tensors[0])
            self._bounds[state.layer].add(
                self._partition.local_index(start) - self._local_range.start, state.tensors[0]
            )

    @property
    def _visible_blocks(self) -> int:
        """Each rank chooses among its own. The first and the last are always among them."""
        return max(2, self.visible_tokens // KEY_BLOCK // self._cp_group.size) if self.visible_tokens else 0

    def _size(self, gradients: dict[int, Tensors]) -> float:
        norms = [tensor.norm() for tensors in gradients.values() for tensor in tensors]
        return math.hypot(*self._cp_group.all_gather_json(torch.stack(norms).norm().item() if norms else 0.0))

    def _chunks(self) -> list[tuple[int, int]]:
        starts = range(self.start, self.stop, self.chunk_size)
        return [(start, min(start + self.chunk_size, self.stop)) for start in starts]

    def _compute_state(self, start: int, stop: int, output: Output | None) -> tuple[list[LayerState], Tensor | None]:
        """Each layer's state for one chunk, and what `output` makes of the chunk."""
        ids = self.ids[start - self.start : stop - self.start].to(self.model.device, torch.long)
        found: list[LayerState] = []
        share = SequenceShard.of(self._cp_group, len(ids))

        def record(state: LayerState) -> None:
            found.append(state)
            self.model.note_roots(state.tensors)
            if output is None and len(found) == self.model.num_states:
                raise _StateComplete

        def memory(layer: int) -> SpanMemory:
            return SpanMemory(self, layer, start, share, record)

        value = None
        with suppress(_StateComplete):
            hidden = self.model.own_hidden_states(ids[None], start, share, memory)
            value = output(slice(start - self.start, stop - self.start), hidden, share) if output else None
        states, found = found, []  # the graph holds `record`, which must not hold the graph
        return states, value
