"""Choosing how to lay a job out on its ranks."""

from collections.abc import Iterator
from dataclasses import replace

from longstraw.plan.budget import PlannedSizing
from longstraw.plan.machines import Rates
from longstraw.plan.work import step_work
from longstraw.specs.parallel_layout import ParallelLayout

_WORTH_A_SETTING = 1.03  # how much faster a layout must be for each thing that it adds


def step_seconds(fit: PlannedSizing, rates: Rates) -> float:
    phases = step_work(fit.job, fit.sizes).values()
    return sum(work.seconds(rates, fit.job.layout, fit.machine.on_gpu) for work in phases)


def propose(fit: PlannedSizing, rates: Rates, can_shard_model: bool) -> PlannedSizing:
    """The fastest layout of the same ranks that fits, or else the one that is least short. The batch is kept."""

    def badness(candidate: PlannedSizing) -> tuple[int, float]:
        layout = candidate.job.layout
        extras = (layout.dp_size > 1) + layout.shards_weights + layout.expert_parallel
        return candidate.excess_bytes + candidate.disk_excess_bytes, step_seconds(
            candidate, rates
        ) * _WORTH_A_SETTING**extras

    jobs = (replace(fit.job, config=fit.job.config.updated(one.settings)) for one in _layouts(fit, can_shard_model))
    return min((PlannedSizing(job, fit.machine) for job in jobs), key=badness)


def _layouts(fit: PlannedSizing, can_shard_model: bool) -> Iterator[ParallelLayout]:
    config, model, ranks = fit.job.config, fit.job.weights.shardable, fit.job.layout.ranks
    documents = config.prompts_per_step // config.questions_per_document
    can_divide = can_shard_model and model.expert_count and model.expert_count % ranks == 0
    for teams in (count for count in range(1, min(ranks, documents) + 1) if ranks % count == 0):
        for shards in (False, True)[: 1 + can_shard_model]:
            yield from (
                ParallelLayout(ranks, teams, shards, experts) for experts in (False, True)[: 1 + bool(can_divide)]
            )
