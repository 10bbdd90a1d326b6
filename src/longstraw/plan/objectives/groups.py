"""Planning for objectives that sample a group of responses to each prompt, such as GRPO."""

from collections.abc import Sequence

from longstraw.plan.costs.decoding import sampling_work
from longstraw.plan.costs.passes import PassCosts
from longstraw.plan.costs.work import Work
from longstraw.plan.objectives.base import ObjectivePlanning
from longstraw.plan.placements import place
from longstraw.specs.arithmetic import ceil_div, even_batch_sizes
from longstraw.specs.sizes import BATCH_TOKENS, Sizes

_PLACES_IN_A_WAVE = 3  # the most prompts of one wave whose work is worked out


class GroupPlanning(ObjectivePlanning):
    """Plans a step that samples groups.

    A step reads each prompt, samples its group, replays the responses, and sweeps back over the prompt.
    """

    @property
    def batch_sequences(self) -> int:
        config = self.job.config
        return config.num_generations if self.job.trains else config.eval_responses

    @property
    def uses_reference(self) -> bool:
        return self.job.trains and bool(self.job.config.beta)

    @property
    def replays(self) -> bool:
        return self.job.trains

    @property
    def replayed_length(self) -> int:
        return self.job.response_tokens

    @property
    def ordinary_sampled_sequences(self) -> int:
        return ceil_div(self.job.config.num_generations, self.job.layout.ranks)

    def work_per_prompt(self, sizes: Sizes) -> dict[str, Work]:
        job = self.job
        sampling = sampling_work(job, sizes) + PassCosts(job, sizes).tool_results(self.batch_sequences)
        # Later iterations reuse the responses. What the servers take is not predicted.
        sampling *= 0 if job.trains and job.config.vllm_server_base_url else 1 / job.config.num_iterations
        # Where a wave's state is offloaded, its first prompt has the best of the device and its last the most room.
        documents = job.open_documents(sizes) if place(job, sizes).offloads else 1
        places = sorted({(2 * part + 1) * documents // (2 * _PLACES_IN_A_WAVE) for part in range(_PLACES_IN_A_WAVE)})
        by_place = [self._passes(sizes, PassCosts(job, sizes, earlier * job.read_tokens)) for earlier in places]
        passes = {name: sum((each[name] for each in by_place), Work()) * (1 / len(places)) for name in by_place[0]}
        return {"read": passes.pop("read"), "sample": sampling, **passes}

    def useful_replay_tokens(self, sizes: Sizes) -> Sequence[int]:
        """Return whole numbers of responses. One that fits in a graph needs no sweep, and several share its calls."""
        job = self.job
        if not self.replays:
            return []
        most_tokens = max(job.response_tokens, BATCH_TOKENS[sizes.on_gpu] * job.cp_size)
        tokens = [count * job.response_tokens for count in even_batch_sizes(self.batch_sequences)]
        return [count for count in tokens if count <= most_tokens]

    def gains_from_kept_graphs(self, sizes: Sizes) -> bool:
        return True

    def _passes(self, sizes: Sizes, costs: PassCosts) -> dict[str, Work]:
        job, config = self.job, self.job.config
        document_share = 1 / job.prompts_per_document  # its questions share one read and one sweep
        phases = {"read": costs.read() * document_share}
        if job.uses_reference:
            phases["reference"] = costs.reference(config.num_generations, document_share) * (1 / config.num_iterations)
        if job.trains:
            phases["replay"] = costs.replay(config.num_generations)
            phases["read"] += self._work_ahead(costs, document_share)
        if job.keeps_gradient:
            phases["sweep"] = costs.sweep(self.kept_tokens(sizes)) * self.swept_share(sizes) * document_share
        return phases

    def _work_ahead(self, costs: PassCosts, document_share: float) -> Work:
        """Return the work on responses that are scored before they are trained on, for which a prompt is read again."""
        config = self.job.config
        share = (config.steps_per_generation - 1) / config.steps_per_batch  # all parts of a batch but the first
        if config.top_entropy_quantile < 1:
            share += 1
        return (costs.read() * document_share + costs.scoring(config.num_generations)) * share if share else Work()

    def kept_tokens(self, sizes: Sizes) -> int:
        """Return one prompt's part of `kept_tokens`, which all open prompts share."""
        kept_share = min(1, sizes.kept_tokens / max(1, self.job.open_tokens(sizes)))
        return int(self.job.read_tokens * kept_share)

    def swept_share(self, sizes: Sizes) -> float:
        """Return the share of a prompt that the sweep visits. A sampled gradient visits at least one chunk."""
        config = self.job.config
        if config.gradient != "sampled":
            return 1
        one_chunk = min(1, sizes.chunk_size / max(1, self.job.read_tokens))
        return max(config.sweep_share, one_chunk)
