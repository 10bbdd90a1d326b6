"""Episodes' recent tokens, which stay in the decoder's rows from one call to the next.

A row holds a bounded number of tokens. What outgrows it becomes a span, with the state that the row had.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from longstraw.data.tokens import Ids, common_length
from longstraw.engine.decode.decoder import Decoder
from longstraw.engine.decode.rows import Row
from longstraw.engine.episodes.index import Matches, SpanIndex, tokens_through
from longstraw.engine.memory import LayerState
from longstraw.engine.span import Span

_PAUSED_ROWS_PER_SLOT = 2  # each holds its recurrent state, however few tokens it has


@dataclass
class _Held:
    episode: Hashable
    reserved_blocks: int = 0  # while it runs, the most that its call can take
    copied_tokens: int = 0  # that it has in common with another row of its episode


class Histories:
    """Gives each call a row that holds as much of its prompt as any row or span has read."""

    def __init__(
        self, index: SpanIndex, decoder: Decoder, slots: int, row_tokens: int, before_new_span: Callable[[], None]
    ) -> None:
        self._index = index
        self._decoder = decoder
        self._store = decoder.store
        self._most_paused = _PAUSED_ROWS_PER_SLOT * slots
        self._row_tokens = row_tokens
        self._before_new_span = before_new_span
        self._chunk_size = index.tree.settings.chunk_size
        self._is_recurrent = index.tree.model.is_recurrent
        self._rows: dict[Row, _Held] = {}  # the least recently used first

    def row_for(self, episode: Hashable, prompt: Ids, max_tokens: int) -> Row | None:
        """Return a paused row that has `prompt` and has yet to read some of it, or None if there is no room now."""
        matches = self._index.match(prompt[:-1])
        span, position = self._index.deepest(matches)
        source, length = self._best_row(episode, prompt[:-1], matches, position)
        if source and len(prompt) - source.parent.stop > self._row_tokens:
            span = self._as_span(source, length)
            source, position = None, span.stop
        parent = source.parent if source else self._index.cut(span, position)
        if not source and len(prompt) - parent.stop > self._row_tokens // 2 + 1:
            self._before_new_span()
            parent = self._index.read(prompt[parent.stop : -1], parent)
        for row in self._paused_rows(episode):
            if row is not source and self._shared_tokens(row, prompt[:-1], matches) == row.length:
                self.drop(row)  # another row or a span has all of it

        ids = prompt[parent.stop :].tolist()
        blocks = self._store.blocks_for(min(self._row_tokens, len(ids) - 1 + max_tokens))
        if source and source in self._paused_rows(episode) and length == source.length:
            if not self._make_room(source.rank, blocks - len(source.blocks), source):
                return None
            row, row.ids = source, ids
        else:
            rank = source.rank if source else self._store.emptiest_rank
            if not self._make_room(rank, blocks, source):
                return None
            row = self._new_row(episode, parent, ids, rank, source, length)
        self._rows[row] = self._rows.pop(row)
        self._rows[row].reserved_blocks = blocks
        return row

    def pause(self, row: Row) -> None:
        """Take back a row whose call has ended."""
        self._decoder.pause(row)
        self._rows[row] = self._rows.pop(row)
        self._rows[row].reserved_blocks = 0
        paused = self._paused_rows()
        if len(paused) > self._most_paused:
            self._evict(paused[0])

    def fold(self, row: Row) -> Row:
        """Turn a running row that is full into a span, and return the row in which its call goes on."""
        span = self._as_span(row, row.length)
        held, rank = self._rows[row], row.rank
        self.drop(row)
        following = Row(span, row.key, row.ids[row.length :], drawn=row.drawn)
        self._store.open(following, rank)
        self._rows[following] = _Held(held.episode, held.reserved_blocks)
        return following

    def end_episode(self, episode: Hashable, longest_dropped: float) -> None:
        """Free an episode's rows. One becomes a span if training would otherwise have to read it again.

        That is so if it has more than `longest_dropped` tokens that no span has, or if other calls branch from it.
        """
        rows = [row for row, held in self._rows.items() if held.episode == episode]
        for row in sorted(rows, key=lambda row: -row.length):
            if longest_dropped < np.inf:
                _, first = self._first_new_token(row, row.length)
                is_shared = self._rows[row].copied_tokens - first >= self._index.least_shared
                if is_shared or row.length - first > longest_dropped:
                    self._as_span(row, row.length)
            self.drop(row)

    def drop(self, row: Row) -> None:
        self._decoder.remove(row)
        del self._rows[row]

    def _paused_rows(self, episode: Hashable = None) -> list[Row]:
        held_rows = self._rows.items()
        return [row for row, held in held_rows if not held.reserved_blocks and episode in (None, held.episode)]

    def _best_row(self, episode: Hashable, ids: Ids, matches: Matches, in_spans: int) -> tuple[Row | None, int]:
        """Return the row that holds the longest prefix of `ids`, unless spans hold more, and how many of its tokens."""
        own = self._paused_rows(episode)
        best, best_length, best_rank = None, 0, (in_spans, False)
        for row in self._rows:
            length = self._shared_tokens(row, ids, matches)
            if self._is_recurrent and length < row.length:
                length -= length % self._chunk_size
            rank = (row.parent.stop + length, row in own and length == row.length)  # going on needs no copy
            if length > 0 and rank > best_rank:
                best, best_length, best_rank = row, length, rank
        return best, best_length

    def _shared_tokens(self, row: Row, ids: Ids, matches: Matches) -> int:
        if matches.get(row.parent) != row.parent.stop:
            return 0
        return common_length(np.array(row.ids[: row.length], np.int32), ids[row.parent.stop :])

    def _new_row(
        self, episode: Hashable, parent: Span, ids: list[int], rank: int, source: Row | None, length: int
    ) -> Row:
        row = Row(parent, 0, ids)
        self._store.open(row, rank)
        self._rows[row] = _Held(episode)
        if source:
            self._store.copy(source, row, length, self._decoder.recurrent_state(source, length))
            if self._rows[source].episode == episode:
                for held in (self._rows[source], self._rows[row]):
                    held.copied_tokens = max(held.copied_tokens, length)
        return row

    def _make_room(self, rank: int, blocks: int, needed: Row | None) -> bool:
        """Evict paused rows of a rank until it has so many more blocks, if that is possible."""
        taken = {row: held.reserved_blocks or len(row.blocks) for row, held in self._rows.items() if row.rank == rank}
        evictable = [row for row in self._paused_rows() if row in taken and row is not needed]
        missing = sum(taken.values()) + blocks - self._store.capacity
        if missing > sum(taken[row] for row in evictable):
            return False
        for row in evictable:
            if missing > 0:
                missing -= taken[row]
                self._evict(row)
        return True

    def _evict(self, row: Row) -> None:
        _, first = self._first_new_token(row, row.length)
        if row.length - first >= min(self._index.least_shared, self._chunk_size):
            self._as_span(row, row.length)
        self.drop(row)

    def _first_new_token(self, row: Row, length: int) -> tuple[Span, int]:
        """Return how many of a row's first `length` tokens a span has already, after the span that they end in."""
        ids = np.concatenate([tokens_through(row.parent), np.array(row.ids[:length], np.int32)])
        span, position = self._index.deepest(self._index.match(ids))
        first = position - row.parent.stop
        if first <= 0 or (self._is_recurrent and first < length and first % self._chunk_size):
            return row.parent, 0  # the row has recurrent state only after whole chunks of its own
        return span, first

    def _as_span(self, row: Row, length: int) -> Span:
        """Return a span that ends after a row's first `length` tokens."""
        span, first = self._first_new_token(row, length)
        parent = self._index.cut(span, row.parent.stop + first)
        if first == length:
            return parent

        def state_of(chunk: slice) -> Iterator[LayerState]:
            tokens = range(first + chunk.start, first + chunk.stop)
            yield from self._store.paged_state(row, tokens)
            for layer, tensors in self._decoder.recurrent_state(row, tokens.stop).items():
                yield LayerState(layer, tensors, paged=False)

        self._before_new_span()
        ids = torch.tensor(row.ids[first:length], dtype=torch.int32)
        return self._index.add(self._index.tree.adopt(ids, parent, state_of, self._index.keeps_gradient))
