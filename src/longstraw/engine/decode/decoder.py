"""Decoding one token in each row, with no gradient. Rows may follow different spans, which may share ancestors.

Each rank of a context-parallel group runs all rows, over its own pages.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest

import torch
from torch import Tensor
from torch.nn.functional import pad

from longstraw.engine.decode.capture import CapturedSteps
from longstraw.engine.memory import SpanMemory
from longstraw.engine.span import Span
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.specs.tiles import DECODE_GROWTH
from longstraw.state.memory import Past
from longstraw.state.pages import Page, Tensors


class Decoder:
    def __init__(self, parents: Sequence[Span], captures: bool = False) -> None:
        """Prepare to decode a batch of rows.

        `parents` has one span for each row. A span's pages are visited once for each run of rows under it.
        """
        self._model = parents[0].model
        self._rows = _DecodeRows(parents)
        self._memories: dict[int, _DecodeMemory] = {}
        self._captured = CapturedSteps(self._model, self._memory, len(parents)) if captures else None

    def step(self, tokens: Tensor) -> Tensor:
        """Return the logits after one more token in each row."""
        ids = tokens.unsqueeze(1)
        starts = self._rows.starts + self._rows.length
        logits = self._captured(ids, starts) if self._captured else self._model.next_logits(ids, starts, self._memory)
        self._rows.length += 1
        return logits

    def close(self) -> None:
        if self._captured:
            self._captured.close()
        self._captured = None

    def keep(self, rows: list[int]) -> None:
        """Drop all rows but these."""
        self._rows.arrange([self._rows.parents[row] for row in rows])
        index = torch.tensor(rows, device=self._model.device)
        for memory in self._memories.values():
            memory.keep_rows(index)

    def _memory(self, layer: int) -> "_DecodeMemory":
        if layer not in self._memories:
            self._memories[layer] = _DecodeMemory(self._rows, layer, SequenceShard(self._model.cp_group))
        return self._memories[layer]


class _DecodeRows:
    """Which rows follow which spans."""

    def __init__(self, parents: Sequence[Span]) -> None:
        self.length = 0  # how many tokens of its own each row has
        self.arrange(parents)

    def arrange(self, parents: Sequence[Span]) -> None:
        self.parents = parents
        self.starts = torch.tensor([[span.stop] for span in parents], device=parents[0].model.device)
        self.branches = list(_runs(parents))  # each parent, with the rows that follow it
        self.spans: list[tuple[slice, Span]] = []  # the same for all their ancestors too, level by level
        for level in zip_longest(*(span.lineage for span in parents)):
            self.spans += _runs(level)


def _runs(spans: Sequence[Span | None]) -> Iterator[tuple[slice, Span]]:
    """Yield each run of neighbouring rows that have the same span."""
    start = 0
    for span, run in groupby(spans):
        stop = start + len(list(run))
        if span:
            yield slice(start, stop), span
        start = stop


class _DecodeMemory:
    """One layer's `Memory` while decoding. It holds the state of the rows' own tokens."""

    def __init__(self, rows: _DecodeRows, layer: int, share: SequenceShard) -> None:
        self._rows = rows
        self._layer = layer
        self.share = share
        self._own: Tensors = ()  # kept: each [rows, heads, capacity, width]; carried: each [rows, ...]

    def keep(self, *tensors: Tensor) -> Tensors:
        if self.share.cp_group.rank:  # the group's first rank holds all of it
            return tuple(tensor[:, :, :0] for tensor in tensors)
        length = self._rows.length
        if length % DECODE_GROWTH == 0:
            full = self._own or [tensor[:, :, :0] for tensor in tensors]
            self._own = tuple(pad(held, (0, 0, 0, DECODE_GROWTH)) for held in full)
        for held, tensor in zip(self._own, tensors, strict=True):
            held.narrow(2, length, 1).copy_(tensor)
        return tuple(held.narrow(2, 0, length + 1) for held in self._own)

    def branches(self) -> Sequence[tuple[slice, Past]]:
        length = self._rows.length
        return [(rows, self._after(span, length)) for rows, span in self._rows.branches]

    def shared_pages(self, q: Tensor, scale: float) -> Iterator[tuple[slice, Page]]:
        for rows, span in self._rows.spans:
            for page in span.pages_to_decode(self._layer, q[rows], scale):
                yield rows, page

    def recall(self, *sources: Tensor) -> Tensors | None:
        if self._own:
            return self._own
        parts = [self._after(span, 0).recall(sources[0][rows]) for rows, span in self._rows.branches]
        if len(parts) == 1 or not any(parts):
            return parts[0]
        # Rows with an empty prompt start from zeros.
        example = next(filter(None, parts))
        filled = []
        for part, (rows, _) in zip(parts, self._rows.branches, strict=True):
            count = rows.stop - rows.start
            filled.append(part or [tensor.new_zeros(count, *tensor.shape[1:]) for tensor in example])
        return tuple(map(torch.cat, zip(*filled, strict=True)))

    def carry(self, *tensors: Tensor) -> None:
        self._own = tensors

    def keep_rows(self, rows: Tensor) -> None:
        self._own = tuple(held.index_select(0, rows) for held in self._own)

    def _after(self, span: Span, tokens: int) -> SpanMemory:
        return SpanMemory(span, self._layer, span.stop + tokens, self.share)
