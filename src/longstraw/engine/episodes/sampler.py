"""Sampling episodes' calls as they come. All running calls decode in one batch, and none reads its history again."""

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from torch import nn

from longstraw.data.tokens import Ids
from longstraw.data.trajectory import Trajectory
from longstraw.engine.decode.decoder import Decoder
from longstraw.engine.decode.rows import Row
from longstraw.engine.decode.sample import add_draw, is_worth_compiling
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.episodes.histories import Histories
from longstraw.engine.episodes.index import SpanIndex
from longstraw.engine.span import Progress
from longstraw.models.fused.interface import Forward
from longstraw.specs.passes import Pass

# A pass over one row's new tokens holds up the batch for about so many steps. Fewer are read one in each step.
_STEPS_PER_PASS = 2


@dataclass(eq=False)
class Call:
    """One request for a response."""

    number: int
    episode: Hashable
    prompt: Ids
    key: int  # seeds its noise
    max_tokens: int
    stop_strings: tuple[str, ...] = ()
    response: Trajectory = field(default_factory=lambda: Trajectory(truncated=True))

    def sampling(self, usual: Sampling) -> Sampling:
        """Return the usual settings with this call's limit and stop strings."""
        return replace(
            usual,
            max_new_tokens=self.max_tokens,
            min_new_tokens=min(self.max_tokens, usual.min_new_tokens),
            stop_strings=usual.stop_strings + self.stop_strings,
        )


class CallSampler:
    """Decodes at most `slots` calls at a time, in rows of `row_tokens`. Close it when done.

    All ranks of a context-parallel group make the same calls of it.
    """

    def __init__(self, index: SpanIndex, sampling: Sampling, slots: int, row_tokens: int, progress: Progress) -> None:
        self._index = index
        self._tree = index.tree
        self._model = index.tree.model
        self._sampling = sampling
        self._slots = slots
        self._row_tokens = row_tokens
        self._progress = progress
        self._waiting: list[Call] = []
        self._running: dict[Row, tuple[Call, Sampling]] = {}
        # Both are entered before a step, and left only when a read or a new span needs that.
        self._decoding: ExitStack | None = None
        self._borrowing: ExitStack | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def read_openings(self, prompts: list[Ids]) -> None:
        if prompts:
            self._before_new_span()
            self._index.read_openings(prompts)

    def submit(self, call: Call) -> None:
        self._waiting.append(call)

    def step(self) -> list[Call]:
        """Start the calls for which there is room, decode one token, and return the calls that have ended."""
        for call in list(self._waiting):
            if self._decoder.has_room and self._start(call):
                self._waiting.remove(call)
        for row in list(self._running):
            if row.length == self._row_tokens:
                following = self._histories.fold(row)
                self._running[following] = self._running.pop(row)
                self._decoder.add(following)

        self._prepare_to_decode()
        ended = []
        for row, token, logprob in self._decoder.step():
            call, sampling = self._running[row]
            if add_draw(call.response, token, logprob, sampling, self._model):
                del self._running[row]
                self._histories.pause(row)
                positions = range(len(call.prompt), len(call.prompt) + len(call.response.ids))
                self._tree.counts.passes.append(Pass(positions, 1, 0, 1))
                ended.append(call)
        self._tree.step_state.rest_while_decoding()
        return ended

    def end_episode(self, episode: Hashable, trains: bool) -> None:
        """Give up an episode's unfinished calls, and free its rows. If it `trains`, long ones are kept as spans."""
        self._waiting = [call for call in self._waiting if call.episode != episode]
        self._running = {row: each for row, each in self._running.items() if each[0].episode != episode}
        if "_histories" in vars(self):
            self._histories.end_episode(episode, self._tree.settings.replay_tokens if trains else np.inf)

    def close(self) -> None:
        """Free the rows and any copy of the weights now. A cycle of references would hold them through the sweep."""
        self._before_new_span()
        self._running.clear()
        for name in ("_histories", "_decoder", "_forwards"):
            vars(self).pop(name, None)

    @cached_property
    def _decoder(self) -> Decoder:
        """It is made for the first call, so that it takes no memory while the prompts are read."""
        settings = self._tree.settings
        contexts = [len(self._waiting[0].prompt)] * self._slots
        return Decoder(
            self._model,
            self._sampling,
            self._slots,
            row_tokens=self._row_tokens,
            spare_rows=self._model.cp_group.size,  # so that a full row can be copied on any rank
            boundary_tokens=settings.chunk_size if self._model.is_recurrent else 0,
            captures=settings.cuda_graphs,
            compiles=is_worth_compiling(self._model, contexts, self._row_tokens),
        )

    @cached_property
    def _histories(self) -> Histories:
        return Histories(self._index, self._decoder, self._slots, self._row_tokens, self._before_new_span)

    @cached_property
    def _forwards(self) -> dict[nn.Module, Forward]:
        return self._model.decoding_forwards(self._slots, self._tree.settings.copies_weights)

    def _start(self, call: Call) -> bool:
        row = self._histories.row_for(call.episode, call.prompt, call.max_tokens)
        if row is None:
            return False
        row.key, row.drawn = call.key, 0
        unread = len(row.ids) - 1 - row.length
        start = row.parent.stop + row.length
        self._tree.counts.tokens["read"] += unread
        self._tree.counts.passes.append(Pass(range(start, start + unread), 1, 0, 0))
        calls = min(self._slots, len(self._waiting) + len(self._running))
        if unread > _STEPS_PER_PASS * calls or (unread and self._has_twin(call)):
            self._stop_decoding()
            self._decoder.read_given(row, self._tree.settings.chunk_size, self._progress)
        self._decoder.add(row)
        self._running[row] = (call, call.sampling(self._sampling))
        return True

    def _has_twin(self, call: Call) -> bool:
        """Return whether another waiting call has the same prompt, and so could copy what this one reads."""
        return any(other is not call and np.array_equal(other.prompt, call.prompt) for other in self._waiting)

    def _prepare_to_decode(self) -> None:
        if self._borrowing is None:
            self._borrowing = ExitStack()
            self._borrowing.enter_context(self._tree.borrowing_pages(self._index.spans))
        if self._decoding is None:
            self._decoding = ExitStack()
            self._decoding.enter_context(self._model.decoding_with(self._forwards))

    def _stop_decoding(self) -> None:
        decoding, self._decoding = self._decoding, None
        if decoding:
            decoding.close()

    def _before_new_span(self) -> None:
        """Give the model its own forward passes back, and the device the room of borrowed pages."""
        self._stop_decoding()
        borrowing, self._borrowing = self._borrowing, None
        if borrowing:
            borrowing.close()
            self._decoder.forget_batch()
