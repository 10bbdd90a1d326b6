"""The DPO objective. `Dpo.summed_loss` is the algorithm."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from longstraw.context import RunContext
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.pairs import Pair, PairEncoder, Pairs
from longstraw.engine.prefixes import PromptPath
from longstraw.engine.prompt import Prompt
from longstraw.models.rope_by_length import LengthDependentRope
from longstraw.objectives.dpo.losses import PREFERENCE_LOSSES, PairScores, add_to_sums, means_of
from longstraw.objectives.dpo.sharing import Completion, by_shared_prompt, fits_one_graph, score
from longstraw.objectives.inputs import Inputs
from longstraw.objectives.interface import Sums
from longstraw.objectives.reference import ReferenceReader
from longstraw.objectives.supervised.causal import Causal
from longstraw.objectives.supervised.objective import ReadingContext
from longstraw.records.journal import RunJournal

Block = Sequence[Completion]


class Dpo(Causal):
    phases = ("read", "reference", "replay", "sweep")
    unit = "pairs"

    def __init__(self, context: RunContext, inputs: Inputs | None = None, journal: RunJournal | None = None) -> None:
        super().__init__(context, inputs)
        self._reference = ReferenceReader(context)
        self._rope = LengthDependentRope(context.model.modules())
        self._sums = Counter[str]()  # of this rank's last batch

    @staticmethod
    def read(data: Any, setting: str, reading: ReadingContext) -> ArraySet:
        return Pairs(data, setting, reading.config, PairEncoder(reading.tokenizer, reading.config), reading.progress)

    def summed_loss(self, examples: Sequence[Arrays], weight: float) -> float:
        context, self._sums = self.context, Counter()
        self._reference.begin(self.step)
        pairs = [Pair.from_arrays(example) for example in examples]
        shared = by_shared_prompt(pairs, context.sizes, self._rope.length_for)
        paths = context.prefix_trie(each.ids for each in shared).paths()
        lengths = {number: each.longest for number, each in enumerate(shared)}
        with closing(context.training_batch(paths, self.step, torch.is_grad_enabled(), lengths=lengths)) as batch:
            for number, path in paths.items():
                blocks = shared[number].blocks(context.sizes)
                references = self._reference_logprobs(path, blocks, lengths[number])
                # The chosen and the rejected completions share one read of their prompt, and then one sweep.
                prompt = batch.read([number])[number]
                with context.monitor.phase("replay", _tokens(*blocks)) as progress:
                    for block, reference in zip(blocks, references, strict=True):
                        self._add_block(prompt, block, reference, weight)
                        progress(_tokens(block))
                batch.sweep(number)
        return self._sums["loss"]

    def backward_mean(self, examples: Sequence[Arrays], terms: int, loss_scale: float) -> dict[str, float | None]:
        self.summed_loss(self.local_examples(examples), loss_scale / terms)
        return means_of(self.world.sum_over_replicas(self._sums))

    def evaluate(self, examples: Sequence[Arrays]) -> Sums:
        super().evaluate(examples)
        return self.world.sum_over_replicas(self._sums)

    def summary(self, sums: Sums) -> dict[str, float | None]:
        return means_of(sums)

    def count_terms(self, example: Arrays) -> int:
        return 1

    def count_tokens(self, example: Arrays) -> int:
        """Count the prompt for both completions, as TRL's `num_tokens` does."""
        pair = Pair.from_arrays(example)
        return 2 * len(pair.prompt) + len(pair.chosen) + len(pair.rejected)

    @property
    def reference_model(self) -> nn.Module:
        return self._reference.own_model

    def release(self) -> None:
        self._reference.forget()

    def _reference_logprobs(self, path: PromptPath, blocks: Sequence[Block], length: int) -> list[Tensor]:
        """Return each block's summed log-probabilities under the reference model, as `[pairs, 2]`."""
        own_tokens = len(path.segments[-1].ids) if len(path.segments) > 1 else 0
        found = []
        with (
            self._reference.read(path, document_tokens=path.tokens - 1 - own_tokens, length=length) as prompt,
            self.context.monitor.phase("reference", _tokens(*blocks)) as progress,
        ):
            for block in blocks:
                graphs = [block] if fits_one_graph(block, self.context.sizes) else [block[:1], block[1:]]
                found.append(_by_pair(torch.cat([score(prompt, each) for each in graphs])).logprobs)
                progress(_tokens(block))
        return found

    def _add_block(self, prompt: Prompt, block: Block, reference: Tensor, weight: float) -> None:
        if fits_one_graph(block, self.context.sizes):
            scores = score(prompt, block)
            losses = self._backward(scores, reference, weight)
        else:  # each side of the one pair gets a graph in turn, in which the other is a constant
            with torch.no_grad():
                chosen = score(prompt, block[:1])
            scores = torch.cat([chosen, score(prompt, block[1:])])
            losses = self._backward(scores, reference, weight)
            if torch.is_grad_enabled():
                self._backward(torch.cat([score(prompt, block[:1]), scores[1:].detach()]), reference, weight)
        by_pair = _by_pair(scores.detach())
        add_to_sums(self._sums, losses, by_pair, rewards=self.config.beta * (by_pair.logprobs - reference))

    def _backward(self, scores: Tensor, reference: Tensor, weight: float) -> Tensor:
        """Return each pair's loss, and backpropagate `weight` times their sum if gradients are on."""
        by_pair = _by_pair(scores)
        loss_of = PREFERENCE_LOSSES[self.config.loss_type]
        losses = loss_of(by_pair.logprobs - reference, by_pair.tokens.detach(), self.config.beta)
        if losses.requires_grad:
            (losses.sum() * weight).backward()
        return losses.detach()


def _by_pair(scores: Tensor) -> PairScores:
    return PairScores(*scores.unflatten(0, (-1, 2)).unbind(2))


def _tokens(*blocks: Block) -> int:
    return sum(len(completion.ids) for block in blocks for completion in block)
