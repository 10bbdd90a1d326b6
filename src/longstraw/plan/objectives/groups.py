"""Planning for objectives that sample a group of responses to each prompt, such as GRPO."""

from collections.abc import Sequence

from longstraw.plan.objectives.base import ObjectivePlanning
from longstraw.plan.pass_costs import PassCosts
from longstraw.plan.work import Work
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.sizes import Sizes


class GroupPlanning(ObjectivePlanning):
    """Plans a step that samples groups.

    A step reads each prompt, samples its group, replays the responses, and sweeps back over the prompt.
    """

    @property
    def batch_sequences(self) -> int:
        config = self.job.config
        return config.num_generations if self.job.trains else config.eval_responses

    @property
    def replays(self) -> bool:
        return self.job.trains

    @property
    def replayed_length(self) -> int:
        return self.job.response_tokens

    @property
    def ordinary_sampled_sequences(self) -> int:
        return ceil_div(self.job.config.num_generations, self.job.layout.ranks)

    def open_prompts(self, sizes: Sizes) -> int:
        whole_groups = sizes.sample_batch_size // self.batch_sequences
        return min(max(1, whole_groups), self.job.prompts)

    def work_per_prompt(self, sizes: Sizes) -> dict[str, Work]:
        job, config = self.job, self.job.config
        costs = PassCosts(job, sizes)
        group_size = config.num_generations
        document_share = 1 / config.questions_per_document  # its questions share one read and one sweep
        sampling_share = 1 / config.num_iterations  # later iterations read again, but reuse the responses

        read = costs.over_prompt(backward=False) * document_share
        phases = {"read": read, "sample": costs.decoding(group_size) * sampling_share}
        if config.beta:
            phases["reference"] = (read + costs.over_responses(group_size, backward=False)) * sampling_share
        phases["replay"] = costs.over_responses(group_size, backward=True)
        if job.exact:
            phases["sweep"] = costs.sweep(self._kept_tokens(sizes)) * self._swept_share(sizes) * document_share
        return phases

    def faster_sample_batch_sizes(self, sizes: Sizes) -> Sequence[int]:
        """Return the sizes at which several prompts sample together. One whole group must fit first."""
        group_size = self.batch_sequences
        if sizes.sample_batch_size != group_size:
            return ()
        return range(2 * group_size, group_size * self.job.prompts + 1, group_size)

    def useful_replay_tokens(self, sizes: Sizes) -> Sequence[int]:
        """Return the length of a response. One that fits in a graph needs no sweep of its own."""
        return [self.job.response_tokens] if self.job.trains else []

    def gains_from_kept_graphs(self, sizes: Sizes) -> bool:
        return True

    def _kept_tokens(self, sizes: Sizes) -> int:
        """Return one prompt's part of `kept_tokens`, which all open prompts share."""
        kept_share = min(1, sizes.kept_tokens / max(1, self.job.open_tokens(sizes)))
        return int(self.job.read_tokens * kept_share)

    def _swept_share(self, sizes: Sizes) -> float:
        """Return the share of a prompt that the sweep visits. A sampled gradient visits at least one chunk."""
        config = self.job.config
        if config.gradient != "sampled":
            return 1
        one_chunk = min(1, sizes.chunk_size / max(1, self.job.read_tokens))
        return max(config.sweep_share, one_chunk)
