"""The search for the best parallel layout of a job's ranks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

from longstraw.plan.budget import PlannedSizing
from longstraw.plan.costs.work import step_seconds
from longstraw.plan.job import Job
from longstraw.plan.machines import Rates
from longstraw.specs.parallel_layout import LAYOUT_SETTINGS, ParallelLayout

_SPEEDUP_WORTH_A_SETTING = 1.03  # how much faster a layout must be for each kind of parallelism that it adds


def propose_layout(sizing: PlannedSizing, rates: Rates, can_shard_model: bool) -> PlannedSizing:
    """Return the job in the fastest layout that fits, or else in the one that is closest to fitting.

    The number of ranks and the batch stay as they are.
    """

    def cost(candidate: PlannedSizing) -> tuple[int, float]:
        layout = candidate.job.layout
        added_settings = sum([layout.dp_size > 1, layout.shards_weights, layout.expert_parallel])
        seconds = step_seconds(candidate.job, candidate.sizes, rates)
        return candidate.excess_bytes + candidate.disk_excess_bytes, seconds * _SPEEDUP_WORTH_A_SETTING**added_settings

    candidates = []
    for layout in _possible_layouts(sizing.job, can_shard_model):
        job = replace(sizing.job, config=sizing.config.updated(layout.settings))
        candidates.append(PlannedSizing(job, sizing.machine))
    return min(candidates, key=cost)


def with_chosen_layout(sizing: PlannedSizing, can_shard_model: Callable[[], bool]) -> PlannedSizing:
    """Return the job in its fastest layout, unless the user has set one.

    The weights are divided only if no layout fits without, since the trainer then returns no model.
    """
    given = sizing.config.model_fields_set & (set(LAYOUT_SETTINGS) - {"num_gpus"})
    if given or sizing.job.layout.ranks == 1:
        return sizing
    rates = sizing.machine.assumed_rates
    whole = propose_layout(sizing, rates, can_shard_model=False)
    if whole.fits or not can_shard_model():
        return whole
    divided = propose_layout(sizing, rates, can_shard_model=True)
    return divided if divided.fits else whole


def _possible_layouts(job: Job, can_shard_model: bool) -> Iterator[ParallelLayout]:
    ranks, experts = job.layout.ranks, job.weights.shardable.expert_count
    documents = job.config.prompts_per_step // job.config.questions_per_document
    dp_sizes = [count for count in range(1, min(ranks, documents) + 1) if ranks % count == 0]
    sharding_choices = [False]
    expert_choices = [False]
    if can_shard_model:
        sharding_choices.append(True)
        if experts and experts % ranks == 0:
            expert_choices.append(True)
    for dp_size, shards_weights, expert_parallel in product(dp_sizes, sharding_choices, expert_choices):
        if not (shards_weights and expert_parallel):  # sharding divides the experts too
            yield ParallelLayout(ranks, dp_size, shards_weights, expert_parallel)
