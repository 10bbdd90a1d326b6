"""The search for the sizes at which a job fits in a given amount of device memory."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from longstraw.plan.footprint import footprint
from longstraw.plan.job import Job
from longstraw.plan.machines import Machine
from longstraw.plan.speedups import SPEEDUPS
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.placement import TierBudget, pinnable_bytes
from longstraw.specs.sizes import DERIVED, LARGEST_CHUNK, SMALLEST_CHUNK, Sizes

# The largest share of the spare memory that is spent on speed if `memory_budget` is unset.
_SPEEDUP_SHARE_WITHOUT_BUDGET = 0.5


@dataclass(frozen=True)
class SizeSearch:
    """Chooses each size that is `auto`, so that the predicted peak is at most `usable_bytes`."""

    job: Job
    machine: Machine
    usable_bytes: int

    def choose(self, with_speedups: bool) -> Sizes:
        """Return the sizes to run with. If nothing fits, return those that need the least memory.

        Memory goes first to the chunk, then to the two batch sizes, then to the state, and what is left to speedups.
        Offloaded pages are fetched once for each chunk, so a large chunk is worth more than a large capsule. The chunk
        is halved only if that keeps all of the state on the device.
        """
        fitting = [sizes for sizes in self._minimal_sizes if self._fits(sizes)]
        if not fitting:
            return self.least_memory()
        chosen = self._with_batches_and_state(fitting[0])
        if len(fitting) > 1 and self.job.offloads(chosen):
            with_smaller_chunk = self._with_batches_and_state(fitting[1])
            if not self.job.offloads(with_smaller_chunk):
                chosen = with_smaller_chunk
        if with_speedups:
            chosen = self._with_speedups(chosen)
        return replace(chosen, open_bytes=self._open_prompt_bytes(chosen))

    def least_memory(self) -> Sizes:
        """Return the sizes with the lowest peak."""
        return min(self._minimal_sizes, key=self.peak_bytes)

    def shrunk(self, sizes: Sizes) -> Sizes:
        """Return the sizes to try after `sizes` ran out of memory.

        Everything is halved, but the chunk only while that saves memory: a smaller chunk leaves more boundaries.
        """
        halved = sizes.halved()
        same_chunk = replace(
            halved,
            chunk_size=sizes.chunk_size,
            replay_tokens=max(halved.replay_tokens, min(sizes.replay_tokens, sizes.chunk_size)),
        )

        def irreducible_bytes(candidate: Sizes) -> int:
            return self.peak_bytes(replace(_without_capsules(candidate), kept_tokens=0))

        if irreducible_bytes(halved) < irreducible_bytes(same_chunk):
            return halved
        if same_chunk.settings != sizes.settings:
            return same_chunk
        return _without_capsules(same_chunk)

    def peak_bytes(self, sizes: Sizes) -> int:
        """Return the predicted peak of device memory."""
        return footprint(self.job, sizes, self.machine).peak_bytes

    def _fits(self, sizes: Sizes) -> bool:
        return self.peak_bytes(sizes) <= self.usable_bytes

    @cached_property
    def _minimal_sizes(self) -> list[Sizes]:
        """One candidate for each chunk size, the largest first. Every other size that is `auto` is at its least."""
        config = self.job.config
        policy_host_bytes, reference_host_bytes = self._host_bytes()
        given = {name: getattr(config, name) for name in DERIVED if getattr(config, name) != "auto"}
        candidates = []
        for chunk_size in self._chunk_sizes():
            least = Sizes(
                chunk_size=chunk_size,
                replay_batch_size=1,
                sample_batch_size=1,
                replay_tokens=chunk_size,
                kept_tokens=0,
                merge_lora=False,
                tier_budget=TierBudget(config.capsule_ratio, 0, policy_host_bytes),
                reference_tier_budget=TierBudget(config.capsule_ratio, 0, reference_host_bytes),
                on_gpu=self.machine.on_gpu,
                cp_size=self.job.cp_size,
            )
            candidates.append(replace(least, **given))
        return candidates

    def _chunk_sizes(self) -> list[int]:
        """Return the user's chunk size, or else the powers of two that may be planned, the largest first."""
        if self.job.config.chunk_size != "auto":
            return [self.job.config.chunk_size]
        largest = LARGEST_CHUNK[self.machine.on_gpu] * self.job.cp_size
        chunk_sizes = [SMALLEST_CHUNK]
        while 2 * chunk_sizes[0] <= largest:
            chunk_sizes.insert(0, 2 * chunk_sizes[0])
        return chunk_sizes

    def _host_bytes(self) -> tuple[int, int]:
        """Divide the host tier between the policy and the reference, whose state has no gradient."""
        total = pinnable_bytes(self.machine.host_bytes, self.job.config.cpu_offload)
        if not self.job.uses_reference:
            return total, 0
        reference = total // 4 if self.job.exact else total // 2
        return total - reference, reference

    def _with_batches_and_state(self, sizes: Sizes) -> Sizes:
        for name in ("sample_batch_size", "replay_batch_size"):
            if getattr(self.job.config, name) == "auto":
                sizes = self._with_largest_batch(sizes, name)
        sizes = sizes.with_capsule_bytes(self._bytes_left_for_state(sizes))
        if self.job.uses_reference:
            sizes = self._with_reference_capsule(sizes)
        return sizes

    def _with_largest_batch(self, sizes: Sizes, name: str) -> Sizes:
        """Set the batch size `name` so that the sequences go in as few batches as fit, of even size."""

        def overflows(batch_size: int) -> bool:
            return not self._fits(_with_size(sizes, name, batch_size))

        sequences = self.job.planning.batch_sequences
        largest = bisect_left(range(1, sequences + 1), True, key=overflows)
        batches = ceil_div(sequences, largest)
        return _with_size(sizes, name, ceil_div(sequences, batches))

    def _bytes_left_for_state(self, sizes: Sizes) -> int:
        """Return the usable memory that all else leaves. What loading takes is free again before the first step."""
        rest = footprint(self.job, sizes.with_capsule_bytes(0), self.machine)
        return max(0, self.usable_bytes - rest.peak_bytes + rest.parts["loading"])

    def _with_reference_capsule(self, sizes: Sizes) -> Sizes:
        """Give the reference part of the device memory that the policy's state for one group leaves.

        It gets enough for one prompt, and up to half of the rest for the documents that recur.
        """
        job = self.job
        capsule_bytes = sizes.tier_budget.capsule_bytes or 0
        one_group = replace(sizes, sample_batch_size=min(sizes.sample_batch_size, job.planning.batch_sequences))
        policy_placements = job.placements(one_group)[:-1]  # the last one is the reference's
        policy_bytes = sum(placement.bytes_with_gradient["device"] for placement in policy_placements)
        spare_bytes = max(0, capsule_bytes - policy_bytes)

        prompt_bytes = job.state_shape(sizes, job.prompt_tokens, exact=False).state_bytes() + job.boundary_bytes
        recurring_bytes = job.state_shape(sizes, job.recurring_tokens, exact=False).state_bytes()
        cache_bytes = min(recurring_bytes, max(0, spare_bytes - prompt_bytes) // 2)
        reference_bytes = min(spare_bytes, prompt_bytes + cache_bytes)
        return replace(
            sizes.with_capsule_bytes(capsule_bytes - reference_bytes),
            reference_tier_budget=replace(sizes.reference_tier_budget, capsule_bytes=reference_bytes),
        )

    def _with_speedups(self, sizes: Sizes) -> Sizes:
        config = self.job.config
        peak_bytes = self.peak_bytes(sizes)
        spendable_share = 1 if config.budget_bytes else _SPEEDUP_SHARE_WITHOUT_BUDGET
        limit_bytes = peak_bytes + (self.usable_bytes - peak_bytes) * spendable_share
        for name, choices in SPEEDUPS.items():
            if getattr(config, name) == "auto":
                sizes = self._with_largest_affordable(sizes, name, choices(self.job, sizes), limit_bytes)
        return sizes

    def _with_largest_affordable(self, sizes: Sizes, name: str, values: Sequence[int], limit_bytes: float) -> Sizes:
        """Set the size `name` to the largest of `values` that is within the limit and moves no state off the device."""
        job = self.job

        def with_value(value: int) -> Sizes:
            changed = _with_size(sizes, name, value)
            capsule_bytes = min(self._bytes_left_for_state(changed), sizes.tier_budget.capsule_bytes or 0)
            return changed.with_capsule_bytes(capsule_bytes)

        def costs_too_much(value: int) -> bool:
            changed = with_value(value)
            offloads_more_of_prompt = job.placements(changed)[0].device_start > job.placements(sizes)[0].device_start
            starts_offloading = job.offloads(changed) and not job.offloads(sizes)
            return offloads_more_of_prompt or starts_offloading or self.peak_bytes(changed) > limit_bytes

        affordable = bisect_left(values, True, key=costs_too_much)
        return with_value(values[affordable - 1]) if affordable else sizes

    def _open_prompt_bytes(self, sizes: Sizes) -> int:
        """Return the bytes of state and gradient of all the prompts that are open at once."""
        job = self.job
        shape = job.state_shape(sizes, job.open_tokens(sizes), job.exact)
        return shape.bytes_with_gradient() + job.open_prompts(sizes) * job.boundary_bytes


def _with_size(sizes: Sizes, name: str, value: int) -> Sizes:
    return replace(sizes, **{name: value})  # type: ignore[arg-type]


def _without_capsules(sizes: Sizes) -> Sizes:
    """Return the sizes with all state offloaded, both the policy's and the reference's."""
    return sizes.with_tier_budgets(lambda budget: replace(budget, capsule_bytes=0))
