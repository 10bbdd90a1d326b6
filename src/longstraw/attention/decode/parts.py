"""Merging each row's partial results by their log-sum-exp (LSE), in the same few operators however many there are."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from longstraw.attention.decode.masked import hidden_score
from longstraw.attention.merge import merge_lse, merge_ranks
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.state.decoding import BatchTables


class Decoded(NamedTuple):
    """Each row's attention over its keys on this rank."""

    out: Tensor  # [batch, heads, width]
    lse: Callable[[], Tensor]  # computes `[batch, heads]`, which only ranks and sinks need


class Parts:
    """Collects the attention of a batch's queries over disjoint sets of keys.

    Each output is `[queries, key heads, group, width]`, and each LSE `[queries, key heads, group]`.
    """

    def __init__(self, tables: BatchTables, out: Tensor, lse: Tensor, is_by_block: bool) -> None:
        """Begin with the rows' own tokens, which give one result for each block of the pool, or one for each row."""
        self._tables = tables
        self._is_by_block = is_by_block
        self._spans: list[int] = []
        # The first part stands for no keys. Rows that have fewer parts than others are padded with it.
        nothing = tables.once(("nothing", out.shape[1:], out.dtype), lambda: _over_no_keys(out, lse))
        self._outs = [nothing[0], out]
        self._lses = [nothing[1], lse]

    def add(self, span: int, out: Tensor, lse: Tensor) -> None:
        """Add the result of a span's rows over one of its pages.

        A span's results are merged as they come. Held apart, they would pin the holes that fetched pages leave in the
        heap, and memory would grow with the prompt.
        """
        if self._spans and self._spans[-1] == span:
            self._outs[-1], self._lses[-1] = merge_lse(self._outs[-1], self._lses[-1], out, lse)
            return
        self._spans.append(span)
        self._outs.append(out)
        self._lses.append(lse)

    def merged(self) -> Decoded:
        outs, lses = torch.cat(self._outs).to(self._outs[0].dtype), torch.cat(self._lses)
        heads, width = lses[0].numel(), outs.size(-1)
        key = ("parts", self._is_by_block, tuple(self._spans), heads)
        index, bag_starts = self._tables.once(key, lambda: self._index(heads))
        lse = lses.view(-1)[index]
        weights = lse.softmax(1).to(outs.dtype).view(-1)
        out = embedding_bag(index.view(-1), outs.view(-1, width), bag_starts, mode="sum", per_sample_weights=weights)
        return Decoded(out.view(-1, heads, width), lambda: lse.logsumexp(1).view(-1, heads))

    def _index(self, heads: int) -> tuple[Tensor, Tensor]:
        """Return, for each row and head, where its parts lie among all parts' heads, and where that list starts."""
        tables = self._tables
        batch, device = len(tables.lengths), tables.lengths.device
        own = tables.blocks if self._is_by_block else torch.arange(batch, device=device).unsqueeze(1)
        columns = [own + 1]  # NO_BLOCK becomes the first part
        first = 1 + len(self._outs[1])
        for span in self._spans:
            span_rows = tables.spans[span]
            columns.append((span_rows.places + first).masked_fill_(span_rows.places < 0, 0).unsqueeze(1))
            first += len(span_rows.rows)
        parts = torch.cat(columns, dim=1)
        index = (parts.unsqueeze(1) * heads + torch.arange(heads, device=device).unsqueeze(1)).flatten(0, 1)
        return index, torch.arange(0, index.numel(), index.size(1), device=device)


def finished(decoded: Decoded, shard: SequenceShard, sinks: Tensor | None) -> Tensor:
    """Return this rank's output merged with the other ranks' and with the sinks, as `[batch, 1, heads, width]`."""
    out = decoded.out.unsqueeze(1)
    if shard.is_alone and sinks is None:
        return out
    merged, lse = merge_ranks(shard, out, decoded.lse().unsqueeze(1), 0, out.dtype)
    if sinks is not None:  # a sink is one more key, whose value is zero
        merged = merged * (lse - sinks.view(-1)).sigmoid().unsqueeze(-1)
    return merged.to(out.dtype)


def _over_no_keys(like_out: Tensor, like_lse: Tensor) -> tuple[Tensor, Tensor]:
    out = like_out.new_zeros(1, *like_out.shape[1:])
    return out, like_lse.new_full((1, *like_lse.shape[1:]), hidden_score(like_out.dtype))
