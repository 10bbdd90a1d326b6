"""Planning for DPO, whose rows each bring a prompt and two responses."""

from longstraw.plan.costs.passes import PassCosts
from longstraw.plan.costs.work import Work
from longstraw.plan.objectives.groups import GroupPlanning
from longstraw.specs.sizes import Sizes


class PairPlanning(GroupPlanning):
    """Plans a step that samples nothing. Without data, a response is taken to have `max_completion_length` tokens."""

    prefers_large_graphs = True  # the pairs of short prompts share graphs

    @property
    def batch_sequences(self) -> int:
        return 2 * self.job.prompts

    @property
    def uses_reference(self) -> bool:
        return True

    @property
    def replays(self) -> bool:
        return True

    @property
    def response_tokens(self) -> int:
        return self.job.given_response_tokens or self.job.config.max_completion_length

    @property
    def ordinary_sampled_sequences(self) -> int:
        return 0

    def work_per_prompt(self, sizes: Sizes) -> dict[str, Work]:
        costs = PassCosts(self.job, sizes)
        phases = {"read": costs.read(), "reference": costs.reference(2, read_share=1), "replay": costs.replay(2)}
        if sizes.replay_batch_size < 2 or sizes.replay_tokens < 2 * self.response_tokens:
            phases["replay"] += costs.scoring(1)  # one side is scored first, with no graph
        if self.job.keeps_gradient:
            phases["sweep"] = costs.sweep(self.kept_tokens(sizes)) * self.swept_share(sizes)
        return phases
