"""A job fitted into a memory budget. The trainer and `longstraw plan` both take their sizes from here."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from longstraw.config.settings import LongStrawConfig
from longstraw.config.units import size, size_setting
from longstraw.plan.costs.passes import model_flops
from longstraw.plan.footprint import Footprint, footprint
from longstraw.plan.job import Job
from longstraw.plan.machines import Machine
from longstraw.plan.placements import place
from longstraw.plan.size_search import SizeSearch
from longstraw.plan.snapshots import snapshot_bytes
from longstraw.specs.passes import Pass
from longstraw.specs.sizes import DERIVED, Sizes

# The share of the critical threshold that a plan may fill. The rest is a margin for the prediction's error.
PLANNED_SHARE = 0.9


class Sizing(Protocol):
    """A run's sizes and the memory that they need, whether they were planned or measured."""

    @property
    def config(self) -> LongStrawConfig: ...

    @property
    def sizes(self) -> Sizes: ...

    @property
    def budget_bytes(self) -> int:
        """The device memory that one rank may use."""

    @property
    def predicted_bytes(self) -> int:
        """The expected peak of device memory on one rank."""

    @property
    def snapshot_disk_bytes(self) -> tuple[int, int]:
        """The most disk that one rank's snapshots take, and the most that its offloaded state takes."""

    def shrunk(self, sizes: Sizes) -> Sizes:
        """Return the sizes to try after `sizes` ran out of memory. They are the same if nothing can shrink."""

    def flops(self, sizes: Sizes, passes: Iterable[Pass]) -> float:
        """Return the FLOPs of the passes that a step ran."""


@dataclass(frozen=True)
class PlannedSizing:
    """The `Sizing` that the planner chooses for a job on a machine. If nothing fits, it needs the least memory."""

    job: Job
    machine: Machine
    minimises_time: bool = True  # or else the sizes only show whether the job can fit, and are found sooner

    @property
    def config(self) -> LongStrawConfig:
        return self.job.config

    @cached_property
    def sizes(self) -> Sizes:
        return self._search.fastest() if self.minimises_time else self._search.least_offloaded()

    @cached_property
    def footprint(self) -> Footprint:
        return footprint(self.job, self.sizes, self.machine)

    @property
    def budget_bytes(self) -> int:
        """`memory_budget`, or the device's free memory if that is less or no budget is set."""
        return min(self.config.budget_bytes or self.machine.device_bytes, self.machine.device_bytes)

    @property
    def usable_bytes(self) -> int:
        """The part of the budget that the predicted peak may take."""
        return int(self.budget_bytes * self._usable_share)

    @property
    def predicted_bytes(self) -> int:
        return self.footprint.peak_bytes

    @property
    def snapshot_disk_bytes(self) -> tuple[int, int]:
        return snapshot_bytes(self.job, self.sizes, self.footprint), self.footprint.tier_bytes("disk")

    @property
    def excess_bytes(self) -> int:
        """How far the predicted peak is over the usable memory."""
        return max(0, self.footprint.peak_bytes - self.usable_bytes)

    @property
    def disk_excess_bytes(self) -> int:
        """How far the state on disk is over the free space."""
        return self.machine.disk_excess_bytes(self.footprint.tier_bytes("disk"))

    @property
    def fits(self) -> bool:
        return not self.excess_bytes and not self.disk_excess_bytes

    @property
    def offloads(self) -> bool:
        """Whether any state is kept off the device."""
        return place(self.job, self.sizes).offloads

    @property
    def smallest_budget_bytes(self) -> int:
        """The smallest `memory_budget` in which the job would fit."""
        least_peak_bytes = self._search.peak_bytes(self._search.least_memory())
        return math.ceil((least_peak_bytes + 1) / self._usable_share)

    def shrunk(self, sizes: Sizes) -> Sizes:
        return self._search.shrunk(sizes)

    def flops(self, sizes: Sizes, passes: Iterable[Pass]) -> float:
        return model_flops(self.job, sizes, passes)

    def longest_prompt(self, most_tokens: int, on_device: bool = False) -> int:
        """Return the length of the longest prompt that fits, up to `most_tokens`, or 0 if none does.

        With `on_device`, a prompt fits only if no state is offloaded.
        """

        def is_too_long(tokens: int) -> bool:
            sizing = PlannedSizing(replace(self.job, prompt_tokens=tokens), self.machine, minimises_time=False)
            return not sizing.fits or (on_device and sizing.offloads)

        return bisect_left(range(1, most_tokens + 1), True, key=is_too_long)

    def explain_excess(self) -> str:
        """Say why the job does not fit on the device, and what might help."""
        config, device_bytes = self.config, self.machine.device_bytes
        if config.budget_bytes is not None and config.budget_bytes <= device_bytes:
            limit = f"memory_budget {config.memory_budget}"
        else:
            limit = f"the {size(self.budget_bytes)} that are free"
        needed = size_setting(self.smallest_budget_bytes)
        if self.smallest_budget_bytes > device_bytes:
            needed += ", more than this device has"

        least = footprint(self.job, self._search.least_memory(), self.machine)
        largest_parts = sorted(least.parts, key=lambda part: -least.parts[part])[:3]
        breakdown = ", ".join(f"{part} {size(least.parts[part])}" for part in largest_parts)
        message = (
            f"This does not fit in {limit}. The smallest memory_budget that would is {needed}, "
            f"for a peak of {size(least.peak_bytes)} ({breakdown})."
        )
        remedies = self._remedies(largest_parts[0])
        if remedies:
            message += f" It may need less with {' or '.join(remedies)}."
        return message

    def _remedies(self, largest_part: str) -> list[str]:
        """Return the changes of settings that might lower the peak."""
        job, config = self.job, self.config
        remedies = [f"{name} auto" for name in DERIVED if getattr(config, name) != "auto"]
        if job.weights.shardable.dense and not job.layout.shards_weights:
            remedies.append("shard_weights")
        if not job.weights.adapter:
            remedies.append("LoRA")
        if job.item_bytes > 2:
            remedies.append("a 16-bit dtype")
        can_quantize = not config.quantization and not job.layers.experts_per_token  # routed experts stay in 16 bits
        if can_quantize and largest_part == "weights":
            remedies.append("quantization nf4")
        return remedies

    @property
    def _usable_share(self) -> float:
        return PLANNED_SHARE * self.config.memory_critical_threshold

    @cached_property
    def _search(self) -> SizeSearch:
        return SizeSearch(self.job, self.machine, self.usable_bytes)
