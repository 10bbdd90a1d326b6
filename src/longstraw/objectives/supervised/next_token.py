"""The next-token loss of a causal LM. Short rows go in padded batches, and a long one is read and swept."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longstraw.context import RunContext
from longstraw.data.supervised.arrays import Arrays
from longstraw.data.tokens import Ids
from longstraw.engine.batch import Prompts
from longstraw.engine.decode.sampling import noise_key
from longstraw.engine.likelihood import NO_TARGET, own_part, summed_loss
from longstraw.engine.memory import SpanMemory
from longstraw.engine.replay import blocks
from longstraw.engine.span import Span
from longstraw.engine.verify.admission import attach
from longstraw.errors import UserError
from longstraw.objectives.supervised.balancing import Balancing
from longstraw.objectives.supervised.objective import Supervised
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.specs.passes import Pass
from longstraw.specs.sizes import LEAST_SHARED_TOKENS

_SHOWN_TOKENS = 1024  # at the end of a prompt


class NextToken(Supervised):
    """An example has "ids", and says which are "trained" unless all are."""

    phases = ("read", "batch", "sweep")

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._balancing = Balancing.of(context.model, context.config)
        self._state_bytes = 0

    def count(self, example: Arrays) -> int:
        return int((_targets(example) != NO_TARGET).sum())

    def learn(self, examples: Sequence[Arrays], count: int, loss_scale: float) -> dict[str, float | None]:
        metrics, self._state_bytes = dict[str, float | None](), 0
        with self._balancing.watching() if self._balancing else nullcontext():
            if self._balancing:
                with torch.no_grad():
                    self.summed([{**one, "trained": np.zeros(len(one["ids"]), bool)} for one in self.own(examples)], 0)
                metrics["aux_loss"] = self._balancing.settle(self.joined(self._balancing.counts), loss_scale)
            metrics |= super().learn(examples, count, loss_scale)
        return {
            **metrics,
            "memory/state_bytes_per_rank": max(self.world.world_group.all_gather_json(self._state_bytes)),
        }

    def dry_run(self, example: Arrays, rows: int) -> None:
        super().dry_run({"ids": example["ids"]}, rows)

    def summed(self, examples: Sequence[Arrays], weight: float) -> float:
        sizes, lengths = self.context.sizes, [len(example["ids"]) for example in examples]
        self._model, self._weight = attach(self.context.model, self.world.cp_group), weight
        self._total = torch.zeros((), dtype=torch.float64, device=self._model.device)
        most_rows = min(sizes.replay_batch_size, self.config.rows_per_batch)
        found = blocks(lengths, sizes.replay_tokens, most_rows, 2 * LEAST_SHARED_TOKENS[sizes.on_gpu])
        long = [examples[block[0]] for block in found if lengths[block[0]] > sizes.replay_tokens]
        for example in long:
            self._long_row(example["ids"], _targets(example))
        with closing(self._span(np.empty(0, np.int32), None)) as nothing:
            batches = [[examples[i] for i in block] for block in found[len(long) :]]
            self._batches(nothing, [[(one["ids"], _targets(one)) for one in batch] for batch in batches])
        return self._total.item()

    def draw(self, prompts: Sequence[Arrays]) -> list[list[int]]:
        room = (self.config.max_context_length or 0) - max(len(one["ids"]) for one in prompts)
        lengths = {
            name: min(getattr(self.config, name), room) for name in ("max_completion_length", "min_completion_length")
        }
        context = replace(self.context, config=self.config.updated(lengths))
        paths = context.prefix_tree(one["ids"] for one in prompts).paths()
        with closing(Prompts(context, paths)) as opened:
            found = opened.sample({number: [noise_key(self.config.seed, number)] for number in paths})
        self.world.scheduler.barrier()
        return [found[number][0].ids for number in sorted(found)]

    def shown(self, prompts: Sequence[Arrays], drawn: list[list[int]]) -> list[dict[str, Any]]:
        decode = self.context.tokenizer.decode
        return [
            {
                "prompt": decode(one["ids"][-_SHOWN_TOKENS:].tolist()),
                "completion": decode(ids, skip_special_tokens=True),
            }
            for one, ids in zip(prompts, drawn, strict=True)
        ]

    def as_prompts(self, prompts: Sequence[Ids]) -> list[Arrays]:
        if not all(0 < len(ids) < (self.config.max_context_length or 0) for ids in prompts):
            raise UserError("One of sample_prompts has no tokens, or fills max_context_length. Change it.")
        return [{"ids": ids} for ids in prompts]

    def _long_row(self, ids: Ids, targets: Ids) -> None:
        """Up to the first target it is a prompt, whose last layer is never computed. The routers need that too."""
        start = 0 if self._is_balancing else int((targets != NO_TARGET).argmax())
        phase, learns = self.context.monitor.phase, torch.is_grad_enabled()
        with ExitStack() as spans:
            last = prompt = spans.enter_context(closing(self._span(ids[:start], None)))
            with phase("read", start) as progress:
                prompt.read(progress, kept_tokens=self.context.sizes.kept_tokens)
            if len(ids) - start <= self.context.sizes.replay_tokens:
                self._batches(prompt, [[(ids[start:], targets[start:])]])
            else:
                last = spans.enter_context(closing(self._span(ids[start:], prompt)))
                self._span_with_loss(last, targets[start:])
            self._state_bytes = max(self._state_bytes, last.state_bytes)
            with phase("sweep", start) as progress:
                self.context.tokens.update(read=start, kept=prompt.kept_tokens, swept=prompt.sweep(progress))
        self.context.passes.append(Pass(range(start), 1, learns))

    def _span_with_loss(self, span: Span, targets: Ids) -> None:
        wanted, learns = torch.from_numpy(targets)[None], torch.is_grad_enabled()

        def loss(tokens: slice, hidden: Tensor, share: SequenceShard) -> Tensor:
            own = wanted[:, tokens].to(hidden.device, torch.long)
            return self._root(hidden, own, torch.ones_like(own), share)

        with self.context.monitor.phase("read", len(targets)) as progress:
            span.read(progress, None if learns else loss)
        if learns:
            with self.context.monitor.phase("sweep", len(targets)) as progress:
                self.context.tokens.update(read=len(targets), swept=span.sweep(progress, loss))
        self._count(span.start, [targets])

    def _batches(self, parent: Span, batches: Sequence[Sequence[tuple[Ids, Ids]]]) -> None:
        """Each is rows of ids and their targets. Padding comes last, so no real token sees it."""
        model, tokens = self._model, sum(len(ids) for rows in batches for ids, _ in rows)
        with self.context.monitor.phase("batch", tokens) as progress, model.running():
            for rows in batches:
                ids, targets = (_padded(part, model.device) for part in zip(*rows, strict=True))
                self._batch(parent, ids, targets)
                self._count(parent.stop, [own for _, own in rows])
                progress(sum(len(own) for own, _ in rows))

    def _batch(self, parent: Span, ids: Tensor, targets: Tensor) -> None:
        share, start = SequenceShard.of(self._model.cp_group, ids.size(1)), parent.stop
        hidden = self._model.own_hidden_states(
            ids.clamp(min=0), start, share, lambda layer: SpanMemory(parent, layer, start, share)
        )
        root = self._root(hidden, targets, ids != NO_TARGET, share)
        if root.requires_grad:
            root.backward()

    def _root(self, hidden: Tensor, targets: Tensor, is_real: Tensor, share: SequenceShard) -> Tensor:
        balance = self._balancing.take(own_part(is_real, share, 0)) if self._balancing and self._is_balancing else 0
        total, root = summed_loss(self._model, hidden, targets, share, self._weight)
        self._total += total
        return root + balance

    @property
    def _is_balancing(self) -> bool:
        return self._balancing is not None and self._balancing.is_watching

    def _span(self, ids: Ids, parent: Span | None) -> Span:
        room = parent.storage.budget if parent else self.context.sizes.tier_budget
        return self.context.span(self._model, ids, torch.is_grad_enabled(), parent, room)

    def _count(self, start: int, targets: Sequence[Ids]) -> None:
        if torch.is_grad_enabled():
            tokens = sum(map(len, targets))
            length, trained = -(-tokens // len(targets)), sum(int((own != NO_TARGET).sum()) for own in targets)
            self.context.passes.append(
                Pass(range(start, start + length), tokens / length, tokens / length, trained / tokens)
            )


def _targets(example: Arrays) -> Ids:
    """For each token, the next one if that is trained."""
    ids = np.where(example.get("trained", True), example["ids"], NO_TARGET)
    return np.append(ids[1:], NO_TARGET).astype(np.int32)


def _padded(rows: Sequence[Ids], device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, NO_TARGET).to(device, torch.long)
