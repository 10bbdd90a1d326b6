"""The prompt tree: the one driver of spans, for the objectives, their second models and the public `read`.

A span is read after any open span, so the tree can grow at any time. The tree places each span's state within one
budget, shows the progress of each phase, and counts the work.
"""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor, is_grad_enabled

from longstraw.data.trajectory import Trajectory
from longstraw.engine.decode.responses import Responses, Start
from longstraw.engine.decode.sample import decode
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.memory import LayerState
from longstraw.engine.recorded import RecordedSpans, replay_once
from longstraw.engine.replay import Head, Replay, replay, replay_through
from longstraw.engine.span import ChunkOutput, Progress, Span, no_progress
from longstraw.engine.sweep_sampling import SweepSampling
from longstraw.engine.tree_settings import TreeSettings
from longstraw.errors import UnsweptGradientError
from longstraw.models.attach import AttachedModel
from longstraw.monitor.interface import Monitor
from longstraw.snapshots.record import Record
from longstraw.snapshots.step_state import StepState
from longstraw.specs.passes import Pass
from longstraw.specs.placement import StateShape
from longstraw.state.tiers.base import Usage
from longstraw.state.tiers.storage import Storage


@dataclass
class WorkCounts:
    """The work that trees have done since the last `restart`."""

    usage: Usage = field(default_factory=Usage)
    # Counts of prompt tokens, under the keys "read", "kept", "swept", "reference" and "restored".
    tokens: Counter[str] = field(default_factory=Counter)
    passes: list[Pass] = field(default_factory=list)  # without the forward passes that a sweep repeats

    def restart(self) -> None:
        self.usage.restart()
        self.tokens.clear()
        self.passes.clear()


@dataclass(frozen=True)
class SpanLoss:
    """A loss on a span's own tokens."""

    of_chunk: ChunkOutput
    trained_share: float  # the share of the tokens that has a loss; only these go through the LM head
    chunks: Container[int] | None = None  # the numbers of the chunks that have any, if not all do


class PromptTree:
    """Spans that were read with one version of the weights. Close it when done.

    Progress goes to `monitor` if there is one, and otherwise to each call's own `progress`. With an active
    `step_state`, work that a snapshot has is not computed again.
    """

    def __init__(
        self,
        model: AttachedModel,
        settings: TreeSettings,
        monitor: Monitor | None = None,
        counts: WorkCounts | None = None,
        step_state: StepState | None = None,
    ) -> None:
        self.model = model
        self.settings = settings
        self.counts = counts or WorkCounts()
        self.step_state = step_state or StepState()
        # Where single spans and their sweeps are recorded. Those of episodes are not.
        self._span_state = StepState() if settings.holds_episodes else self.step_state
        self._recorded = RecordedSpans(self._span_state, settings.read_phase)
        self._monitor = monitor
        self._storage = Storage(
            settings.tier_budget,
            settings.attention_budget,
            settings.offload_dir,
            self.counts.usage,
            siblings_share_budget=settings.siblings_share_budget,
            shared_tiers={} if settings.holds_episodes else None,
        )
        # Every span, with the loss that its sweep has yet to compute. A span that its owner drops is freed.
        self._pending_losses: WeakKeyDictionary[Span, SpanLoss | None] = WeakKeyDictionary()
        self._kept_tokens = WeakKeyDictionary[Span, int]()  # until the span's sweep

    @property
    def kept_tokens(self) -> int:
        """Return how many tokens of the open spans hold a graph from their read, or would but for a snapshot."""
        return sum(self._kept_tokens.get(span, 0) for span in self.open_spans())

    def state_shape(self, tokens: int, keeps_gradient: bool) -> StateShape:
        """Return the shape that the state of a span of so many tokens would have."""
        return self.model.state_shape(tokens, self.settings.chunk_size, self.settings.page_size, keeps_gradient)

    def read(
        self,
        ids: Tensor,
        parent: Span | None = None,
        *,
        keeps_gradient: bool,
        kept_tokens: int = 0,
        loss: SpanLoss | None = None,
        scored: SpanLoss | None = None,
        progress: Progress = no_progress,
        sequence_length: int | None = None,
    ) -> Span:
        """Read `ids` as a new span that follows `parent`.

        Its `loss` is computed by the sweep, or by this read if the span keeps no gradient. The chunks within the last
        `kept_tokens` keep their graphs until the sweep, unless there is a loss: a kept graph ends before the LM head.
        `scored` is computed by this read in any case, with no graph.
        """
        settings = self.settings
        span = self._new_span(ids, parent, keeps_gradient, sequence_length=sequence_length)
        if not len(ids):
            return span
        if loss and keeps_gradient:
            self._pending_losses[span] = loss
            kept_tokens = 0
        elif loss:
            scored = loss
        restored = self._read(span, kept_tokens, scored, progress)
        self.counts.tokens[settings.read_phase] += len(ids)
        self._kept_tokens[span] = span.tokens_with_graph(kept_tokens)
        self.counts.tokens["kept"] += self._kept_tokens[span]
        if settings.read_phase == "read":
            self.counts.tokens["restored"] += restored
        self._count_pass(span, loss or scored, forward=1, backward=0)
        return span

    def require_pages(self, span: Span) -> None:
        """Read whatever a snapshot lacked of this span and of its ancestors, as new work needs their pages."""
        for each in span.lineage:
            if each.read_stop < each.stop:
                with self._phase(self.settings.read_phase, each.stop - each.read_stop, no_progress) as advance:
                    each.read(advance)

    def restore(self, ids: Tensor, parent: Span, start: int, keeps_gradient: bool, record: Record) -> Span:
        """Return a new span with the state in a snapshot's record."""
        span = self._new_span(ids, parent, keeps_gradient, start)
        span.restore(record)
        return span

    def adopt(
        self, ids: Tensor, parent: Span, state_of: Callable[[slice], Iterable[LayerState]], keeps_gradient: bool
    ) -> Span:
        """Return `ids` as a new span that takes the state which decoding wrote for them, as `Span.fill` does."""
        span = self._new_span(ids, parent, keeps_gradient)
        span.fill(state_of)
        return span

    def cut(self, span: Span, position: int) -> Span:
        """Return an empty span that follows only those of a span's tokens that lie before `position`."""
        assert span.last_cut_before(position) == position
        return self._new_span(span.ids[:0], span, span.keeps_gradient, position)

    def revisit(self, span: Span, scored: SpanLoss) -> None:
        """Compute `scored` on a span that has been read, with no graph."""
        with self._phase("replay", len(span.ids), no_progress) as advance:
            span.revisit(advance, scored.of_chunk, scored.chunks)

    def sample(
        self,
        starts: Sequence[Start],
        sampling: Sampling,
        batch_size: int,
        progress: Progress = no_progress,
        copies_weights: bool = False,
    ) -> list[Trajectory]:
        """Decode one response for each of `starts`, at most `batch_size` at a time.

        `copies_weights` allows a faster copy of the weights, even if the tree's settings do not.
        """
        copies_weights = copies_weights or self.settings.copies_weights
        drawn = Responses(starts, self.step_state)
        if drawn.unfinished:
            parents = list(dict.fromkeys(start.parent for start in starts))
            for parent in parents:
                self.require_pages(parent)
            with (
                self._timed("sample", len(starts) * sampling.max_new_tokens, progress) as advance,
                self.borrowing_pages(parents),
            ):
                decode(drawn, sampling, batch_size, advance, copies_weights, self.settings.cuda_graphs)
        responses = list(drawn.by_row.values())
        lengths: dict[tuple[Span, int], list[int]] = {}
        for start, response in zip(starts, responses, strict=True):
            lengths.setdefault((start.parent, start.last_token), []).append(len(response.ids))
        for (parent, _), own in lengths.items():
            self.count_rows(parent, own, backward=False)
        return responses

    def replay(self, parent: Span, last_token: int, responses: Sequence[Tensor], temperature: float) -> Replay:
        """Return the log-probabilities of responses that follow `parent` and then the token `last_token`."""
        through = partial(self.replay_through, parent=parent, last_token=last_token, responses=responses)
        return replay(through, responses, self.model.device, temperature, self.settings.entropy_has_gradient)

    def replay_through(self, head: Head, parent: Span, last_token: int, responses: Sequence[Tensor]) -> Tensor:
        """Replay such responses through `head`, in place of taking their log-probabilities."""
        self.count_rows(parent, [len(response) for response in responses], backward=is_grad_enabled())

        def replay_of(head: Head, responses: Sequence[Tensor]) -> Tensor:
            self.require_pages(parent)
            return replay_through(head, parent, last_token, responses, self.settings.replay_tokens)

        state = self.step_state
        if not state.is_active:
            return replay_of(head, responses)
        if is_grad_enabled():
            parent.place_gradient()  # when a step that was never interrupted does, so that it gets the same tiers
        content = ("replay", self.settings.read_phase, parent.digest, last_token, is_grad_enabled())
        keys = [state.key(content, response.numpy()) for response in responses]
        return replay_once(state, keys, head, responses, replay_of)

    def sweep(self, span: Span, seed: int = 0, progress: Progress = no_progress, loss: SpanLoss | None = None) -> None:
        """Carry the gradient that has reached `span`, and that of its own loss, on to its parent and the weights.

        Sweep a span's descendants before it. `seed` chooses the chunks of a sampled sweep, which a span with a loss
        never gets, as each of its chunks holds a part of that loss. `loss` is for a span that was read without one.
        """
        for other in self.open_spans():
            if self._pending_losses[other] and span in other.lineage[:-1]:
                raise UnsweptGradientError("A span was swept before a later one whose loss has not been swept.")
        loss = loss or self._pending_losses[span]
        state = self._span_state
        key = state.key("sweep", span.digest) if state.is_active else ""
        record = state.recall(key)
        if record and record.facts is not None:
            span.place_gradient()
            swept = record.facts
            self.counts.tokens["restored"] += swept
        elif loss or span.needs_sweep:
            self.model.require_same_weights()
            self.step_state.before_new_gradient()
            self.require_pages(span)
            state.keep(key, Record(has_gradient=True))  # the span's own record has the cursor
            swept = self._sweep(span, seed, progress, loss)
            state.keep(key, Record(swept, has_gradient=True))
        else:
            return
        self._pending_losses[span] = None
        self._kept_tokens.pop(span, None)
        self.counts.tokens["swept"] += swept
        self._count_pass(span, loss, forward=0, backward=swept / len(span.ids))

    @contextmanager
    def borrowing_pages(self, parents: Iterable[Span]) -> Iterator[None]:
        """Bring offloaded pages of these spans and their ancestors to the device, into the room that graphs leave."""
        spare_bytes = self.settings.sampling_bytes - self._storage.device_bytes
        with ExitStack() as stack:
            if self.settings.cuda_graphs:
                stack.enter_context(self.step_state.recording_graphs())
            for span in dict.fromkeys(span for parent in parents for span in parent.lineage):
                state = span.claim.state
                first = state.first_borrowed(spare_bytes)
                if first < state.device_start and not span.visible_tokens:
                    stack.enter_context(span.store.borrowing(first))
                    spare_bytes -= state.shape.page_bytes(first, state.device_start)
            yield

    def require_fresh(self, span: Span) -> None:
        """Raise if `span` is closed, or no longer describes the model."""
        span.store.require_open()
        if self.settings.checks_weights_often:
            self.model.require_same_weights()

    def count_rows(self, parent: Span, lengths: Sequence[int], backward: bool, trained_share: float = 1) -> None:
        """Count one pass over rows of these lengths that follow `parent`."""
        tokens = sum(lengths)
        mean_length = math.ceil(tokens / len(lengths))
        times = tokens / mean_length
        positions = range(parent.stop, parent.stop + mean_length)
        self.counts.passes.append(Pass(positions, times, times if backward else 0, trained_share))

    def close(self) -> None:
        for span in reversed(self.open_spans()):
            span.close()
        self._storage.close()

    def open_spans(self) -> list[Span]:
        """Return the spans in the order in which they were made."""
        return [span for span in self._pending_losses if not span.is_closed]

    def _read(self, span: Span, kept_tokens: int, scored: SpanLoss | None, progress: Progress) -> int:
        """Read what the step's snapshot lacks of a new span, and return how many tokens that snapshot has spared."""
        with self._phase(self.settings.read_phase, len(span.ids), progress) as advance:
            needs_pages = self._recorded.take_up(span, kept_tokens)
            if not needs_pages:
                return len(span.ids)
            restored = span.read_stop - span.start
            if span.parent:
                self.require_pages(span.parent)
            if restored:
                advance(restored)
            span.read(advance, scored.of_chunk if scored else None, kept_tokens, scored.chunks if scored else None)
        return restored

    def _sweep(self, span: Span, seed: int, progress: Progress, loss: SpanLoss | None) -> int:
        sweep_sampling = None
        if self.settings.sweep_share is not None and loss is None:
            sweep_sampling = SweepSampling(self.settings.sweep_share, seed)
        with self._phase("sweep", len(span.ids), progress) as advance:
            if cursor := span.sweep_cursor:
                self.counts.tokens["restored"] += cursor.visited_tokens
                advance(max(0, len(span.ids) - cursor.chunks_left * span.chunk_size))
            return span.sweep(advance, loss.of_chunk if loss else None, sweep_sampling, loss.chunks if loss else None)

    def _new_span(
        self,
        ids: Tensor,
        parent: Span | None,
        keeps_gradient: bool,
        start: int | None = None,
        sequence_length: int | None = None,
    ) -> Span:
        settings = self.settings
        span = Span(
            self.model,
            ids,
            settings.chunk_size,
            settings.page_size,
            keeps_gradient,
            parent,
            self._storage,
            visible_tokens=settings.visible_tokens,
            recomputes_layers=settings.recomputes_layers,
            start=start,
            rope_length=self.model.rope.length_for(sequence_length or settings.sequence_length),
        )
        self._pending_losses[span] = None
        return span

    def _count_pass(self, span: Span, loss: SpanLoss | None, forward: float, backward: float) -> None:
        trained_share = loss.trained_share if loss else 0
        self.counts.passes.append(Pass(range(span.start, span.stop), forward, backward, trained_share))

    @contextmanager
    def _phase(self, name: str, tokens: int, progress: Progress) -> Iterator[Progress]:
        """Time a loop over chunks. A snapshot may be taken after each."""
        with self._timed(name, tokens, progress) as advance:

            def advance_and_rest(done: int) -> None:
                advance(done)
                self.step_state.rest(name)

            yield advance_and_rest

    def _timed(self, name: str, tokens: int, progress: Progress) -> AbstractContextManager[Progress]:
        if self._monitor is None:
            return nullcontext(progress)
        return self._monitor.phase(name, tokens)
