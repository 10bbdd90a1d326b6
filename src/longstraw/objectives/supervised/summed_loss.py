"""Summing the next-token loss. Short rows go in padded batches; a long or a branching one is read and swept."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longstraw.context import RunContext
from longstraw.data.conversation.token_tree import Mask, TokenTree
from longstraw.data.tokens import Ids
from longstraw.engine.likelihood import NO_TARGET, local_part, summed_nll
from longstraw.engine.replay import plan_blocks
from longstraw.engine.span import Span
from longstraw.engine.tree import PromptTree, SpanLoss
from longstraw.objectives.supervised.balancing import Balancing
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.snapshots.record import Record
from longstraw.specs.passes import Pass
from longstraw.specs.sizes import LEAST_SHARED_TOKENS

_MOST_FORKS = 32  # each fork starts a span, and attention visits every span above a token


@dataclass(frozen=True)
class _Row:
    """Tokens that go through the model in one sequence."""

    ids: Ids
    targets: Ids  # for each token, the next one if that is trained
    is_new: Mask  # false for a branch's copy of the trunk's tokens, which the balancing loss must not count twice
    key: str = ""  # under which the step's state records that its batch is done

    @classmethod
    def of(cls, ids: Ids, trained: Mask, repeated: int = 0) -> Self:
        targets = np.append(np.where(trained, ids, NO_TARGET)[1:], NO_TARGET).astype(np.int32)
        is_new = np.ones(len(ids), bool)
        is_new[:repeated] = False
        return cls(ids, targets, is_new)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, tokens: slice) -> Self:
        return type(self)(self.ids[tokens], self.targets[tokens], self.is_new[tokens])

    @property
    def num_targets(self) -> int:
        return int((self.targets != NO_TARGET).sum())


class SummedLoss:
    """Adds up the loss of rows. If gradients are on, it backpropagates `weight` times each part as it goes."""

    def __init__(self, context: RunContext, tree: PromptTree, weight: float, balancing: Balancing | None) -> None:
        self._context = context
        self._tree = tree
        self._weight = weight
        self._balancing = balancing
        self._least_shared = LEAST_SHARED_TOKENS[context.sizes.on_gpu]
        self._state = tree.step_state
        self.total = self._state.accumulator("loss", torch.zeros((), dtype=torch.float64, device=tree.model.device))
        self.state_bytes = 0  # the most state that one row has had

    def add(self, examples: Sequence[TokenTree]) -> None:
        by_rope_length: dict[int, list[TokenTree]] = defaultdict(list)
        for example in examples:
            by_rope_length[self._tree.model.rope.length_for(example.longest)].append(example)
        for alike in by_rope_length.values():
            self._add_alike(alike, max(example.longest for example in alike))

    def _add_alike(self, examples: Sequence[TokenTree], length: int) -> None:
        """Add examples that all take the rotary frequencies of a sequence of this length."""
        rows = []
        for example in examples:
            trunk = _Row.of(example.ids, example.trained)
            branches = _branches_by_fork(example, self._least_shared)
            rows += branches.pop(0, [])
            if branches:
                self._add_in_spans(trunk, branches, length)
            else:
                rows.append(trunk)
        batches, long_rows = self._plan_batches(self._unfinished(rows, None))
        for row in long_rows:
            self._add_in_spans(row, {}, length)
        no_ids = torch.empty(0, dtype=torch.int32)
        empty_prompt = self._tree.read(no_ids, keeps_gradient=torch.is_grad_enabled(), sequence_length=length)
        self._add_batches(empty_prompt, batches)

    def _unfinished(self, rows: Sequence[_Row], parent: Span | None) -> Sequence[_Row]:
        """Return the rows that no batch in the step's snapshot had, with their keys."""
        state, trains = self._state, torch.is_grad_enabled()
        if not state.is_active:
            return rows
        unfinished = []
        for row in rows:
            key = state.key("row", parent.digest if parent else None, row, trains)
            if not state.recall(key):
                unfinished.append(replace(row, key=key))
                continue
            start = parent.stop if parent else 0
            self._tree.counts.passes.append(Pass(range(start, start + len(row)), 1, trains, row.num_targets / len(row)))
            if parent and trains:
                parent.place_gradient()
        return unfinished

    def _plan_batches(self, rows: Sequence[_Row]) -> tuple[list[list[_Row]], list[_Row]]:
        """Return batches of rows of similar length, and the rows that are too long for one graph."""
        sizes = self._context.sizes
        lengths = [len(row) for row in rows]
        most_rows = min(sizes.replay_batch_size, self._context.config.rows_per_batch)
        batches, long_rows = [], []
        for block in plan_blocks(lengths, sizes.replay_tokens, most_rows, 2 * self._least_shared):
            if lengths[block[0]] > sizes.replay_tokens:
                long_rows.append(rows[block[0]])
            else:
                batches.append([rows[index] for index in block])
        return batches, long_rows

    def _add_in_spans(self, row: _Row, branches: Mapping[int, Sequence[_Row]], length: int) -> None:
        """Read a row once, as a chain of spans, and add each of its `branches` after the span that ends at its fork.

        Up to its first target it is a prompt, whose last layer is never computed, unless the routers need that layer.
        """
        tree = self._tree
        first_target = 0 if self._balancing else int((row.targets != NO_TARGET).argmax())
        starts = sorted({first_target, *branches})
        prompt_ids = torch.from_numpy(row.ids[: starts[0]])
        kept_tokens, trains = self._context.sizes.kept_tokens, torch.is_grad_enabled()
        spans = [tree.read(prompt_ids, keeps_gradient=trains, kept_tokens=kept_tokens, sequence_length=length)]
        with closing(spans[0]):
            for start, stop in pairwise(starts):
                self._add_after(spans[-1], branches.get(start, ()))
                spans.append(self._read(spans[-1], row[start:stop]))
            last = starts[-1]
            self._add_after(spans[-1], [*branches.get(last, ()), row[last:]])
            self.state_bytes = max(self.state_bytes, spans[-1].state_bytes)
            for span in reversed(spans):
                tree.sweep(span)

    def _add_after(self, parent: Span, rows: Sequence[_Row]) -> None:
        """Add rows that follow `parent`, and that nothing follows."""
        batches, long_rows = self._plan_batches(self._unfinished(rows, parent))
        if batches:
            self._add_batches(parent, batches)
        for row in long_rows:
            with closing(self._read(parent, row)) as span:
                self._tree.sweep(span)
                self.state_bytes = max(self.state_bytes, span.state_bytes)

    def _read(self, parent: Span, row: _Row) -> Span:
        loss = self._span_loss(row) if self._balancing or row.num_targets else None
        return self._tree.read(torch.from_numpy(row.ids), parent, keeps_gradient=torch.is_grad_enabled(), loss=loss)

    def _add_batches(self, prompt: Span, batches: Sequence[Sequence[_Row]]) -> None:
        """Add batches of rows that follow `prompt`, each in one graph."""
        tokens = sum(map(len, chain.from_iterable(batches)))
        trains = torch.is_grad_enabled()
        self._tree.require_pages(prompt)
        with self._context.monitor.phase("batch", tokens) as progress, self._tree.model.running():
            for rows in batches:
                if trains:
                    self._state.before_new_gradient()
                self._add_batch(prompt, rows)
                for row in rows:
                    self._state.keep(row.key, Record(has_gradient=trains))
                progress(sum(map(len, rows)))
                self._state.rest("batch")

    def _add_batch(self, prompt: Span, rows: Sequence[_Row]) -> None:
        # Padding comes last, so no real token sees it.
        ids = self._padded([row.ids for row in rows], 0)
        targets = self._padded([row.targets for row in rows], NO_TARGET)
        hidden, shard = prompt.forward_after(ids)
        surrogate = self._surrogate(hidden, targets, self._padded([row.is_new for row in rows], 0), shard)
        if surrogate.requires_grad:
            surrogate.backward()

        lengths = [len(row) for row in rows]
        trained = sum(row.num_targets for row in rows)
        self._tree.count_rows(prompt, lengths, torch.is_grad_enabled(), trained / sum(lengths))

    def _span_loss(self, row: _Row) -> SpanLoss:
        def of_chunk(tokens: slice, hidden: Tensor, shard: SequenceShard) -> Tensor:
            chunk = row[tokens]
            targets = self._padded([chunk.targets], NO_TARGET)
            return self._surrogate(hidden, targets, self._padded([chunk.is_new], 0), shard)

        return SpanLoss(of_chunk, row.num_targets / len(row))

    def _padded(self, rows: Sequence[Ids | Mask], padding: int) -> Tensor:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=padding).to(self.total.device)

    def _surrogate(self, hidden: Tensor, targets: Tensor, is_new: Tensor, shard: SequenceShard) -> Tensor:
        """Add these tokens' loss to the total, and return a scalar that has the weighted loss's gradient."""
        balancing_loss = self._balancing.take(local_part(is_new, shard, 0)) if self._balancing else 0
        loss, surrogate = summed_nll(self._tree.model, hidden, targets, shard, self._weight)
        self.total += loss
        return surrogate + balancing_loss


def _branches_by_fork(tree: TokenTree, least_shared: int) -> dict[int, list[_Row]]:
    """Return a tree's branches as rows, by the number of the trunk's tokens that they share.

    Forks that lie close together become one, and the later branches repeat the tokens between.
    """
    least_gap = max(least_shared, len(tree.ids) // _MOST_FORKS)
    rows: dict[int, list[_Row]] = {}
    fork = 0
    for branch in sorted(tree.branches, key=lambda branch: branch.at):
        if fork + least_gap <= branch.at < len(tree.ids):
            fork = branch.at
        ids = np.concatenate([tree.ids[fork : branch.at], branch.ids])
        trained = np.concatenate([np.zeros(branch.at - fork, bool), branch.trained])
        rows.setdefault(fork, []).append(_Row.of(ids, trained, repeated=branch.at - fork))
    return rows
