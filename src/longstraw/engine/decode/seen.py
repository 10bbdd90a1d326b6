"""The tokens that each row of the decoder has seen, for the repetition penalty."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from longstraw.engine.decode.rows import Row
from longstraw.engine.span import Span


class SeenTokens:
    """Holds `mask`, `[slots, vocabulary]`. It is changed in place, so that a CUDA graph can read it."""

    def __init__(self, slots: int, vocabulary: int, device: torch.device) -> None:
        self.mask = torch.zeros(slots, vocabulary, dtype=torch.bool, device=device)
        self._by_parent: WeakKeyDictionary[Span, Tensor] = WeakKeyDictionary()

    def set_rows(self, rows: Sequence[Row | None]) -> None:
        for slot, row in enumerate(rows):
            if row:
                self.mask[slot] = self._in_prompt(row.parent)
                self.mask[slot, row.ids] = True

    def add_last_tokens(self, rows: Sequence[Row | None]) -> None:
        slots = [slot for slot, row in enumerate(rows) if row]
        self.mask[slots, [row.ids[-1] for row in rows if row]] = True

    def _in_prompt(self, parent: Span) -> Tensor:
        if parent not in self._by_parent:
            mask = self._by_parent[parent] = torch.zeros_like(self.mask[0])
            for span, start, stop in parent.pieces:
                mask[span.ids[start - span.start : stop - span.start].to(mask.device, torch.long)] = True
        return self._by_parent[parent]
