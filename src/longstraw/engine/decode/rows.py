"""The rows that a decoder works on, and the tables that describe a batch of them to the layers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from longstraw.engine.span import Piece, Span
from longstraw.snapshots.record import Part
from longstraw.state.decoding import NO_BLOCK, BatchTables, SpanRows
from longstraw.state.pages import Tensors
from longstraw.state.pool import BlockPool

_NEVER = 2**40  # the start of a free block, which puts all of its places in the future
_LEAST_PADDED_QUERIES = 8


@dataclass(eq=False)
class Row:
    """A response in the making. It is in a slot of the decoder's batch, or paused."""

    parent: Span
    key: int  # seeds its noise
    ids: list[int]  # the tokens that follow `parent`, given or drawn. It draws once it has read them all.
    length: int = 0  # how many of them it has read
    drawn: int = 0  # how many tokens it has drawn
    rank: int = 0  # the rank of the context-parallel group that holds its blocks
    blocks: list[int] = field(default_factory=list)  # on that rank
    carried: dict[int, Tensors] | None = None  # each recurrent layer's state, while it is paused
    boundaries: dict[int, dict[int, Tensors]] = field(default_factory=dict)  # the same after whole chunks, by length
    saved: dict[int, Part] = field(default_factory=dict)  # what snapshots have of its blocks, by the length it ends at


def pieces_by_parent(rows: Iterable[Row]) -> dict[Span, list[Piece]]:
    """Return the pieces that each parent's rows attend to. A span is cut wherever a row leaves it, so none overlap."""
    seen = {row.parent: row.parent.pieces for row in rows}
    stops: dict[Span, set[int]] = defaultdict(set)
    for pieces in seen.values():
        for piece in pieces:
            stops[piece.span].add(piece.stop)
    by_parent: dict[Span, list[Piece]] = {parent: [] for parent in seen}
    for parent, pieces in seen.items():
        for span, start, stop in pieces:
            edges = [start, *sorted(edge for edge in stops[span] if edge <= stop)]
            by_parent[parent] += [Piece(span, *ends) for ends in pairwise(edges)]
    return by_parent


@dataclass(frozen=True)
class BatchShape:
    """All that a step's operators and shapes depend on."""

    batch: int
    most_blocks: int  # of one row
    extent: int  # the blocks at the front of the pool that attention reads
    queries: dict[Piece, int]  # for each piece of a span that a row follows, how many rows attend to it

    @classmethod
    def of(cls, slots: Sequence[Row | None], block_tokens: int) -> "BatchShape":
        """Return the least shape that holds these rows, once each has a block for its next token."""
        rows = [row for row in slots if row]
        pieces = pieces_by_parent(rows)
        queries = Counter(piece for row in rows for piece in pieces[row.parent])
        most_blocks = max(row.length for row in rows) // block_tokens + 1
        extent = max(max(row.blocks) for row in rows) + 1
        return cls(len(slots), most_blocks, extent, queries)

    def fits_in(self, other: "BatchShape") -> bool:
        """Return whether `other` has room for this batch, and reads no span and few blocks that it does not need."""
        if self.batch != other.batch or self.queries.keys() != other.queries.keys():
            return False
        has_queries = all(count <= other.queries[piece] for piece, count in self.queries.items())
        return (
            has_queries and self.most_blocks <= other.most_blocks and other.extent // 2 <= self.extent <= other.extent
        )

    def with_room(self, capacity: int) -> "BatchShape":
        """Return a larger shape, which will serve many steps while rows grow, end and begin."""
        queries = {}
        for piece, count in self.queries.items():
            queries[piece] = min(self.batch, max(_LEAST_PADDED_QUERIES, 1 << (count - 1).bit_length()))
        extent = min(capacity, self.extent + max(self.batch, self.extent // 8), 2 * self.extent)
        return BatchShape(self.batch, 2 * self.most_blocks, extent, queries)


class Batch:
    """The tensors that a step of one shape reads. They stay where they are, and only their values change."""

    def __init__(self, shape: BatchShape, pool: BlockPool, device: torch.device, compiles: bool) -> None:
        self.shape = shape
        self.pieces = list(shape.queries)
        self.compiles = compiles and all(piece.span.decodes_on_device for piece in self.pieces)

        def new(*size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.long, device=device)

        self._per_token = new(3, shape.batch)
        self.ids, lengths, self.drawn = self._per_token
        self.tables = BatchTables(
            block_tokens=pool.block_tokens,
            scratch_block=pool.scratch_block,
            starts=new(shape.batch),
            lengths=lengths,
            blocks=new(shape.batch, shape.most_blocks),
            owners=new(shape.extent),
            block_starts=new(shape.extent),
            spans=tuple(SpanRows(new(count), new(shape.batch)) for count in shape.queries.values()),
            longest_span=max((piece.stop - piece.start for piece in self.pieces), default=0),
        )

    def set_tokens(self, slots: Sequence[Row | None]) -> None:
        """Give each row its next token. An empty slot reads token 0, and nothing is kept of it."""
        values = [(row.ids[row.length], row.length, row.drawn) if row else (0, 0, 0) for row in slots]
        _fill(self._per_token, np.array(values).T)

    def set_rows(self, slots: Sequence[Row | None], rank: int) -> None:
        """Write where the rows' tokens lie on `rank`, after any of them has begun, ended or taken a block."""
        tables = self.tables
        blocks = np.full(tables.blocks.shape, NO_BLOCK)
        owners = np.zeros(self.shape.extent, np.int64)
        block_starts = np.full(self.shape.extent, _NEVER)
        pieces = pieces_by_parent(row for row in slots if row)
        followers: dict[Piece, list[int]] = {piece: [] for piece in self.pieces}
        for slot, row in enumerate(slots):
            if row is None:
                continue
            if row.rank == rank:
                blocks[slot, : len(row.blocks)] = row.blocks
                owners[row.blocks] = slot
                block_starts[row.blocks] = np.arange(len(row.blocks)) * tables.block_tokens
            for piece in pieces[row.parent]:
                followers[piece].append(slot)
        _fill(tables.starts, np.array([row.parent.stop if row else 0 for row in slots]))
        _fill(tables.blocks, blocks)
        _fill(tables.owners, owners)
        _fill(tables.block_starts, block_starts)

        for span_rows, span_slots in zip(tables.spans, followers.values(), strict=True):
            places = np.full(len(slots), -1)
            places[span_slots] = np.arange(len(span_slots))
            _fill(span_rows.places, places)
            _fill(span_rows.rows, np.pad(span_slots, (0, len(span_rows.rows) - len(span_slots)), mode="edge"))


def _fill(tensor: Tensor, values: np.ndarray) -> None:
    tensor.copy_(torch.from_numpy(values), non_blocking=True)
