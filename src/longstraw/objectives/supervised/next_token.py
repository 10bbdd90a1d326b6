"""The next-token loss of a causal LM, as the base of `sft` and `pretrain`."""

from collections.abc import Sequence
from contextlib import closing, nullcontext

import numpy as np
import torch

from longstraw.context import RunContext
from longstraw.data.conversation.token_tree import TokenTree
from longstraw.data.supervised.arrays import Arrays
from longstraw.objectives.inputs import Inputs
from longstraw.objectives.supervised.balancing import Balancing
from longstraw.objectives.supervised.causal import Causal
from longstraw.objectives.supervised.summed_loss import SummedLoss
from longstraw.records.journal import RunJournal


class NextToken(Causal):
    """The base of the next-token objectives."""

    phases = ("read", "batch", "sweep")

    def __init__(self, context: RunContext, inputs: Inputs | None = None, journal: RunJournal | None = None) -> None:
        super().__init__(context, inputs)
        self._balancing = Balancing.of(context.model, context.config)
        self._state_bytes = 0

    def count_terms(self, example: Arrays) -> int:
        return int(example["trained"][1:].sum()) if "trained" in example else len(example["ids"]) - 1

    def backward_mean(self, examples: Sequence[Arrays], terms: int, loss_scale: float) -> dict[str, float | None]:
        metrics: dict[str, float | None] = {}
        self._state_bytes = 0
        with self._balancing.watching(self.context.step_state) if self._balancing else nullcontext():
            if self._balancing:
                metrics["aux_loss"] = self._count_routing(self._balancing, examples, loss_scale)
            metrics |= super().backward_mean(examples, terms, loss_scale)
        metrics["memory/state_bytes_per_rank"] = max(self.world.world_group.all_gather_json(self._state_bytes))
        return metrics

    def dry_run(self, example: Arrays, rows: int) -> None:
        # Every token is trained, which takes the most memory.
        super().dry_run({"ids": TokenTree.from_arrays(example).ids}, rows)

    def summed_loss(self, examples: Sequence[Arrays], weight: float) -> float:
        balancing = self._balancing if self._balancing and self._balancing.is_watching else None
        with closing(self.context.prompt_tree()) as tree:
            loss = SummedLoss(self.context, tree, weight, balancing)
            loss.add([TokenTree.from_arrays(example) for example in examples])
        self._state_bytes = max(self._state_bytes, loss.state_bytes)
        return loss.total.item()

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
