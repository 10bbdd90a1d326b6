"""A plan: what a job would take of a machine, as figures and as a page of text."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from longstraw.config.units import size, table
from longstraw.plan.budget import PlannedSizing
from longstraw.plan.footprint import ordinary_footprint
from longstraw.plan.machines import Rates
from longstraw.plan.proposal import propose, step_seconds
from longstraw.plan.work import step_work
from longstraw.specs.parallel_layout import ParallelLayout
from longstraw.specs.placement import TIERS
from longstraw.specs.sizes import shown

_PART_NAMES = {
    "runtime": "Libraries and text",
    "gathered": "Gathered weights",
    "kept": "Kept graphs",
    "exchange": "Other ranks' queries",
    "statistics": "Key statistics",
    "state": "State",
    "gradient": "State's gradient",
    "transit": "Pages in transit",
    "loading": "More while loading",
}
_TIME_UNITS = (("days", 86400), ("h", 3600), ("min", 60))


@dataclass(frozen=True)
class Phase:
    flops: float
    moved_bytes: float  # to and from the device; these two are for all ranks together
    transfer_seconds: float
    seconds: float  # with the transfers and the traffic
    traffic_bytes: float  # that each rank sends to others
    traffic_seconds: float


@dataclass(frozen=True)
class Plan:
    """All are predictions, and for one rank unless they say otherwise. `docs/plan.md` describes each."""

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
    proposal: dict[str, Any] | None  # with several ranks
    notes: list[str]

    @classmethod
    def of(
        cls, fit: PlannedSizing, rates: Rates, longest_possible: int, notes: Sequence[str], can_shard_model: bool
    ) -> Self:
        """`fit`'s config has its dtype and context length resolved."""
        job, config, footprint = fit.job, fit.job.config, fit.footprint
        per_token, ordinary = job.layers.state_bytes_per_token(job.item_bytes), ordinary_footprint(job, fit.machine)
        state_bytes = per_token * (job.prompt_tokens + job.response_tokens)
        uncapped = PlannedSizing(replace(job, config=config.updated({"capsule_ratio": None})), fit.machine)
        phases = {
            name: Phase(
                work.flops * job.layout.dp_size,
                work.moved_bytes * job.layout.dp_size,
                work.transfer_seconds(rates) / job.ranks,
                work.seconds(rates, job.layout, fit.machine.on_gpu),
                (work.team_bytes + work.world_bytes) / job.ranks,
                work.traffic_seconds(rates, job.layout),
            )
            for name, work in step_work(job, fit.sizes).items()
        }
        return cls(
            model_name=config.model_name,
            layers=str(job.layers),
            device=fit.machine.name,
            num_gpus=job.layout.ranks,
            layout=job.layout.settings,
            dtype=config.dtype,
            prompt_tokens=job.prompt_tokens,
            state_bytes_per_token=per_token,
            state_bytes=state_bytes,
            state_bytes_per_rank=-(-state_bytes // job.ranks),
            sizes=fit.sizes.settings,
            parts=footprint.parts,
            tiers={"state": footprint.state, "gradient": footprint.gradient},
            peak_device_bytes=footprint.peak_bytes,
            budget_bytes=fit.budget_bytes,
            available_bytes=fit.usable_bytes,
            excess_bytes=fit.excess_bytes,
            disk_excess_bytes=fit.disk_excess_bytes,
            smallest_budget_bytes=fit.smallest_budget_bytes,
            fits=fit.fits,
            ordinary_parts=ordinary,
            ordinary_bytes=sum(ordinary.values()),
            longest_prompt=fit.longest_prompt(longest_possible),
            longest_prompt_on_device=uncapped.longest_prompt(longest_possible, lambda other: not other.offloads),
            phases=phases,
            step_seconds=sum(phase.seconds for phase in phases.values()),
            proposal=_proposal(propose(fit, rates, can_shard_model), rates) if job.layout.ranks > 1 else None,
            notes=list(notes),
        )

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        ranks = f", {size(self.state_bytes_per_rank)} on each of {ParallelLayout(*self.layout.values())}" * (
            self.num_gpus > 1
        )
        heading = [
            f"{self.model_name} ({self.layers}) in {self.dtype} on {self.device}, for a prompt of "
            f"{self.prompt_tokens:,} tokens",
            f"Pages: {self.state_bytes_per_token:,} bytes a token, {size(self.state_bytes)} in all{ranks}",
            ", ".join(f"{name} {shown(value)}" for name, value in self.sizes.items()),
        ]
        verdict = [
            "It fits." if self.fits else "It does not fit.",
            f"The longest prompt that fits has {self.longest_prompt:,} tokens; with all of its state on the device, "
            f"{self.longest_prompt_on_device:,}.",
        ]
        if self.proposal:
            verdict.append(self._proposed(self.proposal))
        tables = map(table, (self._memory_rows(), self._tier_rows(), self._phase_rows()))
        return "\n\n".join("\n".join(lines) for lines in (heading, *tables, [*verdict, *self.notes]))

    def _proposed(self, proposal: dict[str, Any]) -> str:
        if not proposal["fits"]:
            return f"No layout of {self.num_gpus} ranks fits."
        if proposal["layout"] == self.layout:
            return f"Of the layouts of {self.num_gpus} ranks, this is the one to use."
        flags = " ".join(f"--{name} {str(value).lower()}" for name, value in proposal["layout"].items())
        peak, seconds = size(proposal["peak_device_bytes"]), _duration(proposal["step_seconds"])
        return f"Proposed: {flags}, for a peak of {peak} and a step of {seconds}."

    def _memory_rows(self) -> list[list[str]]:
        rows = [
            [
                "Predicted peak, a rank" if self.num_gpus > 1 else "Predicted peak",
                "longstraw",
                "Share",
                "Ordinary trainer",
            ]
        ]
        for part, count in self.parts.items():
            if count or part not in ("gathered", "kept", "exchange", "statistics", "transit", "loading"):
                theirs = size(self.ordinary_parts[part]) if part in self.ordinary_parts else ""
                share = f"{count / self.peak_device_bytes:.0%}"
                rows.append([_PART_NAMES.get(part, part.capitalize()), size(count), share, theirs])
        return [
            *rows,
            ["Total", size(self.peak_device_bytes), "100%", f"at least {size(self.ordinary_bytes)}"],
            ["Budget", size(self.budget_bytes), "", size(self.budget_bytes)],
            ["Available, less a margin", size(self.available_bytes), "", ""],
            ["Excess", size(self.excess_bytes), "", size(max(0, self.ordinary_bytes - self.budget_bytes))],
        ]

    def _tier_rows(self) -> list[list[str]]:
        header = ["By tier, a rank" if self.num_gpus > 1 else "By tier", *map(str.capitalize, TIERS)]
        return [header, *([_PART_NAMES[part], *map(size, tiers.values())] for part, tiers in self.tiers.items())]

    def _phase_rows(self) -> list[list[str]]:
        step = Phase(*map(sum, zip(*(asdict(phase).values() for phase in self.phases.values()), strict=True)))
        rows = [["Predicted time", "FLOPs", "Moved", "Transfers", "Sent by a rank", "Traffic", "In all"]]
        for name, phase in {**self.phases, "step": step}.items():
            moved = size(phase.moved_bytes), _duration(phase.transfer_seconds)
            sent = size(phase.traffic_bytes), _duration(phase.traffic_seconds)
            flops = f"{phase.flops:.2e}" if phase.flops else ""
            rows.append([name.capitalize(), flops, *moved, *sent, _duration(phase.seconds)])
        return rows if self.num_gpus > 1 else [[*row[:4], row[6]] for row in rows]


def _proposal(fit: PlannedSizing, rates: Rates) -> dict[str, Any]:
    return {
        "layout": fit.job.layout.settings,
        "fits": fit.fits,
        "peak_device_bytes": fit.footprint.peak_bytes,
        "step_seconds": step_seconds(fit, rates),
    }


def _duration(seconds: float) -> str:
    unit, length = next(((unit, length) for unit, length in _TIME_UNITS if seconds >= 2 * length), ("s", 1))
    return f"{seconds / length:,.1f} {unit}"
