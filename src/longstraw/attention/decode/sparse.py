"""Sparse attention while decoding: an indexer's selection of keys, and attention over the selected latents.

A row's best keys may lie in any page or among its own tokens. Each of those places gives a fixed number of candidates,
and the ones that are not among the row's best are masked. So no shape depends on the scores.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from longstraw.attention.decode.masked import as_bias, masked_kernel
from longstraw.attention.decode.parts import Decoded, Parts
from longstraw.attention.selected.select import index_kernel
from longstraw.attention.selected.topk import UNSEEN, priorities_of, scores_per_tile
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.state.decoding import BatchTables, Decoding, gather_tokens
from longstraw.state.pages import Page


@dataclass(frozen=True)
class Candidates:
    """Some queries' best keys in one place. Both tensors are `[queries, candidates]`."""

    tokens: Tensor
    is_selected: Tensor


@dataclass(frozen=True)
class DecodingSelection:
    own: Candidates  # its tokens count from each row's first own one
    by_page: list[Candidates]  # in the order of `Decoding.span_pages`, for the rows of each page's span
    priorities: Tensor | None = None  # [batch, count], of the selected keys on all ranks, if an indexer scored them


def select_while_decoding(
    q: Tensor, weights: Tensor, decoding: Decoding, shard: SequenceShard, count: int, stride: int = 1
) -> DecodingSelection:
    """Select as `select_keys` does, for `[batch, 1, heads, width]` queries."""
    tables = decoding.tables
    own = _best(_own_priorities(q, weights, decoding, stride), count)
    by_page = []
    of_all_rows = [own.values]
    for span, page in decoding.span_pages():
        span_rows = tables.spans[span]
        best = _best(_page_priorities(q[span_rows.rows], weights[span_rows.rows], tables, span, page), count)
        by_page.append((span_rows.rows, best))
        places = span_rows.places
        of_all_rows.append(best.values[places.clamp(min=0)].masked_fill_((places < 0).unsqueeze(1), UNSEEN))

    # No two keys have the same priority, so one threshold for each row keeps exactly the right number.
    padding = own.values.new_full((len(q), count), UNSEEN)
    candidates = _best(torch.cat([*of_all_rows, padding], dim=1), count).values
    if not shard.is_alone:
        candidates = _best(shard.parts(candidates, 0).transpose(0, 1).flatten(1), count).values
    threshold = candidates.amin(1, keepdim=True).clamp_(min=UNSEEN + 1)
    return DecodingSelection(
        Candidates(own.indices, own.values >= threshold),
        [Candidates(best.indices, best.values >= threshold[rows]) for rows, best in by_page],
        candidates,
    )


def find_while_decoding(positions: Tensor, decoding: Decoding) -> DecodingSelection:
    """Return where this rank has the keys at `[batch, count]` positions, which are padded with NO_KEY."""
    tables = decoding.tables
    own = positions - tables.starts.unsqueeze(1)
    by_page = []
    for span, page in decoding.span_pages():
        held, wanted = tables.positions_in(span, page), positions[tables.spans[span].rows]
        tokens = torch.searchsorted(held, wanted).clamp_(max=len(held) - 1)
        by_page.append(Candidates(tokens, held[tokens] == wanted))
    return DecodingSelection(Candidates(own, tables.locate(own)[2]), by_page)


def sparse_decode_on_this_rank(q: Tensor, selection: DecodingSelection, decoding: Decoding, scale: float) -> Decoded:
    """Return the attention of `[batch, heads, 1, width]` queries over the selected latents that this rank holds."""
    tables = decoding.tables
    grouped = q.transpose(1, 2).contiguous()  # latents have one head, whose queries are all the heads
    kernel = masked_kernel(q)

    def attend(queries: Tensor, latents: Tensor, candidates: Candidates) -> tuple[Tensor, Tensor]:
        return kernel(queries, latents, latents, as_bias(candidates.is_selected.unsqueeze(1), q.dtype), scale)

    blocks, offsets, _ = tables.locate(selection.own.tokens)
    own_latents = gather_tokens(decoding.pool[0], blocks, offsets)
    parts = Parts(tables, *attend(grouped, own_latents, selection.own), is_by_block=False)
    for (span, page), candidates in zip(decoding.span_pages(), selection.by_page, strict=True):
        (latents,) = page.gather(candidates.tokens.flatten())
        latents = latents[0, 0].unflatten(0, candidates.tokens.shape).unsqueeze(1)
        parts.add(span, *attend(grouped[tables.spans[span].rows], latents, candidates))
    return parts.merged()


def _best(priorities: Tensor, count: int) -> torch.return_types.topk:
    return priorities.topk(min(count, priorities.size(1)), sorted=False)


def _own_priorities(q: Tensor, weights: Tensor, decoding: Decoding, stride: int) -> Tensor:
    """Return the priority of every place in each row's blocks, as `[batch, most blocks * block_tokens]`."""
    tables = decoding.tables
    by_block = index_kernel(q).scores(q[tables.owners], weights[tables.owners], decoding.pool[0].squeeze(1)).squeeze(1)
    tokens = torch.arange(tables.blocks.size(1) * tables.block_tokens, device=q.device).expand(len(q), -1)
    blocks, offsets, exists = tables.locate(tokens)
    positions = tokens + tables.starts.unsqueeze(1)
    if stride > 1:
        exists &= positions % stride == stride - 1
    return priorities_of(by_block[blocks, offsets], positions).masked_fill_(~exists, UNSEEN)


def _page_priorities(q: Tensor, weights: Tensor, tables: BatchTables, span: int, page: Page) -> Tensor:
    kernel = index_kernel(q)
    q, weights = q.transpose(0, 1), weights.transpose(0, 1)  # the rows are the queries of one batch entry
    tiles = page.tensors[0][0].split(max(1, scores_per_tile(kernel, q) // q.size(1)), dim=1)
    scores = torch.cat([kernel.scores(q, weights, keys)[0] for keys in tiles], dim=1)
    return priorities_of(scores, tables.positions_in(span, page))
