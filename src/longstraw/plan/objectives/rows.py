"""Planning for supervised objectives, whose rows hold the tokens to learn. The longest row stands for the prompt."""

from abc import abstractmethod
from collections.abc import Sequence

from longstraw.plan.costs.passes import PassCosts
from longstraw.plan.costs.work import Work
from longstraw.plan.objectives.base import ObjectivePlanning
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.sizes import BATCH_TOKENS, Sizes


class RowPlanning(ObjectivePlanning):
    """Plans a supervised step.

    A step runs rows of up to `replay_tokens` in one graph. It reads a longer row, and then sweeps back over it.
    """

    prefers_large_graphs = True

    @property
    def batch_sequences(self) -> int:
        return ceil_div(self.job.config.rows_per_batch, self.job.layout.dp_size)

    @property
    def replays(self) -> bool:
        return True

    @property
    def replayed_length(self) -> int:
        return self.job.prompt_tokens

    @property
    def ordinary_sampled_sequences(self) -> int:
        return 0

    def work_per_prompt(self, sizes: Sizes) -> dict[str, Work]:
        costs = PassCosts(self.job, sizes)
        if self._fits_one_graph(sizes):
            return {"batch": costs.whole_row()}
        return {"read": costs.read(), "sweep": self._sweep_work(costs, sizes)}

    def useful_replay_tokens(self, sizes: Sizes) -> Sequence[int]:
        """Return the length of a row, which then needs no sweep, and the sizes at which short rows share a graph."""
        job = self.job
        batch_tokens = min(self.batch_sequences * job.prompt_tokens, BATCH_TOKENS[sizes.on_gpu] * job.cp_size)
        doubled = [
            sizes.chunk_size << doublings for doublings in range((batch_tokens // sizes.chunk_size).bit_length())
        ]
        return sorted({*doubled, batch_tokens, job.prompt_tokens})

    @abstractmethod
    def _sweep_work(self, costs: PassCosts, sizes: Sizes) -> Work:
        """Return the work of the sweep over a row that does not fit in one graph."""

    def _fits_one_graph(self, sizes: Sizes) -> bool:
        return self.job.prompt_tokens <= sizes.replay_tokens


class SftPlanning(RowPlanning):
    """Plans an `sft` step. A long row is assumed to have its loss on only a few tokens at its end."""

    def gains_from_kept_graphs(self, sizes: Sizes) -> bool:
        return not self._fits_one_graph(sizes)

    def _sweep_work(self, costs: PassCosts, sizes: Sizes) -> Work:
        return costs.sweep(kept_tokens=min(sizes.kept_tokens, self.job.read_tokens))


class PretrainPlanning(RowPlanning):
    """Plans a `pretrain` step.

    Every token has a loss, so the sweep runs every chunk forward again, through the LM head.
    """

    def gains_from_kept_graphs(self, sizes: Sizes) -> bool:
        return False

    def _sweep_work(self, costs: PassCosts, sizes: Sizes) -> Work:
        return costs.sweep_with_logits()
