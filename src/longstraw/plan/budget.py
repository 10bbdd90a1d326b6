"""Fitting a job into a memory budget. The trainer and `plan` both take their sizes from here."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

from longstraw.config.settings import LongStrawConfig
from longstraw.config.units import size, size_setting
from longstraw.plan.footprint import Footprint, footprint
from longstraw.plan.job import Job
from longstraw.plan.machines import Machine
from longstraw.plan.speedups import SPEED_FOR_MEMORY
from longstraw.plan.work import model_flops
from longstraw.specs.passes import Pass
from longstraw.specs.placement import TierBudget, pinnable_bytes
from longstraw.specs.sizes import DERIVED, LARGEST_CHUNK, SMALLEST_CHUNK, Sizes

PLANNED_SHARE = 0.9  # of the critical threshold. The rest is for the error of the prediction.
_UNASKED_SHARE = 0.5  # of what is spare, the most that is spent on speed where no budget is set


class Sizing(Protocol):
    """What a run needs to know of its sizes, whether they were planned or measured."""

    @property
    def config(self) -> LongStrawConfig: ...

    @property
    def sizes(self) -> Sizes: ...

    @property
    def budget_bytes(self) -> int: ...

    @property
    def predicted_bytes(self) -> int: ...

    def shrunk(self, sizes: Sizes) -> Sizes: ...

    def flops(self, sizes: Sizes, passes: Iterable[Pass]) -> float: ...


@dataclass(frozen=True)
class PlannedSizing:
    """The sizes for a job on a machine. Where nothing fits, they are those that need least."""

    job: Job
    machine: Machine
    spends_on_speed: bool = True  # spends what is spare on speed

    @property
    def budget_bytes(self) -> int:
        return min(self.config.budget_bytes or self.machine.device_bytes, self.machine.device_bytes)

    @property
    def usable_bytes(self) -> int:
        return int(self.budget_bytes * self._usable_share)

    @cached_property
    def footprint(self) -> Footprint:
        return footprint(self.job, self.sizes, self.machine)

    @property
    def config(self) -> LongStrawConfig:
        return self.job.config

    @property
    def predicted_bytes(self) -> int:
        return self.footprint.peak_bytes

    @property
    def excess_bytes(self) -> int:
        return max(0, self.footprint.peak_bytes - self.usable_bytes)

    @property
    def disk_excess_bytes(self) -> int:
        """Of a machine's ranks, which share the folder."""
        free = self.machine.disk_bytes
        return 0 if free is None else max(0, self.footprint.tier_bytes("disk") * self.machine.ranks - free)

    @property
    def fits(self) -> bool:
        return not self.excess_bytes and not self.disk_excess_bytes

    @property
    def offloads(self) -> bool:
        return self._offloads(self.sizes)

    @property
    def smallest_budget_bytes(self) -> int:
        return math.ceil((self._peak(self._least) + 1) / self._usable_share)

    @cached_property
    def sizes(self) -> Sizes:
        """The chunk comes first, then a group's two batches, then the state. What is left is spent on speed.

        Pages off the device are fetched once for each chunk, so a large chunk is worth more than a large capsule.
        The chunk gives way only where one halving keeps all of the state on the device.
        """
        fitting = [sizes for sizes in self._candidates if self._peak(sizes) <= self.usable_bytes]
        if not fitting:
            return self._least
        filled = [self._filled(sizes) for sizes in fitting[:2]]
        chosen = next((sizes for sizes in filled if not self._offloads(sizes)), filled[0])
        chosen = self._with_speedups(chosen) if self.spends_on_speed else chosen
        prompts = self.job.shape(chosen, self.job.open_tokens(chosen), self.job.exact)
        boundaries = self.job.open_prompts(chosen) * self.job.layers.boundary_bytes(self.job.item_bytes)
        return replace(chosen, open_bytes=prompts.bytes_with_gradient() + boundaries)

    def shrunk(self, sizes: Sizes) -> Sizes:
        """For when `sizes` ran out. A smaller chunk leaves more boundaries, so past some point it saves nothing."""
        smaller = sizes.halved()
        same_chunk = replace(
            smaller,
            chunk_size=sizes.chunk_size,
            replay_tokens=max(smaller.replay_tokens, min(sizes.replay_tokens, sizes.chunk_size)),
        )
        bare = [each.with_tier_budgets(lambda room: replace(room, capsule_bytes=0)) for each in (smaller, same_chunk)]
        if self._peak(replace(bare[0], kept_tokens=0)) < self._peak(replace(bare[1], kept_tokens=0)):
            return smaller
        return same_chunk if same_chunk.settings != sizes.settings else bare[1]

    def flops(self, sizes: Sizes, passes: Iterable[Pass]) -> float:
        return model_flops(self.job, sizes, passes)

    def why_not(self) -> str:
        """The cause and the remedy, where the device has an excess."""
        config, least = self.config, footprint(self.job, self._least, self.machine)
        limited = config.budget_bytes is not None and config.budget_bytes <= self.machine.device_bytes
        where = f"memory_budget {config.memory_budget}" if limited else f"the {size(self.budget_bytes)} that are free"
        largest = sorted(least.parts.items(), key=lambda part: -part[1])[:3]
        is_dense = not self.job.layers.experts_per_token  # routed experts stay in 16 bits
        remedies = {
            **{f"{name} auto": getattr(config, name) != "auto" for name in DERIVED},
            "shard_weights": bool(self.job.weights.shardable.dense) and not self.job.layout.shards_weights,
            "LoRA": not self.job.weights.adapter,
            "a 16-bit dtype": self.job.item_bytes > 2,
            "quantization nf4": not config.quantization and largest[0][0] == "weights" and is_dense,
        }
        less = " or ".join(remedy for remedy, applies in remedies.items() if applies)
        too_large = ", more than this device has" if self.smallest_budget_bytes > self.machine.device_bytes else ""
        return (
            f"This does not fit in {where}. The smallest memory_budget that would is "
            f"{size_setting(self.smallest_budget_bytes)}{too_large}, for a peak of {size(least.peak_bytes)} "
            f"({', '.join(f'{name} {size(count)}' for name, count in largest)})."
            + (f" It may need less with {less}." if less else "")
        )

    def longest_prompt(self, most: int, accepts: Callable[["PlannedSizing"], bool] = lambda fit: True) -> int:
        """The most tokens, up to `most`, whose fit `accepts`; 0 if there is none."""

        def fails(tokens: int) -> bool:
            fit = PlannedSizing(replace(self.job, prompt_tokens=tokens), self.machine, spends_on_speed=False)
            return not (fit.fits and accepts(fit))

        return bisect_left(range(1, most + 1), True, key=fails)

    @property
    def _usable_share(self) -> float:
        return PLANNED_SHARE * self.config.memory_critical_threshold

    @cached_property
    def _candidates(self) -> list[Sizes]:
        """Largest chunk first, each with the least of all else."""
        config, on_gpu = self.config, self.machine.on_gpu
        powers = range((LARGEST_CHUNK[on_gpu] * self.job.ranks).bit_length() - 1, SMALLEST_CHUNK.bit_length() - 2, -1)
        chunks = [2**power for power in powers] if config.chunk_size == "auto" else [config.chunk_size]
        host_bytes = pinnable_bytes(self.machine.host_bytes, config.cpu_offload)
        reference_bytes = host_bytes // (4 if self.job.exact else 2) if self.job.trains and config.beta else 0
        rooms = [
            TierBudget(config.capsule_ratio, 0, count) for count in (host_bytes - reference_bytes, reference_bytes)
        ]
        given = {name: value for name in DERIVED if (value := getattr(config, name)) != "auto"}
        least = (Sizes(chunk, 1, 1, chunk, 0, False, rooms[0], rooms[1], on_gpu, self.job.ranks) for chunk in chunks)
        return [replace(sizes, **given) for sizes in least]

    @property
    def _least(self) -> Sizes:
        return min(self._candidates, key=self._peak)

    def _filled(self, sizes: Sizes) -> Sizes:
        for name in ("sample_batch_size", "replay_batch_size"):
            if getattr(self.config, name) == "auto":
                sizes = self._with_most(name, sizes)
        return self._with_reference(self._with_capsule(sizes))

    def _with_most(self, name: str, sizes: Sizes) -> Sizes:
        def batched(count: int) -> Sizes:
            return replace(sizes, **{name: count})  # type: ignore[arg-type]

        counts = range(1, self.job.responses + 1)
        most = bisect_left(counts, True, key=lambda count: self._peak(batched(count)) > self.usable_bytes)
        return batched(math.ceil(len(counts) / math.ceil(len(counts) / most)))  # as few batches, but even

    def _with_capsule(self, sizes: Sizes) -> Sizes:
        """All that the rest leaves."""
        without = footprint(
            self.job, replace(sizes, tier_budget=replace(sizes.tier_budget, capsule_bytes=0)), self.machine
        )
        spare = self.usable_bytes - without.peak_bytes + without.parts["loading"]
        return replace(sizes, tier_budget=replace(sizes.tier_budget, capsule_bytes=max(0, spare)))

    def _with_reference(self, sizes: Sizes) -> Sizes:
        """After the policy's state, the reference gets room for one prompt, and half of the rest for more."""
        job = self.job
        if not (job.trains and job.config.beta):
            return sizes
        one_group = replace(sizes, sample_batch_size=min(sizes.sample_batch_size, job.responses))
        taken = sum(placement.bytes_with_gradient["device"] for placement in job.placements(one_group)[:-1])
        spare = max(0, (sizes.tier_budget.capsule_bytes or 0) - taken)
        one, every = (job.shape(sizes, n, False).state_bytes() for n in (job.prompt_tokens, job.recurring_tokens))
        one += job.layers.boundary_bytes(job.item_bytes)
        share = min(spare, one + min(every, max(0, spare - one) // 2))
        room = replace(sizes.tier_budget, capsule_bytes=(sizes.tier_budget.capsule_bytes or 0) - share)
        return replace(
            sizes, tier_budget=room, reference_tier_budget=replace(sizes.reference_tier_budget, capsule_bytes=share)
        )

    def _with_speedups(self, sizes: Sizes) -> Sizes:
        """Each size that buys speed gets the most that fits, unless that would move state off the device."""
        config, peak = self.config, self._peak(sizes)
        limit = peak + (self.usable_bytes - peak) * (1 if config.budget_bytes else _UNASKED_SHARE)

        def changed(name: str, value: int) -> Sizes:
            found = replace(sizes, **{name: value})  # type: ignore[arg-type]
            room = self._with_capsule(found).tier_budget
            return replace(found, tier_budget=min(room, sizes.tier_budget, key=lambda each: each.capsule_bytes or 0))

        def costs_too_much(name: str, value: int) -> bool:
            found = changed(name, value)
            before, after = (self.job.placements(each) for each in (sizes, found))
            moved = after[0].device_start > before[0].device_start or self._offloads(found) > self._offloads(sizes)
            return moved or self._peak(found) > limit

        for name, choices in SPEED_FOR_MEMORY.items():
            values = choices(self.job, sizes) if getattr(config, name) == "auto" else ()
            if count := bisect_left(values, True, key=partial(costs_too_much, name)):
                sizes = changed(name, values[count - 1])
        return sizes

    def _offloads(self, sizes: Sizes) -> bool:
        return any(placement.device_start for placement in self.job.placements(sizes))

    def _peak(self, sizes: Sizes) -> int:
        return footprint(self.job, sizes, self.machine).peak_bytes
