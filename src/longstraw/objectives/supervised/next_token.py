"""The next-token loss of a causal LM. Short rows go in padded batches, and a long one is read and swept."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longstraw.context import RunContext
from longstraw.data.supervised.arrays import Arrays
from longstraw.data.tokens import Ids
from longstraw.engine.decode.sampling import noise_key
from longstraw.engine.likelihood import NO_TARGET, local_part, summed_nll
from longstraw.engine.prompt import sample_together
from longstraw.engine.replay import plan_blocks
from longstraw.engine.span import Span
from longstraw.engine.tree import PromptTree, SpanLoss
from longstraw.errors import UserError
from longstraw.objectives.inputs import Inputs
from longstraw.objectives.supervised.balancing import Balancing
from longstraw.objectives.supervised.objective import Supervised
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.rollouts.journal import Journal
from longstraw.specs.sizes import LEAST_SHARED_TOKENS

_SHOWN_TOKENS = 1024  # a sample shows this many of its prompt's last tokens

TokensAndTargets = tuple[Ids, Ids]


class NextToken(Supervised):
    """The base of the next-token objectives. An example has "ids", and a mask "trained" unless all are trained."""

    phases = ("read", "batch", "sweep")

    def __init__(self, context: RunContext, inputs: Inputs | None = None, journal: Journal | None = None) -> None:
        super().__init__(context)
        self._balancing = Balancing.of(context.model, context.config)
        self._state_bytes = 0

    def count_terms(self, example: Arrays) -> int:
        return _count_targets(_targets(example))

    def backward_mean(self, examples: Sequence[Arrays], terms: int, loss_scale: float) -> dict[str, float | None]:
        metrics: dict[str, float | None] = {}
        self._state_bytes = 0
        with self._balancing.watching() if self._balancing else nullcontext():
            if self._balancing:
                metrics["aux_loss"] = self._count_routing(self._balancing, examples, loss_scale)
            metrics |= super().backward_mean(examples, terms, loss_scale)
        metrics["memory/state_bytes_per_rank"] = max(self.world.world_group.all_gather_json(self._state_bytes))
        return metrics

    def dry_run(self, example: Arrays, rows: int) -> None:
        super().dry_run({"ids": example["ids"]}, rows)  # every token is trained, which takes the most memory

    def summed_loss(self, examples: Sequence[Arrays], weight: float) -> float:
        sizes = self.context.sizes
        rows = [(example["ids"], _targets(example)) for example in examples]
        lengths = [len(ids) for ids, _ in rows]
        most_rows = min(sizes.replay_batch_size, self.config.rows_per_batch)
        most_padding = 2 * LEAST_SHARED_TOKENS[sizes.on_gpu]
        balancing = self._balancing if self._balancing and self._balancing.is_watching else None

        with closing(self.context.prompt_tree()) as tree:
            loss = _SummedLoss(self.context, tree, weight, balancing)
            batches = []
            for block in plan_blocks(lengths, sizes.replay_tokens, most_rows, most_padding):
                if lengths[block[0]] > sizes.replay_tokens:
                    self._state_bytes = max(self._state_bytes, loss.add_long_row(*rows[block[0]]))
                else:
                    batches.append([rows[index] for index in block])
            empty_prompt = tree.read(torch.empty(0, dtype=torch.int32), keeps_gradient=torch.is_grad_enabled())
            loss.add_batches(empty_prompt, batches)
        return loss.total.item()

    def sample(self, prompts: Sequence[Arrays]) -> list[list[int]]:
        config = self.config
        free_tokens = (config.max_context_length or 0) - max(len(prompt["ids"]) for prompt in prompts)
        sampling = replace(
            self.context.sampling(),
            max_new_tokens=min(config.max_completion_length, free_tokens),
            min_new_tokens=min(config.min_completion_length, free_tokens),
        )
        paths = self.context.prefix_trie(prompt["ids"] for prompt in prompts).paths()
        with closing(self.context.inference_batch(paths)) as batch:
            requests = [(prompt, [noise_key(config.seed, number)]) for number, prompt in batch.read(paths).items()]
            sampled = sample_together(requests, sampling, self.context.sizes.sample_batch_size)
        self.world.scheduler.barrier()
        by_number = dict(zip(paths, sampled, strict=True))
        return [by_number[number][0].ids for number in range(len(prompts))]

    def sample_lines(self, prompts: Sequence[Arrays], samples: list[list[int]]) -> list[dict[str, Any]]:
        decode = self.context.tokenizer.decode
        lines = []
        for prompt, ids in zip(prompts, samples, strict=True):
            prompt_text = decode(prompt["ids"][-_SHOWN_TOKENS:].tolist())
            lines.append({"prompt": prompt_text, "completion": decode(ids, skip_special_tokens=True)})
        return lines

    def checked_prompts(self, prompts: Sequence[Ids]) -> list[Arrays]:
        if not all(0 < len(ids) < (self.config.max_context_length or 0) for ids in prompts):
            raise UserError("One of sample_prompts has no tokens, or fills max_context_length. Change it.")
        return [{"ids": ids} for ids in prompts]

    @torch.no_grad()
    def _count_routing(self, balancing: Balancing, examples: Sequence[Arrays], loss_scale: float) -> float:
        """Run the whole step once with no graph, to count the experts' choices. Returns the balancing loss."""
        untrained = []
        for example in self.local_examples(examples):
            untrained.append({**example, "trained": np.zeros(len(example["ids"]), bool)})
        self.summed_loss(untrained, 0)
        # The step's counts are of the model's work, which this pass repeats.
        self.context.counts.tokens.clear()
        self.context.counts.passes.clear()
        return balancing.finish_counting(self.sum_over_ranks(balancing.counts), loss_scale)


class _SummedLoss:
    """Adds up the loss of rows. If gradients are on, it backpropagates `weight` times each part as it goes."""

    def __init__(self, context: RunContext, tree: PromptTree, weight: float, balancing: Balancing | None) -> None:
        self._context = context
        self._tree = tree
        self._weight = weight
        self._balancing = balancing
        self.total = torch.zeros((), dtype=torch.float64, device=tree.model.device)

    def add_long_row(self, ids: Ids, targets: Ids) -> int:
        """Add a row that is too long for one graph, and return the size of its state.

        Up to its first target it is a prompt, whose last layer is never computed, unless the routers need that layer.
        """
        tree, sizes = self._tree, self._context.sizes
        learns = torch.is_grad_enabled()
        start = 0 if self._balancing else int((targets != NO_TARGET).argmax())
        prompt = tree.read(torch.from_numpy(ids[:start]), keeps_gradient=learns, kept_tokens=sizes.kept_tokens)
        with closing(prompt):
            if len(ids) - start <= sizes.replay_tokens:
                self.add_batches(prompt, [[(ids[start:], targets[start:])]])
                state_bytes = prompt.state_bytes
            else:
                loss = self._span_loss(targets[start:])
                rest = tree.read(torch.from_numpy(ids[start:]), prompt, keeps_gradient=learns, loss=loss)
                tree.sweep(rest)
                state_bytes = rest.state_bytes
            tree.sweep(prompt)
        return state_bytes

    def add_batches(self, prompt: Span, batches: Sequence[Sequence[TokensAndTargets]]) -> None:
        """Add batches of rows that follow `prompt`, each in one graph."""
        tokens = sum(len(ids) for ids, _ in chain.from_iterable(batches))
        with self._context.monitor.phase("batch", tokens) as progress, self._tree.model.running():
            for rows in batches:
                self._add_batch(prompt, rows)
                progress(sum(len(ids) for ids, _ in rows))

    def _add_batch(self, prompt: Span, rows: Sequence[TokensAndTargets]) -> None:
        # Padding comes last, so no real token sees it.
        ids = _padded([ids for ids, _ in rows], self.total.device)
        targets = _padded([targets for _, targets in rows], self.total.device)
        hidden, shard = prompt.forward_after(ids.clamp(min=0))
        surrogate = self._surrogate(hidden, targets, ids != NO_TARGET, shard)
        if surrogate.requires_grad:
            surrogate.backward()

        lengths = [len(ids) for ids, _ in rows]
        trained = sum(_count_targets(targets) for _, targets in rows)
        self._tree.count_rows(prompt, lengths, torch.is_grad_enabled(), trained / sum(lengths))

    def _span_loss(self, targets: Ids) -> SpanLoss:
        all_targets = torch.from_numpy(targets)[None]

        def of_chunk(tokens: slice, hidden: Tensor, shard: SequenceShard) -> Tensor:
            chunk_targets = all_targets[:, tokens].to(hidden.device, torch.long)
            return self._surrogate(hidden, chunk_targets, torch.ones_like(chunk_targets), shard)

        return SpanLoss(of_chunk, _count_targets(targets) / len(targets))

    def _surrogate(self, hidden: Tensor, targets: Tensor, is_real: Tensor, shard: SequenceShard) -> Tensor:
        """Add these tokens' loss to the total, and return a scalar that has the weighted loss's gradient."""
        balancing_loss = self._balancing.take(local_part(is_real, shard, 0)) if self._balancing else 0
        loss, surrogate = summed_nll(self._tree.model, hidden, targets, shard, self._weight)
        self.total += loss
        return surrogate + balancing_loss


def _targets(example: Arrays) -> Ids:
    """Return for each token the next one, if that is trained."""
    ids = np.where(example.get("trained", True), example["ids"], NO_TARGET)
    return np.append(ids[1:], NO_TARGET).astype(np.int32)


def _count_targets(targets: Ids) -> int:
    return int((targets != NO_TARGET).sum())


def _padded(rows: Sequence[Ids], device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, NO_TARGET).to(device, torch.long)
