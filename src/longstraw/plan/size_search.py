"""The search for the sizes at which a job fits in a given amount of device memory, and takes the least time."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from longstraw.plan.costs.work import step_seconds
from longstraw.plan.division import divide_memory, with_all_offloaded, with_all_on_device
from longstraw.plan.footprint import footprint
from longstraw.plan.job import Job
from longstraw.plan.machines import Machine
from longstraw.plan.placements import borrowed_from, place
from longstraw.specs.arithmetic import even_batch_sizes
from longstraw.specs.placement import TierBudget, tier_bytes
from longstraw.specs.sizes import DERIVED, SMALLEST_CHUNK, USUAL_CHUNK, Sizes

_SPARE_SHARE_WITHOUT_BUDGET = 0.5  # of a CPU's memory, which other programs share
_MOST_USUAL_CHUNKS = 4  # in the largest chunk that is tried
_GAIN_WORTH_A_CHANGE = 1.005
_GAIN_WORTH_A_LARGER_CHUNK = 1.015  # for each doubling past the usual size, as the time model knows of no caches
_GAIN_WORTH_LEAVING_THE_CACHE = 1.03  # for a CPU's graph of responses that is larger than a chunk
_LOSS_WORTH_A_LONGER_QUEUE = 1.02


class _Option(NamedTuple):
    sizes: Sizes
    seconds: float
    disk_excess_bytes: int

    def is_better_than(self, other: "_Option", gain: float = _GAIN_WORTH_A_CHANGE) -> bool:
        return (self.disk_excess_bytes, self.seconds * gain) < (other.disk_excess_bytes, other.seconds)


@dataclass(frozen=True)
class SizeSearch:
    """Chooses each size that is `auto`, so that the predicted peak is at most `usable_bytes`.

    It goes by the machine's assumed rates and never by measured ones, so that the same job gets the same sizes.
    """

    job: Job
    machine: Machine
    usable_bytes: int

    def fastest(self) -> Sizes:
        """Return the sizes with the least predicted time. If nothing fits, return those that need the least memory."""
        search = self._within_share_of_spare_memory()
        best = search._best_of_all_chunks()
        if best is None:
            return self.least_memory()
        # All else follows from the recorded sizes, so that a resumed run, which is given those, finds the same.
        recorded = search._with_spare_slots(best).sizes.settings
        del recorded["kept_tokens"]
        pinned = replace(search, job=replace(self.job, config=self.job.config.model_copy(update=recorded)))
        (start,) = pinned._minimal_sizes
        return pinned._with_longer_queue(pinned._best_from(start) or best).sizes

    def least_offloaded(self) -> Sizes:
        """Return sizes that leave the state most of the device, which tell whether the job can fit at all."""
        options = [option for sizes in self._minimal_sizes if (option := self._option(sizes))]
        if not options:
            return self.least_memory()
        return min(options, key=lambda each: (each.disk_excess_bytes, place(self.job, each.sizes).offloads)).sizes

    def least_memory(self) -> Sizes:
        """Return the sizes with the lowest peak. A little state takes less on the device than it would in transit."""
        offloaded = min(self._minimal_sizes, key=self.peak_bytes)
        on_device = (with_all_on_device(self.job, sizes) for sizes in self._minimal_sizes)
        return min([offloaded, *on_device], key=self.peak_bytes)

    def shrunk(self, sizes: Sizes) -> Sizes:
        """Return the sizes to try after `sizes` ran out of memory.

        Everything is halved, but the chunk only while that saves memory: a smaller chunk leaves more boundaries.
        """
        halved = sizes.halved()
        same_chunk = sizes.halved_but_chunk()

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

    # The graph's shape: its chunk, and whether it is built a layer at a time

    def _best_of_all_chunks(self) -> _Option | None:
        """Start from the usual chunk, and take another only for a gain."""
        best: _Option | None = None
        is_roomy = False  # the usual chunk leaves room for every speedup, so no leaner graph can gain
        for start in self._minimal_sizes:
            if is_roomy and (start.recompute_layers or start.chunk_size < self._usual_chunk):
                continue
            option = self._best_from(start)
            is_roomy |= option is not None and best is None and self._is_roomy(option.sizes)
            best = self._better(best, option)
        if best and not is_roomy and self._is_auto("chunk_size"):
            for chunk_size in (best.sizes.chunk_size * 3 // 4, best.sizes.chunk_size * 3 // 2):
                if SMALLEST_CHUNK <= chunk_size <= _MOST_USUAL_CHUNKS * self._usual_chunk:
                    start = self._minimal(chunk_size, best.sizes.recompute_layers)
                    best = self._better(best, self._best_from(start)) or best
        return best

    def _better(self, best: _Option | None, option: _Option | None) -> _Option | None:
        if best is None or option is None:
            return best or option
        doublings = max(0, math.log2(option.sizes.chunk_size / max(best.sizes.chunk_size, self._usual_chunk)))
        gain = max(_GAIN_WORTH_A_CHANGE, _GAIN_WORTH_A_LARGER_CHUNK**doublings)
        return option if option.is_better_than(best, gain) else best

    def _is_roomy(self, sizes: Sizes) -> bool:
        """Return whether the job would still fit on the device with twice the memory for all that the sizes set."""
        parts = footprint(self.job, sizes, self.machine).parts
        fixed = sum(parts[name] for name in ("runtime", "weights", "optimizer", "loading"))
        return not place(self.job, sizes).offloads and 2 * sum(parts.values()) - fixed <= self.usable_bytes

    @cached_property
    def _usual_chunk(self) -> int:
        """The largest power of two that is at most the usual chunk of each rank, times the ranks."""
        return 1 << (USUAL_CHUNK[self.machine.on_gpu] * self.job.cp_size).bit_length() - 1

    @cached_property
    def _minimal_sizes(self) -> list[Sizes]:
        """One candidate for each shape of graph, the preferred first, with all other `auto` sizes at their least."""
        config, usual = self.job.config, self._usual_chunk
        if config.chunk_size == "auto":
            chunk_sizes = [usual >> halvings for halvings in range(usual.bit_length())]
            chunk_sizes = [chunk_size for chunk_size in chunk_sizes if chunk_size >= SMALLEST_CHUNK]
            longest = max(self.job.prompt_tokens, self.job.response_tokens)
            chunk_sizes += [times * usual for times in (2, _MOST_USUAL_CHUNKS) if times * usual < 2 * longest]
        else:
            chunk_sizes = [config.chunk_size]
        choices = [False, True] if self._is_auto("recompute_layers") and self.job.trains else [False]
        return [self._minimal(chunk_size, recomputes) for recomputes in choices for chunk_size in chunk_sizes]

    def _minimal(self, chunk_size: int, recompute_layers: bool) -> Sizes:
        config = self.job.config
        least = Sizes(
            chunk_size=chunk_size,
            replay_batch_size=1,
            sample_batch_size=1,
            replay_tokens=chunk_size,
            kept_tokens=0,
            merge_lora=False,
            recompute_layers=recompute_layers,
            tier_budget=TierBudget(),
            reference_tier_budget=TierBudget(),
            on_gpu=self.machine.on_gpu,
            cp_size=self.job.cp_size,
        )
        given = {name: getattr(config, name) for name in DERIVED if not self._is_auto(name)}
        return with_all_offloaded(self.job, self.machine, replace(least, **given))

    # The other sizes

    def _best_from(self, start: Sizes) -> _Option | None:
        """Raise the other sizes one after another, each to its fastest value beside those that have been chosen."""
        best = self._option(start)
        if best is None:
            return None
        job = self.job
        best = self._best_of(best, self._batches())
        if self._is_auto("replay_batch_size"):
            sizes = even_batch_sizes(job.planning.batch_sequences)
            best = self._best_of(best, ({"replay_batch_size": size} for size in sizes), prefers_more=True)
        if self._is_auto("merge_lora") and job.gains_from_copied_weights(self.machine.on_gpu):
            best = self._best_of(best, [{"merge_lora": True}])
        if self._is_auto("keep_attention") and job.keeps_gradient:
            best = self._best_of(best, [{"keep_attention": True}])
        if self._is_auto("replay_tokens") and self._is_auto("chunk_size"):  # a chunk that is set limits every graph
            larger = [tokens for tokens in job.planning.useful_replay_tokens(start) if tokens > start.replay_tokens]
            changes = ({"replay_tokens": tokens} for tokens in larger)
            with_larger = self._best_of(best, changes, prefers_more=job.planning.prefers_large_graphs)
            is_free = self.machine.on_gpu or job.planning.prefers_large_graphs
            if is_free or with_larger.is_better_than(best, _GAIN_WORTH_LEAVING_THE_CACHE):
                best = with_larger
        return best

    def _batches(self) -> Iterator[dict[str, Any]]:
        """Yield the numbers of responses and of prompts to sample together, in rising order."""
        job = self.job
        if not job.samples:
            return
        group_size = job.planning.batch_sequences
        if self._is_auto("sample_batch_size"):
            for size in even_batch_sizes(group_size):
                yield {"sample_batch_size": size}
        for prompts in even_batch_sizes(job.prompts)[1:]:
            if self._is_auto("sample_batch_size"):
                yield {"sample_batch_size": prompts * group_size, "open_prompts": prompts}
            else:
                yield {"open_prompts": prompts}

    def _best_of(self, best: _Option, changes: Iterable[dict[str, Any]], prefers_more: bool = False) -> _Option:
        """Return the fastest of `best` and its variants, which come in order of the memory that they need."""
        base = best.sizes
        for change in changes:
            option = self._option(replace(base, **change))
            if option is None:
                break
            if option.is_better_than(best, 0.9999 if prefers_more else 1.0001):
                best = option
        return best

    def _with_spare_slots(self, best: _Option) -> _Option:
        """Add slots where they cost nothing, for prompts that are shorter than the longest or share more."""
        if not (self._is_auto("sample_batch_size") and self.job.samples):
            return best
        group_size = self.job.planning.batch_sequences
        sizes = [prompts * group_size for prompts in even_batch_sizes(self.job.prompts)]
        changes = [{"sample_batch_size": size} for size in sizes if size > best.sizes.sample_batch_size]
        return self._best_of(best, changes, prefers_more=True)

    def _with_longer_queue(self, best: _Option) -> _Option:
        """Open more prompts at once, so that a response that ends early has a successor. Predictions see no gain."""
        config = self.job.config
        if not self.job.samples or config.min_completion_length == config.max_completion_length:
            return best
        counts = [count for count in even_batch_sizes(self.job.prompts) if count > best.sizes.open_prompts]

        def with_count(count: int) -> _Option | None:
            option = self._option(replace(best.sizes, open_prompts=count))
            return option if option and option.is_better_than(best, 1 / _LOSS_WORTH_A_LONGER_QUEUE) else None

        affordable = bisect_left(counts, True, key=lambda count: with_count(count) is None)
        return (with_count(counts[affordable - 1]) if affordable else None) or best

    def _option(self, sizes: Sizes) -> _Option | None:
        """Return `sizes` with the rest of the memory divided, and their time, or None if they cannot be used."""
        job, machine = self.job, self.machine
        divided = divide_memory(job, machine, sizes, self.usable_bytes)
        if divided is None:
            return None
        placements = place(job, divided)
        if job.open_documents(divided) > 1 and any(borrowed_from(placements, divided)):
            return None  # a wave takes another document only if all of its pages are on the device while it samples
        state_on_disk = tier_bytes(*(each for span in placements.spans for each in (span.state, span.gradient)))["disk"]
        results_on_disk = placements.attention_bytes["disk"]
        if results_on_disk and not state_on_disk and self._is_auto("keep_attention"):
            return None  # a run that needs no disk gets none
        excess_bytes = machine.disk_excess_bytes(state_on_disk + results_on_disk)
        return _Option(divided, step_seconds(job, divided, machine.assumed_rates), excess_bytes)

    def _within_share_of_spare_memory(self) -> "SizeSearch":
        """On a CPU with no budget, return the search that spends only part of what one group and its state leave."""
        if self.machine.on_gpu or self.job.config.budget_bytes:
            return self
        sequences = self.job.planning.batch_sequences
        plain = with_all_on_device(self.job, self._minimal_sizes[0])
        batches = {name: sequences for name in ("sample_batch_size", "replay_batch_size") if self._is_auto(name)}
        needed_bytes = self.peak_bytes(replace(plain, **batches))  # type: ignore[arg-type]
        unspent_bytes = max(0, self.usable_bytes - needed_bytes) * (1 - _SPARE_SHARE_WITHOUT_BUDGET)
        return replace(self, usable_bytes=self.usable_bytes - int(unspent_bytes))

    def _is_auto(self, name: str) -> bool:
        return getattr(self.job.config, name) == "auto"


def _without_capsules(sizes: Sizes) -> Sizes:
    """Return the sizes with nothing of any span on the device."""
    offloaded = sizes.with_tier_budgets(lambda budget: replace(budget, capsule_bytes=0))
    return replace(offloaded, sampling_bytes=0, open_bytes=0)
