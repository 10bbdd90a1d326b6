"""The one change of settings that would speed a job up most."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from longstraw.plan.budget import PlannedSizing
from longstraw.plan.costs.work import step_seconds
from longstraw.plan.machines import Rates
from longstraw.specs.sizes import DERIVED

_GAIN_WORTH_ADVICE = 1.05
_PROMPTS_TO_SAMPLE_TOGETHER = 8


def best_change(sizing: PlannedSizing, rates: Rates, proposed: PlannedSizing | None) -> dict[str, Any] | None:
    """Return the `settings` that give the least time for a prompt, with their `step_seconds` and `speedup`.

    More GPUs are advised only if nothing else helps. `proposed` is the job in its best layout.
    """

    def seconds_per_prompt(candidate: PlannedSizing) -> float:
        return step_seconds(candidate.job, candidate.sizes, rates) / candidate.config.prompts_per_step

    if not sizing.fits:
        return None
    changes = list(_free_changes(sizing))
    if proposed and proposed.job.layout != sizing.job.layout:
        changes.append(proposed.job.layout.settings)
    more_gpus = [{"num_gpus": 2 * sizing.config.num_gpus}] if sizing.machine.on_gpu else []
    for choices in (changes, more_gpus):
        candidates = [(change, _changed(sizing, change)) for change in choices]
        timed = [(seconds_per_prompt(each), change, each) for change, each in candidates if each.fits]
        if not timed:
            continue
        seconds, change, best = min(timed, key=lambda entry: entry[0])
        speedup = seconds_per_prompt(sizing) / seconds
        if speedup >= _GAIN_WORTH_ADVICE:
            return {"settings": change, "step_seconds": seconds * best.config.prompts_per_step, "speedup": speedup}
    return None


def _free_changes(sizing: PlannedSizing) -> Iterator[dict[str, Any]]:
    """Yield the changes that need no more hardware, and keep the gradient exact."""
    config = sizing.config
    if given := [name for name in DERIVED if getattr(config, name) != "auto"]:
        yield dict.fromkeys(given, "auto")
    if (config.budget_bytes or sizing.machine.device_bytes) < sizing.machine.device_bytes:
        yield {"memory_budget": None}
    if config.capsule_ratio is not None:
        yield {"capsule_ratio": None}
    if sizing.machine.on_gpu and not config.cpu_offload:
        yield {"cpu_offload": True}
    if sizing.machine.on_gpu and not config.cuda_graphs:
        yield {"cuda_graphs": "auto"}
    if sizing.job.samples and sizing.job.prompts < _PROMPTS_TO_SAMPLE_TOGETHER:
        yield {"prompts_per_step": _PROMPTS_TO_SAMPLE_TOGETHER * config.prompts_per_step}


def _changed(sizing: PlannedSizing, change: dict[str, Any]) -> PlannedSizing:
    return PlannedSizing(replace(sizing.job, config=sizing.config.model_copy(update=change)), sizing.machine)
