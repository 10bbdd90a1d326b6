"""A span: a run of tokens, its pages, and the span it follows.

Reading fills the pages, and sweeping carries their gradient to the weights. The ranks of a context-parallel group make
the same calls, and each gets a shard of every chunk.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple, Self
from weakref import WeakSet

import torch
from torch import Tensor

from longstraw.data.digests import digest
from longstraw.engine.chunk import run_chunk
from longstraw.engine.gradient_sums import GradientSums
from longstraw.engine.memory import KeptResults, LayerState, SpanMemory
from longstraw.engine.sweep_sampling import ChunkSampler, SweepCursor, SweepSampling
from longstraw.models.attach import AttachedModel
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.snapshots.record import Record, in_folder
from longstraw.specs.placement import whole_chunks
from longstraw.state.attention_store import AttentionStore
from longstraw.state.bounds import VisibleBlocks
from longstraw.state.pages import Boundary, Page, Tensors
from longstraw.state.partition import TokenPartition
from longstraw.state.store import PageStore
from longstraw.state.tiers.storage import Claim, Storage, Tiers

Progress = Callable[[int], None]  # called with how many more tokens are done
# Called with where a chunk lies in the span, and the LM head's input for this rank's shard of it.
ChunkOutput = Callable[[slice, Tensor, SequenceShard], Tensor | None]


def no_progress(tokens: int) -> None:
    """Ignore the progress."""


class Piece(NamedTuple):
    """The tokens of a span between two positions."""

    span: "Span"
    start: int
    stop: int


class Span:
    """A run of tokens after `parent`, with their state.

    A `PromptTree` makes, reads and sweeps spans. Its `replay` also holds a long response as a span, until that
    response's backward pass.
    """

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
        recomputes_layers: bool = False,
        start: int | None = None,
        rope_length: int = 0,
    ) -> None:
        """With `visible_tokens`, decoding attends to only so many of this span's tokens.

        With `recomputes_layers`, a graph over its tokens or over responses to it is built one block at a time. With a
        `start`, it follows only the parent's tokens before that position, which `last_cut_before` must allow. A span
        with no parent is given its `rope_length`, from `LengthDependentRope.length_for`.
        """
        self.model = model
        self.ids = ids
        self.chunk_size = chunk_size
        self.parent = parent
        self.keeps_gradient = keeps_gradient
        self.visible_tokens = visible_tokens
        self.recomputes_layers = recomputes_layers
        self.rope_length: int = parent.rope_length if parent else rope_length
        self.is_closed = False
        self._cp_group = model.cp_group
        if start is None:
            start = parent.stop if parent else 0
        self.start: int = start
        inherited = [piece for piece in (parent.pieces if parent else ()) if piece.start < start]
        self._inherited: list[Piece] = [piece._replace(stop=min(piece.stop, start)) for piece in inherited]
        self.stop: int = self.start + len(ids)
        self.page_size = whole_chunks(page_size, chunk_size)

        self.storage: Storage = storage or (parent.storage if parent else Storage())
        shape = model.state_shape(len(ids), chunk_size, self.page_size, keeps_gradient)
        self.claim: Claim = self.storage.claim(shape, parent.claim if parent else None)
        gradient = self.storage.gradient_placement(self.claim, self.claim)
        self._tiers = Tiers(
            model.device, self.storage, self.claim.state.tier_bytes["disk"] + gradient.tier_bytes["disk"]
        )
        self._attention: AttentionStore | None = None
        earlier = parent._partition if parent else None
        first_index = earlier.local_index(start) if earlier else 0
        self._partition: TokenPartition = TokenPartition(
            self.start, self.stop, chunk_size, self._cp_group.rank, self._cp_group.size, first_index, parent=earlier
        )
        self._local_range: range = self._partition.local_range(self.start, self.stop)
        self.store = PageStore(self._partition, self.page_size, self.claim, self._tiers)

        self._graphs: dict[tuple[int, int], list[LayerState]] = {}  # kept from the read, by chunk
        self._visible = VisibleBlocks(visible_tokens, len(self._local_range), self._cp_group.size)
        self.read_stop = self.start  # the pages are filled up to this position
        self.sweep_cursor: SweepCursor | None = None  # while a sweep is unfinished
        self._children: WeakSet[Span] = WeakSet()
        if parent:
            parent._children.add(self)

    @property
    def lineage(self) -> list[Self]:
        """Return this span's ancestors, oldest first, and then the span itself."""
        lineage = [self]
        while lineage[-1].parent:
            lineage.append(lineage[-1].parent)
        return lineage[::-1]

    @property
    def pieces(self) -> list[Piece]:
        """Return all tokens through this span's last, as a piece of each span that has any of them, oldest first."""
        return [*self._inherited, Piece(self, self.start, self.stop)] if len(self.ids) else self._inherited

    @cached_property
    def digest(self) -> int:
        """A number that tells this span from one with other tokens, in any process."""
        earlier = self.parent.digest if self.parent else None
        return digest(earlier, self.start, self.ids.numpy(), self.rope_length, self.keeps_gradient)

    def local_stop(self, stride: int) -> int:
        """Return how many entries this rank holds through this span's last, in a layer with this stride."""
        return self._partition.strided(stride).local_index(self.stop)

    @property
    def state_bytes(self) -> int:
        """Return the size of this span's state and its ancestors', on the rank that holds most."""
        return max(self._cp_group.all_gather_json(sum(span.store.state_bytes for span in self.lineage)))

    @property
    def needs_sweep(self) -> bool:
        """Return whether gradient has reached this span's state on any rank, or its sweep is unfinished."""
        return bool(self.sweep_cursor) or any(self._cp_group.all_gather_json(self.store.has_gradient))

    @property
    def has_gradient(self) -> bool:
        """Return whether this span or a descendant holds gradient on this rank."""
        return any(span.store.has_gradient for span in self._with_descendants())

    def close(self) -> None:
        """Free the state of this span and of its descendants."""
        for span in reversed(self._with_descendants()):
            span.is_closed = True
            span._graphs.clear()
            span._visible.bounds.clear()
            if span._attention:
                span._attention.close()
            span.store.close()
            span.storage.release(span.claim)
        if self.parent:
            self.parent._children.discard(self)

    def last_cut_before(self, position: int) -> int:
        """Return the last position, up to this one, from which other tokens can go on.

        Recurrent state exists only between chunks, and only there have all ranks divided the same tokens.
        """
        if position == self.stop or not (self.model.is_recurrent or self._cp_group.size > 1):
            return position
        if self.model.is_recurrent and not self.keeps_gradient:
            return self.start
        return position - (position - self.start) % self.chunk_size

    def place_gradient(self) -> None:
        """Give the gradient of this span and of its ancestors the room that is left now, unless it has a place."""
        for span in self.lineage:
            if span.keeps_gradient and span.claim.gradient is None:
                span.claim.gradient = self.storage.gradient_placement(span.claim, self.claim)

    def pages(self, layer: int, since: int, before: int) -> Iterator[Page]:
        """Yield a layer's pages between two positions, starting with the ancestors'."""
        self.store.require_open()
        for piece in self.pieces:
            yield from piece.span.store.pages(layer, since, min(before, piece.stop))

    @property
    def decodes_on_device(self) -> bool:
        """Return whether decoding attends to all of this span's pages where they lie, on the device."""
        return self.store.is_on_device and not self.visible_tokens

    def hides_blocks(self, layer: int) -> bool:
        """Return whether decoding attends to only `visible_tokens` of this layer's pages."""
        return layer in self._visible.bounds

    def likeliest_blocks(self, layer: int, q: Tensor) -> Page:
        """Return the tokens that scaled `[rows, heads, 1, width]` queries may attend to most, as one page.

        All rows and heads share one choice of blocks, as they share one fetch.
        """
        return self.store.gather(layer, self._visible.likeliest_offsets(layer, q))

    def last_boundaries(self) -> dict[int, Tensors]:
        """Return each recurrent layer's state after this span. It is empty at the very start."""
        pieces = self.pieces
        return pieces[-1].span.store.boundaries_at(pieces[-1].stop) if pieces else {}

    def boundary(self, layer: int, position: int) -> Boundary | None:
        """Return a recurrent layer's state at `position`, or None at the very start."""
        for piece in reversed(self.pieces):
            if position > piece.start:
                return piece.span.store.boundary(layer, position)
        return None

    def forward_after(self, ids: Tensor) -> tuple[Tensor, SequenceShard]:
        """Run `[rows, tokens]` that follow this span, inside `model.running()`. Their own state is not kept.

        Returns the LM head's input for this rank's shard of the tokens, and that shard.
        """
        if torch.is_grad_enabled():
            self.place_gradient()
        shard = SequenceShard.of(self._cp_group, ids.size(1))

        def memory(layer: int) -> SpanMemory:
            return SpanMemory(self, layer, self.stop, shard)

        hidden = self.model.own_hidden_states(ids, self.stop, shard, memory, self.recomputes_layers, self.rope_length)
        return hidden, shard

    @torch.no_grad()
    def read(
        self,
        progress: Progress,
        output: ChunkOutput | None = None,
        kept_tokens: int = 0,
        output_chunks: Container[int] | None = None,
    ) -> None:
        """Fill the pages from `read_stop` on, one chunk at a time. A span whose read fails is closed.

        The chunks within the last `kept_tokens` keep their graphs, so that the sweep need not compute them again.
        `output` gets the chunks with the numbers in `output_chunks`, or by default all.
        """
        self._place_attention(kept_tokens)
        try:
            with self.model.running():
                for number, (start, stop) in enumerate(self._chunks()):
                    if start < self.read_stop:
                        continue
                    keeps_graph = self._keeps_graph(start, kept_tokens)
                    has_output = output_chunks is None or number in output_chunks
                    self._read_chunk(start, stop, output if has_output else None, keeps_graph)
                    progress(stop - start)
        except BaseException:
            self.close()
            raise

    def _read_chunk(self, start: int, stop: int, output: ChunkOutput | None, keeps_graph: bool) -> None:
        def keep_result(layer: int, compute: Callable[[], Tensors]) -> Tensors:
            result = compute()
            if self._attention and not keeps_graph:
                self._attention.write(start - self.start, layer, result)
            return result

        with torch.set_grad_enabled(keeps_graph):
            states, _ = self._compute_state(start, stop, output, keep_result)
        for state in states:
            self._write(state, start, stop)
        if keeps_graph:
            self._graphs[start, stop] = states
        self.read_stop = stop

    @torch.enable_grad()
    def sweep(
        self,
        progress: Progress,
        loss: ChunkOutput | None = None,
        sweep_sampling: SweepSampling | None = None,
        loss_chunks: Container[int] | None = None,
    ) -> int:
        """Backpropagate through the chunks, from the last to the first.

        A chunk's gradient is complete once everything after it has been swept. Returns how many tokens were visited,
        which is fewer with a `sweep_sampling`. `loss_chunks` numbers the chunks that have a loss, if not all do.
        """
        if not (loss or self.needs_sweep):
            return 0
        self.place_gradient()
        chunks = self._chunks()
        cursor = self.sweep_cursor = self.sweep_cursor or self._begin_sweep(sweep_sampling)
        sampler = cursor.sampler
        with self.model.running(), GradientSums(self.model.lm) as sums:
            for number, (start, stop) in reversed(list(enumerate(chunks[: cursor.chunks_left]))):
                gradients = self.store.take_gradients(start, stop)
                weight = sampler.draw(number, self._norm(gradients)) if sampler else 1.0
                # Every rank runs the same backward pass, though some may have no gradient of their own for a layer.
                for layer in chain.from_iterable(self._cp_group.all_gather_json(list(gradients))):
                    gradients.setdefault(layer, ())
                chunk_loss = loss if loss_chunks is None or number in loss_chunks else None
                if weight and (gradients or chunk_loss):
                    self._sweep_chunk(start, stop, gradients, weight, chunk_loss)
                    sums.collect()
                    cursor.visited_tokens += stop - start
                self._graphs.pop((start, stop), None)
                if self._attention:
                    self._attention.forget(start - self.start)
                cursor.chunks_left = number
                progress(stop - start)
        self.sweep_cursor = None
        return cursor.visited_tokens

    def _begin_sweep(self, sweep_sampling: SweepSampling | None) -> SweepCursor:
        chunks = self._chunks()
        if not sweep_sampling:
            return SweepCursor(len(chunks))
        norms = [self._norm(self.store.gradients(start, stop)) for start, stop in chunks]
        return SweepCursor(len(chunks), sampler=ChunkSampler(sweep_sampling, norms))

    def _sweep_chunk(
        self, start: int, stop: int, gradients: dict[int, Tensors], weight: float, loss: ChunkOutput | None
    ) -> None:
        """Backpropagate `weight` times the `gradients` of the chunk's state, and its `loss`, in one pass."""

        def kept_result(layer: int, compute: Callable[[], Tensors]) -> Tensors:
            result = self._attention.take(start - self.start, layer) if self._attention else None
            return result or compute()

        roots: list[Tensor] = []
        root_gradients: list[Tensor] = []
        states = self._graphs.pop((start, stop), None)
        if loss or not states:  # a kept graph ends before the LM head
            del states
            states, chunk_loss = self._compute_state(start, stop, loss, kept_result)
            if chunk_loss is not None:
                roots.append(chunk_loss)
                root_gradients.append(torch.ones_like(chunk_loss))
        for state in states:
            if state.layer not in gradients:
                continue
            layer_gradients = gradients.pop(state.layer) or tuple(map(torch.zeros_like, state.tensors))
            for tensor, gradient in zip(state.tensors, layer_gradients, strict=True):
                if tensor.requires_grad:
                    roots.append(tensor)
                    root_gradients.append((gradient if weight == 1 else gradient * weight).to(tensor.dtype))
        torch.autograd.backward(roots, root_gradients)

    def tokens_with_graph(self, kept_tokens: int) -> int:
        """Return how many tokens a whole `read` with these `kept_tokens` keeps a graph of."""
        starts = [start for start, _ in self._chunks() if self._keeps_graph(start, kept_tokens)]
        return self.stop - min(starts, default=self.stop)

    def as_record(self) -> Record:
        """Return its state between two chunks, for a snapshot. That lacks any kept graphs, which change no result."""
        stored = self.store.as_record()
        facts = {
            "read_stop": self.read_stop,
            "sweep": self.sweep_cursor.as_json() if self.sweep_cursor else None,
            "store": stored.facts,
        }
        attention = in_folder("attention", self._attention.parts()) if self._attention else {}
        return Record(facts, {**stored.parts, **attention}, stored.has_gradient)

    def restore(self, record: Record, kept_tokens: int = 0) -> None:
        """Give a new span the state in a snapshot. Its `read` and its `sweep` then go on from where they were."""
        self._place_attention(kept_tokens)
        self.store.restore(Record(record.facts["store"], record.parts, record.has_gradient))
        if self._attention:
            self._attention.restore(record.parts_in("attention"))
        self.read_stop = record.facts["read_stop"]
        if record.facts["sweep"]:
            self.sweep_cursor = SweepCursor.from_json(record.facts["sweep"])
        for layer in filter(self._hides_blocks_of, self.store.paged_layers):
            for page in self.store.pages(layer, self.start, self.read_stop):
                self._visible.add(layer, page.local_range.start - self._local_range.start, page.tensors[0])

    def fill(self, state_of: Callable[[slice], Iterable[LayerState]]) -> None:
        """Take each chunk's state from decoding, in place of a read. `state_of` gets where it lies in the span."""
        for start, stop in self._chunks():
            for state in state_of(slice(start - self.start, stop - self.start)):
                self._write(state, start, stop)
        self.read_stop = self.stop

    @torch.no_grad()
    def revisit(self, progress: Progress, output: ChunkOutput, output_chunks: Container[int] | None) -> None:
        """Run these chunks again for `output`, as `read` would have. The span must keep its gradient."""
        with self.model.running():
            for number, (start, stop) in enumerate(self._chunks()):
                if output_chunks is None or number in output_chunks:
                    self._compute_state(start, stop, output, None)
                progress(stop - start)

    def _keeps_graph(self, chunk_start: int, kept_tokens: int) -> bool:
        return self.keeps_gradient and self.stop - chunk_start <= kept_tokens

    def _write(self, state: LayerState, start: int, stop: int) -> None:
        if not state.paged:
            self.store.write_boundary(state.layer, start, stop, state.tensors)
            return
        self.store.write(state.layer, start, state.tensors, state.stride)
        if self._hides_blocks_of(state.layer):
            offset = self._partition.local_index(start) - self._local_range.start
            self._visible.add(state.layer, offset, state.tensors[0])

    def _hides_blocks_of(self, layer: int) -> bool:
        return self._visible.hides_any and self.model.plan.layers[layer].sees_all

    def _place_attention(self, kept_tokens: int) -> None:
        if self.read_stop == self.start:
            self.claim.attention = self.storage.attention_placement(self.claim, len(self.ids) - kept_tokens)
            self._attention = AttentionStore(self.claim.attention, self._tiers) if self.claim.attention else None

    def _norm(self, gradients: dict[int, Tensors]) -> float:
        """Return the norm of a chunk's gradient, over all layers and ranks."""
        norms = [tensor.norm() for tensor in chain.from_iterable(gradients.values())]
        local_norm = torch.stack(norms).norm().item() if norms else 0.0
        return math.hypot(*self._cp_group.all_gather_json(local_norm))

    def _chunks(self) -> list[tuple[int, int]]:
        starts = range(self.start, self.stop, self.chunk_size)
        return [(start, min(start + self.chunk_size, self.stop)) for start in starts]

    def _with_descendants(self) -> list["Span"]:
        spans: list[Span] = [self]
        for span in spans:  # it grows
            spans += span._children
        return spans

    def _compute_state(
        self, start: int, stop: int, output: ChunkOutput | None, kept_results: KeptResults | None
    ) -> tuple[list[LayerState], Tensor | None]:
        """Return each layer's state for one chunk, and what `output` makes of the chunk."""
        chunk = slice(start - self.start, stop - self.start)
        of_chunk = partial(output, chunk) if output else None
        return run_chunk(self.model, self, self.ids[chunk], start, of_chunk, kept_results, self.recomputes_layers)
