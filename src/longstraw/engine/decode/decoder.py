"""Running one token a row, with no gradient. Rows may follow different spans, which may share ancestors.

Each rank of a team runs all rows, over its own pages.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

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
        """A parent for each row. A span's pages are visited once for each run of rows under it."""
        self._model, self._rows = parents[0].model, _Rows(parents)
        self._memories: dict[int, _DecodeMemory] = {}
        self._captured = CapturedSteps(self._model, self._memory, len(parents)) if captures else None

    def step(self, tokens: Tensor) -> Tensor:
        """The logits after one more token in each row."""
        ids, starts = tokens.unsqueeze(1), self._rows.starts + self._rows.length
        logits = self._captured(ids, starts) if self._captured else self._model.next_logits(ids, starts, self._memory)
        self._rows.length += 1
        return logits

    def close(self) -> None:
        if self._captured:
            self._captured.close()
        self._captured = None

    def keep(self, rows: list[int]) -> None:
        self._rows.arrange([self._rows.parents[row] for row in rows])
        index = torch.tensor(rows, device=self._model.device)
        for memory in self._memories.values():
            memory.keep_rows(index)

    def _memory(self, layer: int) -> "_DecodeMemory":
        if layer not in self._memories:
            self._memories[layer] = _DecodeMemory(self._rows, layer, SequenceShard(self._model.cp_group))
        return self._memories[layer]


class _Rows:
    def __init__(self, parents: Sequence[Span]) -> None:
        self.length = 0  # of each row's own tokens
        self.arrange(parents)

    def arrange(self, parents: Sequence[Span]) -> None:
        self.parents = parents
        self.starts = torch.tensor([[span.stop] for span in parents], device=parents[0].model.device)
        self.branches = list(_runs(parents))
        lineages = [span.lineage for span in parents]
        levels = (
            [spans[level] if level < len(spans) else None for spans in lineages]
            for level in range(max(map(len, lineages)))
        )
        self.spans = [run for level in levels for run in _runs(level)]


def _runs(spans: Sequence[Span | None]) -> Iterator[tuple[slice, Span]]:
    stop = 0
    for span, run in groupby(spans):
        start, stop = stop, stop + len(list(run))
        if span:
            yield slice(start, stop), span


class _DecodeMemory:
    """One layer's. It holds the state of the rows' own tokens."""

    def __init__(self, rows: _Rows, layer: int, share: SequenceShard) -> None:
        self._rows, self._layer, self.share = rows, layer, share
        self._own: Tensors = ()  # kept: each [rows, heads, capacity, width]; carried: each [rows, ...]

    def keep(self, *tensors: Tensor) -> Tensors:
        if self.share.cp_group.rank:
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
            yield from ((rows, page) for page in span.pages_to_decode(self._layer, q[rows], scale))

    def recall(self, *sources: Tensor) -> Tensors | None:
        if self._own:
            return self._own
        parts = [self._after(span, 0).recall(sources[0][rows]) for rows, span in self._rows.branches]
        if len(parts) == 1 or not any(parts):
            return parts[0]
        blank = [torch.zeros_like(tensor[:1]) for tensor in next(filter(None, parts))]  # before the first token
        filled = [
            part or [tensor.expand(rows.stop - rows.start, *tensor.shape[1:]) for tensor in blank]
            for part, (rows, _) in zip(parts, self._rows.branches, strict=True)
        ]
        return tuple(map(torch.cat, zip(*filled, strict=True)))

    def carry(self, *tensors: Tensor) -> None:
        self._own = tensors

    def keep_rows(self, rows: Tensor) -> None:
        self._own = tuple(held.index_select(0, rows) for held in self._own)

    def _after(self, span: Span, tokens: int) -> SpanMemory:
        return SpanMemory(span, self._layer, span.stop + tokens, self.share)
