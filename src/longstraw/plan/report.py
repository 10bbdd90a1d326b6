"""`Plan`, the public record of what a job would take of a machine."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from longstraw.plan.advice import best_change
from longstraw.plan.budget import PlannedSizing
from longstraw.plan.costs.work import step_seconds, step_work
from longstraw.plan.footprint import ordinary_footprint
from longstraw.plan.machines import Rates
from longstraw.plan.placements import place
from longstraw.plan.plan_text import format_plan
from longstraw.plan.proposal import propose_layout
from longstraw.plan.snapshots import planned_snapshots
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.placement import tier_bytes


@dataclass(frozen=True)
class Phase:
    """The predicted work and time of one phase of a step."""

    flops: float  # summed over all ranks
    moved_bytes: float  # between the device and the other tiers, on all ranks together
    transfer_seconds: float  # the time that those moves take
    seconds: float  # the phase's whole time, with the transfers and the traffic
    traffic_bytes: float  # the bytes that each rank sends to others
    traffic_seconds: float


@dataclass(frozen=True)
class Plan:
    """A job's predicted memory and time. `docs/guides/plan.md` describes each field.

    Figures are for one rank unless it says otherwise.
    """

    model_name: str | None
    layers: str
    device: str
    num_gpus: int
    layout: dict[str, Any]
    dtype: str
    prompt_tokens: int
    state_bytes_per_token: int
    state_bytes: int
    state_bytes_per_rank: int
    sizes: dict[str, int]
    parts: dict[str, int]
    tiers: dict[str, dict[str, int]]
    peak_device_bytes: int
    budget_bytes: int
    available_bytes: int
    excess_bytes: int
    disk_excess_bytes: int
    smallest_budget_bytes: int
    fits: bool
    ordinary_parts: dict[str, int]
    ordinary_bytes: int
    longest_prompt: int
    longest_prompt_on_device: int
    phases: dict[str, Phase]
    step_seconds: float
    proposal: dict[str, Any] | None  # None with one rank
    notes: list[str]
    batch: dict[str, int] = field(default_factory=dict)
    state_parts: dict[str, int] = field(default_factory=dict)
    peak_by_phase: dict[str, int] = field(default_factory=dict)
    bottleneck: dict[str, Any] = field(default_factory=dict)
    advice: dict[str, Any] | None = None  # None if no change would help much
    snapshots: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(
        cls, fit: PlannedSizing, rates: Rates, longest_possible: int, notes: Sequence[str], can_shard_model: bool
    ) -> Self:
        """Build the plan of `fit`, whose config must have its dtype and context length resolved.

        `longest_possible` is the longest prompt, in tokens, that the model's positions allow.
        """
        job, config, footprint = fit.job, fit.config, fit.footprint
        state_bytes = job.state_bytes_per_token * (job.prompt_tokens + job.response_tokens)
        ordinary_parts = ordinary_footprint(job, fit.machine)
        without_capsule_ratio = PlannedSizing(replace(job, config=config.updated({"capsule_ratio": None})), fit.machine)
        phases = _phases(fit, rates)
        seconds = sum(phase.seconds for phase in phases.values())
        proposed = propose_layout(fit, rates, can_shard_model) if job.layout.ranks > 1 else None
        return cls(
            model_name=config.model_name,
            layers=str(job.layers),
            device=fit.machine.name,
            num_gpus=job.layout.ranks,
            layout=job.layout.settings,
            dtype=config.dtype,
            prompt_tokens=job.prompt_tokens,
            state_bytes_per_token=job.state_bytes_per_token,
            state_bytes=state_bytes,
            state_bytes_per_rank=ceil_div(state_bytes, job.cp_size),
            sizes=fit.sizes.settings,
            parts=footprint.parts,
            tiers={"state": footprint.state, "gradient": footprint.gradient, "attention": footprint.attention},
            peak_device_bytes=footprint.peak_bytes,
            budget_bytes=fit.budget_bytes,
            available_bytes=fit.usable_bytes,
            excess_bytes=fit.excess_bytes,
            disk_excess_bytes=fit.disk_excess_bytes,
            smallest_budget_bytes=fit.smallest_budget_bytes,
            fits=fit.fits,
            ordinary_parts=ordinary_parts,
            ordinary_bytes=sum(ordinary_parts.values()),
            longest_prompt=fit.longest_prompt(longest_possible),
            longest_prompt_on_device=without_capsule_ratio.longest_prompt(longest_possible, on_device=True),
            phases=phases,
            step_seconds=seconds,
            proposal=_proposal(proposed, rates) if proposed else None,
            notes=list(notes),
            batch=_batch(fit),
            state_parts=_state_parts(fit),
            peak_by_phase={name: sum(parts.values()) for name, parts in footprint.by_phase.items()},
            bottleneck=_bottleneck(fit, rates, phases),
            advice=best_change(fit, rates, proposed),
            snapshots=planned_snapshots(job, fit.sizes, footprint, seconds),
        )

    def as_dict(self) -> dict[str, Any]:
        """Return the plan as `longstraw plan --json` prints it."""
        return asdict(self)

    def __str__(self) -> str:
        return format_plan(self)


def _phases(sizing: PlannedSizing, rates: Rates) -> dict[str, Phase]:
    layout = sizing.job.layout
    phases = {}
    for name, work in step_work(sizing.job, sizing.sizes).items():
        phases[name] = Phase(
            flops=work.flops * layout.dp_size,
            moved_bytes=work.moved_bytes * layout.dp_size,
            transfer_seconds=work.transfer_seconds(rates, layout),
            seconds=work.seconds(rates, layout, sizing.machine.on_gpu),
            traffic_bytes=work.sent_bytes / layout.cp_size,
            traffic_seconds=work.traffic_seconds(rates, layout),
        )
    return phases


def _batch(sizing: PlannedSizing) -> dict[str, int]:
    """Return the prompts of a step and the responses to each, and how many of both a group of ranks has at once."""
    job, sizes = sizing.job, sizing.sizes
    responses = job.planning.batch_sequences if job.samples else 0
    return {
        "prompts": job.config.prompts_per_step,
        "responses_per_prompt": responses,
        "response_tokens": job.response_tokens,
        **({"turns": job.episode.turns, "tool_tokens": job.episode.tool_tokens} if job.episode else {}),
        "prompts_at_once": sizes.open_prompts,
        "responses_at_once": min(sizes.sample_batch_size, sizes.open_prompts * responses),
    }


def _state_parts(sizing: PlannedSizing) -> dict[str, int]:
    """Return what one rank stores for the longest prompt, in all tiers together."""
    prompt = place(sizing.job, sizing.sizes).prompt
    shape = prompt.state.shape
    page_bytes = shape.page_bytes(0, shape.tokens)
    return {
        "pages": page_bytes,
        "boundaries": shape.state_bytes() - page_bytes,
        "gradient": shape.gradient_bytes(),
        "attention": sum(tier_bytes(prompt.attention).values()),
    }


def _bottleneck(sizing: PlannedSizing, rates: Rates, phases: dict[str, Phase]) -> dict[str, Any]:
    """Return the longest phase, with its share of the step and the kind of work that takes most of its time."""
    name = max(phases, key=lambda name: phases[name].seconds)
    causes = step_work(sizing.job, sizing.sizes)[name].seconds_by_cause(rates, sizing.job.layout)
    share = phases[name].seconds / sum(phase.seconds for phase in phases.values())
    return {"phase": name, "share": share, "cause": max(causes, key=lambda cause: causes[cause])}


def _proposal(best: PlannedSizing, rates: Rates) -> dict[str, Any]:
    return {
        "layout": best.job.layout.settings,
        "fits": best.fits,
        "peak_device_bytes": best.footprint.peak_bytes,
        "step_seconds": step_seconds(best.job, best.sizes, rates),
    }
