"""The page of text that `longstraw plan` prints."""

from dataclasses import astuple
from typing import TYPE_CHECKING, Any

from longstraw.config.units import DAY, HOUR, size, table
from longstraw.specs.parallel_layout import ParallelLayout
from longstraw.specs.placement import TIERS
from longstraw.specs.sizes import format_setting

if TYPE_CHECKING:
    from longstraw.plan.report import Plan

# The parts of memory whose label is not just their key.
_PART_LABELS = {
    "runtime": "Libraries and text",
    "gathered": "Gathered weights",
    "kept": "Kept graphs",
    "exchange": "Other ranks' queries",
    "statistics": "Key statistics",
    "gradient": "State's gradient",
    "attention": "Attention's results",
    "transit": "Pages in transit",
    "loading": "More while loading",
}
_PARTS_HIDDEN_AT_ZERO = ("gathered", "kept", "exchange", "statistics", "attention", "transit", "loading")
_STATE_LABELS = {
    "pages": "pages",
    "boundaries": "recurrent state",
    "gradient": "gradient",
    "attention": "attention's results",
}
_TIME_UNITS = (("days", DAY), ("h", HOUR), ("min", 60))


def format_plan(plan: "Plan") -> str:
    """Return the plan as a heading, three tables and a verdict."""
    sections = [
        _heading(plan),
        table(_memory_rows(plan)),
        table(_tier_rows(plan)),
        table(_phase_rows(plan)),
        _verdict(plan),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections)


def _heading(plan: "Plan") -> list[str]:
    pages = f"Pages: {plan.state_bytes_per_token:,} bytes a token, {size(plan.state_bytes)} in all"
    if plan.num_gpus > 1:
        pages += f", {size(plan.state_bytes_per_rank)} on each of {ParallelLayout(*plan.layout.values())}"
    stored = [f"{size(count)} of {_STATE_LABELS[part]}" for part, count in plan.state_parts.items() if count]
    return [
        f"{plan.model_name} ({plan.layers}) in {plan.dtype} on {plan.device}, for a prompt of "
        f"{plan.prompt_tokens:,} tokens",
        _batch_line(plan.batch),
        pages,
        _per_rank(plan, "Stored for a prompt") + ": " + ", ".join(stored),
        ", ".join(f"{name} {format_setting(value)}" for name, value in plan.sizes.items()),
    ]


def _batch_line(batch: dict[str, int]) -> str:
    if not batch["responses_per_prompt"]:
        return f"Batch: {batch['prompts']:,} rows"
    responses = f"responses of {batch['response_tokens']:,} tokens"
    if "turns" in batch:
        responses = f"episodes of {batch['response_tokens']:,} tokens in {batch['turns']:,} turns"
        responses += f" ({batch['tool_tokens']:,} from tools)"
    return (
        f"Batch: {batch['prompts']:,} x {batch['responses_per_prompt']:,} {responses}, sampled "
        f"{batch['responses_at_once']:,} at a time from waves of {batch['prompts_at_once']:,}"
    )


def _memory_rows(plan: "Plan") -> list[list[str]]:
    rows = [[_per_rank(plan, "Predicted peak"), "longstraw", "Share", "Ordinary trainer"]]
    for part, part_bytes in plan.parts.items():
        if not part_bytes and part in _PARTS_HIDDEN_AT_ZERO:
            continue
        ordinary = size(plan.ordinary_parts[part]) if part in plan.ordinary_parts else ""
        rows.append([_part_label(part), size(part_bytes), f"{part_bytes / plan.peak_device_bytes:.0%}", ordinary])
    by_phase = plan.peak_by_phase if len(plan.peak_by_phase) > 1 else {}
    return [
        *rows,
        ["Total", size(plan.peak_device_bytes), "100%", f"at least {size(plan.ordinary_bytes)}"],
        *([f"At most while {name}", size(peak), "", ""] for name, peak in by_phase.items()),
        ["Budget", size(plan.budget_bytes), "", size(plan.budget_bytes)],
        ["Available, less a margin", size(plan.available_bytes), "", ""],
        ["Excess", size(plan.excess_bytes), "", size(max(0, plan.ordinary_bytes - plan.budget_bytes))],
    ]


def _tier_rows(plan: "Plan") -> list[list[str]]:
    rows = [[_per_rank(plan, "By tier"), *map(str.capitalize, TIERS)]]
    for part, tier_bytes in plan.tiers.items():
        if any(tier_bytes.values()) or part not in _PARTS_HIDDEN_AT_ZERO:
            rows.append([_part_label(part), *map(size, tier_bytes.values())])
    return rows


def _phase_rows(plan: "Plan") -> list[list[str]]:
    figures = {name: astuple(phase) for name, phase in plan.phases.items()}
    figures["step"] = tuple(sum(column) for column in zip(*figures.values(), strict=True))

    traffic_header = ["Sent by a rank", "Traffic"] if plan.num_gpus > 1 else []
    rows = [["Predicted time", "FLOPs", "Moved", "Transfers", *traffic_header, "In all"]]
    for name, (flops, moved_bytes, transfer_seconds, seconds, traffic_bytes, traffic_seconds) in figures.items():
        row = [name.capitalize(), f"{flops:.2e}" if flops else "", size(moved_bytes), _duration(transfer_seconds)]
        if plan.num_gpus > 1:
            row += [size(traffic_bytes), _duration(traffic_seconds)]
        rows.append([*row, _duration(seconds)])
    return rows


def _verdict(plan: "Plan") -> list[str]:
    lines = [
        "It fits." if plan.fits else "It does not fit.",
        f"The longest prompt that fits has {plan.longest_prompt:,} tokens; with all of its state on the device, "
        f"{plan.longest_prompt_on_device:,}.",
    ]
    limit = plan.bottleneck
    lines.append(f"The bottleneck is {limit['phase']}, with {limit['share']:.0%} of the step, mostly {limit['cause']}.")
    if plan.snapshots.get("per_step"):
        lines.append(_snapshots_line(plan, plan.snapshots))
    if plan.advice:
        lines.append(_advice_line(plan.advice))
    if plan.proposal:
        lines.append(_proposal_line(plan, plan.proposal))
    return lines + plan.notes


def _snapshots_line(plan: "Plan", snapshots: dict[str, float]) -> str:
    return (
        f"{_per_rank(plan, 'Snapshots')}: {snapshots['per_step']:,} in a step, one every "
        f"{_duration(snapshots['interval_seconds'])}, in up to {size(snapshots['disk_bytes'])} of disk. They add up to "
        f"{_duration(snapshots['per_step'] * snapshots['seconds_each'])}."
    )


def _advice_line(advice: dict[str, Any]) -> str:
    changes = []
    for name, value in advice["settings"].items():
        changes.append(f"no {name}" if value is None else f"--{name} {str(value).lower()}")
    return (
        f"The change that would help most: {' '.join(changes)}, for {advice['speedup']:.2f} times the prompts an hour."
    )


def _proposal_line(plan: "Plan", proposal: dict[str, Any]) -> str:
    if not proposal["fits"]:
        return f"No layout of {plan.num_gpus} ranks fits."
    if proposal["layout"] == plan.layout:
        return f"Of the layouts of {plan.num_gpus} ranks, this is the one to use."
    flags = " ".join(f"--{name} {str(value).lower()}" for name, value in proposal["layout"].items())
    peak = size(proposal["peak_device_bytes"])
    return f"Proposed: {flags}, for a peak of {peak} and a step of {_duration(proposal['step_seconds'])}."


def _part_label(part: str) -> str:
    return _PART_LABELS.get(part, part.capitalize())


def _per_rank(plan: "Plan", title: str) -> str:
    return f"{title}, a rank" if plan.num_gpus > 1 else title


def _duration(seconds: float) -> str:
    """Format a time in the largest unit of which it has at least two."""
    for unit, unit_seconds in _TIME_UNITS:
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:,.1f} s"
