"""Replaying episodes: one walk over the tree, from the leaves to the root, gives the gradient of all calls.

A trained token is a *target*. Targets are numbered by episode, then by branch, and then by position. Tokens that no
span holds are read as spans if they are shared or long. The others are *tails*, which are replayed in batches.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longstraw.data.episode import Branches
from longstraw.data.tokens import Ids
from longstraw.engine.decode.sampling import noise_key
from longstraw.engine.episodes.index import SpanIndex
from longstraw.engine.episodes.visits import Visit, Visits
from longstraw.engine.logprobs import Scored, score_tokens
from longstraw.engine.prefixes import PrefixTrie, Segment
from longstraw.engine.replay import plan_blocks
from longstraw.engine.span import Progress, Span
from longstraw.engine.tree import SpanLoss
from longstraw.parallel.context_parallel import SequenceShard

_POSITION, _TOKEN, _NUMBER = range(3)  # the columns of a table of targets. The position is that of the token before.


@dataclass
class _Plan:
    """Where the targets lie. Each list holds tables of targets."""

    in_spans: dict[Span, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))
    tails: dict[Span, list[tuple[Ids, np.ndarray]]] = field(default_factory=lambda: defaultdict(list))  # by parent


class EpisodeReplay:
    """Replays episodes in the tree of `index`, which may hold much of them already."""

    def __init__(self, index: SpanIndex, temperature: float, most_tails: int) -> None:
        self._index = index
        self._tree = index.tree
        self._model = index.tree.model
        self._state = index.tree.step_state
        self._temperature = temperature
        self._most_tails = most_tails  # in one batch

    @torch.no_grad()
    def score(self, episodes: Sequence[Branches], visit: Visit, progress: Progress) -> None:
        """Show `visit` every target once, with no graph."""
        visit = Visits(self._state, episodes, visit, self._tree.settings.read_phase)
        plan = self._plan(episodes, visit.is_recorded, visit)
        for span, tables in plan.in_spans.items():
            self._tree.revisit(span, self._span_loss(span.start, span.stop, tables, visit))
        for parent, tails in plan.tails.items():
            self._replay_tails(parent, tails, visit, progress)

    @torch.enable_grad()
    def backward(
        self,
        episodes: Sequence[Branches],
        visit: Visit,
        progress: Progress,
        kept: Collection[Span],
        seed: int,
        loss_terms: Any = None,
    ) -> None:
        """Backpropagate the losses that `visit` returns, and close all spans but the `kept`, whose sweep can wait.

        `loss_terms` are all that those losses depend on beside the episodes. They tell a snapshot of other losses.
        """
        visit = Visits(self._state, episodes, visit, loss_terms)
        plan = self._plan(episodes, visit.is_recorded, None)
        if self._reaches_swept_chunks(plan):
            self._state.note_mismatch("has swept tokens that the step's episodes still need")

        def finish(span: Span, stays_open: bool) -> None:
            self._replay_tails(span, plan.tails.pop(span, []), visit, progress)
            tables = plan.in_spans.pop(span, None)
            if tables or not stays_open or span.sweep_cursor:
                loss = self._span_loss(span.start, span.stop, tables, visit) if tables else None
                self._tree.sweep(span, noise_key(seed, span.start, span.stop), loss=loss)

        self._index.close_all_but(kept, finish)

    def _reaches_swept_chunks(self, plan: _Plan) -> bool:
        """Return whether any target's gradient would go to a part of a span that an unfinished sweep has passed."""
        for span in self._index.spans:
            if cursor := span.sweep_cursor:
                swept_from = span.start + cursor.chunks_left * span.chunk_size
                own = [table for table in plan.in_spans.get(span, ()) if len(_between(table, swept_from, span.stop))]
                later = [*plan.tails, *(other for other in plan.in_spans if other is not span)]
                seen = [piece for other in later for piece in other.pieces if piece.span is span]
                if own or any(piece.stop > swept_from for piece in seen):
                    return True
        return False

    def _plan(self, episodes: Sequence[Branches], is_done: np.ndarray, visit_in_read: Visit | None) -> _Plan:
        """Give each target that is not done a place, and read the spans that are missing.

        The targets in those go to any `visit_in_read`.
        """
        index = self._index
        if not is_done.any():
            index.read_openings([branches.first_prompt for branches in episodes])
        plan = _Plan()
        rests: dict[Span, tuple[PrefixTrie, list[np.ndarray]]] = {}
        for ids, targets in _sequences(episodes, is_done):
            # A span with no gradient has no recurrent state from which to compute its targets again.
            parent = index.prefix_of(ids[:-1] if index.keeps_gradient else ids[: targets[0, _POSITION]])
            for piece in parent.pieces:
                if len(inside := _between(targets, piece.start, piece.stop)):
                    plan.in_spans[piece.span].append(inside)
            if parent.stop < len(ids) - 1:
                trie, tables = rests.setdefault(parent, (PrefixTrie(index.least_shared, most_levels=np.inf), []))
                trie.add(ids[parent.stop :].copy())
                tables.append(targets)
        for parent, (trie, tables) in rests.items():
            self._plan_rests(plan, parent, trie, tables, visit_in_read)
        return plan

    def _plan_rests(
        self, plan: _Plan, root: Span, trie: PrefixTrie, tables: list[np.ndarray], visit_in_read: Visit | None
    ) -> None:
        by_segment: dict[Segment, list[np.ndarray]] = defaultdict(list)  # parents come before their children
        parents: dict[Segment, Segment | None] = {}
        for number, path in trie.paths().items():
            start = root.stop
            for parent_segment, segment in zip((None, *path.segments), path.segments, strict=False):
                parents[segment] = parent_segment
                by_segment[segment].append(_between(tables[number], start, start + len(segment.ids)))
                start += len(segment.ids)

        shared = set(parents.values())
        spans: dict[Segment | None, Span] = {None: root}
        for segment, own_tables in by_segment.items():
            parent, targets = spans[parents[segment]], np.concatenate(own_tables)
            if segment not in shared and len(segment.ids) <= self._tree.settings.replay_tokens:
                plan.tails[parent].append((segment.ids, targets))
                continue
            loss = None
            if len(targets) and visit_in_read:
                loss = self._span_loss(parent.stop, parent.stop + len(segment.ids), [targets], visit_in_read)
            ids = torch.from_numpy(segment.ids)
            span = self._tree.read(ids, parent, keeps_gradient=self._index.keeps_gradient, scored=loss)
            spans[segment] = self._index.add(span)
            if len(targets) and not visit_in_read:
                plan.in_spans[span].append(targets)

    def _replay_tails(
        self, parent: Span, tails: Sequence[tuple[Ids, np.ndarray]], visit: Visit, progress: Progress
    ) -> None:
        lengths = [len(ids) for ids, _ in tails]
        for block in plan_blocks(lengths, self._tree.settings.replay_tokens, self._most_tails):
            if torch.is_grad_enabled():
                self._state.before_new_gradient()
            self._state.rest("replay")
            inputs = pad_sequence([torch.from_numpy(tails[each][0]) for each in block], batch_first=True)
            targets = np.concatenate([tails[each][1] for each in block])
            rows = np.repeat(np.arange(len(block)), [len(tails[each][1]) for each in block])
            block_lengths = [lengths[each] for each in block]
            self._tree.count_rows(parent, block_lengths, torch.is_grad_enabled(), len(targets) / sum(block_lengths))
            with self._model.running():
                hidden, shard = parent.forward_after(inputs.to(self._model.device, torch.long))
                loss = self._visit(visit, targets, rows, targets[:, _POSITION] - parent.stop, hidden, shard)
            if loss is not None:
                loss.backward()
            progress(len(targets))

    def _span_loss(self, start: int, stop: int, tables: list[np.ndarray], visit: Visit) -> SpanLoss:
        targets = np.concatenate(tables)
        chunks = set(((targets[:, _POSITION] - start) // self._tree.settings.chunk_size).tolist())
        of_chunk = partial(self._visit_chunk, visit, targets, start)
        return SpanLoss(of_chunk, min(1, len(targets) / (stop - start)), chunks)

    def _visit_chunk(
        self, visit: Visit, targets: np.ndarray, start: int, chunk: slice, hidden: Tensor, shard: SequenceShard
    ) -> Tensor | None:
        targets = _between(targets, start + chunk.start, start + chunk.stop)
        columns = targets[:, _POSITION] - start - chunk.start
        return self._visit(visit, targets, np.zeros_like(columns), columns, hidden, shard)

    def _visit(
        self,
        visit: Visit,
        targets: np.ndarray,
        rows: np.ndarray,
        columns: np.ndarray,
        hidden: Tensor,
        shard: SequenceShard,
    ) -> Tensor | None:
        """Score targets from `[rows, tokens, width]`. Each rank scores its own tokens', and all get the values."""
        tensor = partial(torch.as_tensor, dtype=torch.long, device=hidden.device)
        own = shard.own(hidden.size(1))
        local = np.flatnonzero((own.start <= columns) & (columns < own.stop))
        places = (rows[local], columns[local] - own.start, targets[local, _TOKEN])
        if not len(local):  # a rank with none to score still takes part in the backward pass
            places = (np.zeros(1), np.zeros(1), np.zeros(1))
        local_rows, local_columns, tokens = map(tensor, places)
        own_hidden, entropy_has_gradient = hidden[local_rows, local_columns], self._tree.settings.entropy_has_gradient
        scored = score_tokens(self._model, own_hidden, tokens, self._temperature, entropy_has_gradient)[: len(local)]

        values = scored.new_zeros(len(targets), scored.size(1))
        values[tensor(local)] = scored.detach()
        self._model.cp_group.all_reduce([values])
        return visit(targets[:, _NUMBER], Scored(*values.index_put((tensor(local),), scored).unbind(1)))


def _sequences(episodes: Sequence[Branches], is_done: np.ndarray) -> Iterator[tuple[Ids, np.ndarray]]:
    """Yield each branch's tokens from position 0 through its last target, and its own targets, but for those done."""
    count = 0
    for branches in episodes:
        for number, branch in enumerate(branches):
            positions = branch.at + np.flatnonzero(branch.trained)
            numbers = count + np.arange(len(positions))
            count += len(positions)
            positions, numbers = positions[~is_done[numbers]], numbers[~is_done[numbers]]
            if len(positions):
                ids = branches.sequence(number)[: positions[-1] + 1]
                yield ids, np.column_stack([positions - 1, ids[positions], numbers])


def _between(targets: np.ndarray, start: int, stop: int) -> np.ndarray:
    positions = targets[:, _POSITION]
    return targets[(start <= positions) & (positions < stop)]
