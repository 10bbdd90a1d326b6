"""The prompt tree: the one driver of spans, for GRPO, the reference model, `sft` and the public `read`.

A span is read after any open span, so the tree can grow at any time. The tree places each span's state within one
budget, shows the progress of each phase, and counts the work.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch import Tensor, is_grad_enabled

from longstraw.data.trajectory import Trajectory
from longstraw.engine.decode.sample import Start, sample
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.memory import LayerState
from longstraw.engine.replay import Head, Replay, replay, replay_through
from longstraw.engine.span import ChunkOutput, Progress, Span, no_progress
from longstraw.engine.sweep_sampling import SweepSampling
from longstraw.errors import UnsweptGradientError
from longstraw.models.attach import AttachedModel
from longstraw.monitor.interface import Monitor
from longstraw.specs.passes import Pass
from longstraw.specs.placement import StateShape, TierBudget
from longstraw.state.tiers.base import Usage
from longstraw.state.tiers.storage import Storage


@dataclass(frozen=True)
class TreeSettings:
    """The sizes and options that all spans of a tree share."""

    chunk_size: int
    page_size: int
    replay_tokens: int  # a longer response is itself read and swept in chunks
    tier_budget: TierBudget = field(default_factory=TierBudget)
    attention_budget: TierBudget | None = None  # with one, the read keeps attention's results for the sweep
    # What the spans may take of the device while sampling, which has no graph. Offloaded pages are borrowed up to it.
    sampling_bytes: int = 0
    recomputes_layers: bool = False
    siblings_share_budget: bool = True  # or else each span may take all that its ancestors leave of `tier_budget`
    offload_dir: str | os.PathLike[str] | None = None
    shares_tiers: bool = (
        False  # all spans use one file, as there may be thousands. It shrinks only when the tree closes.
    )
    # The share of the chunks that a sweep visits, on average. None is the exact sweep.
    sweep_share: float | None = None
    visible_tokens: int | None = None  # how many of each span's tokens sampling attends to; None is all
    copies_weights: bool = False  # while sampling
    cuda_graphs: bool = False  # while sampling
    entropy_has_gradient: bool = False  # in a replay
    # The whole sequence's length, for a model whose RoPE depends on it. The read of a first span may give its own.
    sequence_length: int = 0
    read_phase: str = "read"  # the name under which reads are timed and counted
    # Checking that the weights have not changed reads all trained weights. A sweep always checks. A caller who may
    # step the optimizer at any time needs it before each sample and replay too.
    checks_weights_often: bool = True


@dataclass
class WorkCounts:
    """The work that trees have done since the last `restart`."""

    usage: Usage = field(default_factory=Usage)
    # Counts of prompt tokens, under the keys "read", "kept", "swept" and "reference".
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

    Progress goes to `monitor` if there is one, and otherwise to each call's own `progress`.
    """

    def __init__(
        self,
        model: AttachedModel,
        settings: TreeSettings,
        monitor: Monitor | None = None,
        counts: WorkCounts | None = None,
    ) -> None:
        self.model = model
        self.settings = settings
        self.counts = counts or WorkCounts()
        self._monitor = monitor
        self._storage = Storage(
            settings.tier_budget,
            settings.attention_budget,
            settings.offload_dir,
            self.counts.usage,
            settings.siblings_share_budget,
            {} if settings.shares_tiers else None,
        )
        # Every span, with the loss that its sweep has yet to compute. A span that its owner drops is freed.
        self._pending_losses: WeakKeyDictionary[Span, SpanLoss | None] = WeakKeyDictionary()

    @property
    def kept_tokens(self) -> int:
        """Return how many tokens of the open spans hold a graph from their read."""
        return sum(span.kept_tokens for span in self._open_spans())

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
        with self._phase(settings.read_phase, len(ids), progress) as advance:
            span.read(advance, scored.of_chunk if scored else None, kept_tokens, scored.chunks if scored else None)
        self.counts.tokens[settings.read_phase] += len(ids)
        self.counts.tokens["kept"] += span.kept_tokens
        self._count_pass(span, loss or scored, forward=1, backward=0)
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
        with (
            self._phase("sample", len(starts) * sampling.max_new_tokens, progress) as advance,
            self.borrowing_pages(start.parent for start in starts),
        ):
            responses = sample(starts, sampling, batch_size, advance, copies_weights, self.settings.cuda_graphs)
        lengths: dict[tuple[Span, int], list[int]] = {}
        for start, response in zip(starts, responses, strict=True):
            lengths.setdefault((start.parent, start.last_token), []).append(len(response.ids))
        for (parent, _), own in lengths.items():
            self.count_rows(parent, own, backward=False)
        return responses

    def replay(self, parent: Span, last_token: int, responses: Sequence[Tensor], temperature: float) -> Replay:
        """Return the log-probabilities of responses that follow `parent` and then the token `last_token`."""
        self.count_rows(parent, [len(response) for response in responses], backward=is_grad_enabled())
        settings = self.settings
        return replay(parent, last_token, responses, temperature, settings.replay_tokens, settings.entropy_has_gradient)

    def replay_through(self, head: Head, parent: Span, last_token: int, responses: Sequence[Tensor]) -> Tensor:
        """Replay such responses through `head`, in place of taking their log-probabilities."""
        self.count_rows(parent, [len(response) for response in responses], backward=is_grad_enabled())
        return replay_through(head, parent, last_token, responses, self.settings.replay_tokens)

    def sweep(self, span: Span, seed: int = 0, progress: Progress = no_progress, loss: SpanLoss | None = None) -> None:
        """Carry the gradient that has reached `span`, and that of its own loss, on to its parent and the weights.

        Sweep a span's descendants before it. `seed` chooses the chunks of a sampled sweep, which a span with a loss
        never gets, as each of its chunks holds a part of that loss. `loss` is for a span that was read without one.
        """
        for other in self._open_spans():
            if self._pending_losses[other] and span in other.lineage[:-1]:
                raise UnsweptGradientError("A span was swept before a later one whose loss has not been swept.")
        loss = loss or self._pending_losses[span]
        if not (loss or span.needs_sweep):
            return
        self.model.require_same_weights()
        self._pending_losses[span] = None
        sweep_sampling = None
        if self.settings.sweep_share is not None and loss is None:
            sweep_sampling = SweepSampling(self.settings.sweep_share, seed)
        with self._phase("sweep", len(span.ids), progress) as advance:
            swept = span.sweep(advance, loss.of_chunk if loss else None, sweep_sampling, loss.chunks if loss else None)
        self.counts.tokens["swept"] += swept
        self._count_pass(span, loss, forward=0, backward=swept / len(span.ids))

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
        for span in reversed(self._open_spans()):
            span.close()
        self._storage.close()

    def _open_spans(self) -> list[Span]:
        return [span for span in self._pending_losses if not span.is_closed]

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
            settings.visible_tokens,
            settings.recomputes_layers,
            start,
            self.model.rope.length_for(sequence_length or settings.sequence_length),
        )
        self._pending_losses[span] = None
        return span

    @contextmanager
    def borrowing_pages(self, parents: Iterable[Span]) -> Iterator[None]:
        """Bring offloaded pages of these spans and their ancestors to the device, into the room that graphs leave."""
        spare_bytes = self.settings.sampling_bytes - self._storage.device_bytes
        with ExitStack() as stack:
            for span in dict.fromkeys(span for parent in parents for span in parent.lineage):
                state = span.claim.state
                first = state.first_borrowed(spare_bytes)
                if first < state.device_start and not span.visible_tokens:
                    stack.enter_context(span.store.borrowing(first))
                    spare_bytes -= state.shape.page_bytes(first, state.device_start)
            yield

    def _count_pass(self, span: Span, loss: SpanLoss | None, forward: float, backward: float) -> None:
        trained_share = loss.trained_share if loss else 0
        self.counts.passes.append(Pass(range(span.start, span.stop), forward, backward, trained_share))

    def _phase(self, name: str, tokens: int, progress: Progress) -> AbstractContextManager[Progress]:
        if self._monitor is None:
            return nullcontext(progress)
        return self._monitor.phase(name, tokens)
