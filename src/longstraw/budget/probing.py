"""The search for the most rows that fit in one batch, by measuring real forward and backward passes."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from longstraw.config.settings import LongStrawConfig
from longstraw.config.units import size, size_setting
from longstraw.errors import UserError
from longstraw.models.devices import is_out_of_memory
from longstraw.parallel.groups import RankGroup
from longstraw.plan.budget import PLANNED_SHARE
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.passes import Pass
from longstraw.specs.placement import TierBudget
from longstraw.specs.sizes import Sizes
from longstraw.state import gauges

# Factors by which the number of rows grows from one trial to the next.
_MOST_GROWTH = 4
_LEAST_GROWTH = 1.05  # the search ends after a smaller step

_SECONDS_BETWEEN_READINGS = 0.002


@dataclass(frozen=True)
class MeasuredSizing:
    """The `Sizing` of a model that the planner does not know. Its only size is the number of rows in a graph."""

    config: LongStrawConfig
    budget_bytes: int
    on_gpu: bool
    rows: int
    predicted_bytes: int = 0
    flops_per_row: float = 0

    @property
    def sizes(self) -> Sizes:
        return Sizes(
            chunk_size=1,
            replay_batch_size=self.rows,
            sample_batch_size=1,
            replay_tokens=1,
            kept_tokens=0,
            merge_lora=False,
            tier_budget=TierBudget(),
            reference_tier_budget=TierBudget(),
            on_gpu=self.on_gpu,
            names=("replay_batch_size",),
        )

    @property
    def usable_bytes(self) -> int:
        """The most that the peak may be. A given size may use the margin too, so that a resumed run keeps its own."""
        share = PLANNED_SHARE if self.config.replay_batch_size == "auto" else 1
        return int(self.budget_bytes * self.config.memory_critical_threshold * share)

    @property
    def snapshot_disk_bytes(self) -> tuple[int, int]:
        return 0, 0

    def shrunk(self, sizes: Sizes) -> Sizes:
        return replace(sizes, replay_batch_size=ceil_div(sizes.replay_batch_size, 2))

    def flops(self, sizes: Sizes, passes: Iterable[Pass]) -> float:
        return self.flops_per_row * sum(one.backward for one in passes)


def most_rows(
    dry_run: Callable[[int], None], most: int, limit: int, device: torch.device, world_group: RankGroup
) -> tuple[int, int]:
    """Return the most rows, up to `most`, whose peak is within `limit` bytes on every rank, and that peak.

    The result is at least one row, whose peak may be over the limit. On a CPU, a trial that is too large would not
    fail, but would break the budget. So each trial assumes that all the memory that the last one added grows with the
    rows, and the trials approach the limit from below.
    """
    gauges.trim()
    idle_bytes = gauges.used_bytes(device)

    def measure(rows: int) -> tuple[int, int]:
        """Return the largest peak on any rank, and the most that any rank added to its idle memory."""
        own_peak = _peak_during(lambda: dry_run(rows), device)
        gauges.trim()
        peaks, additions = zip(*world_group.all_gather_json([own_peak, own_peak - idle_bytes]), strict=True)
        return max(peaks), max(additions)

    rows = 1
    peak_bytes, added_bytes = measure(rows)
    while True:
        safe_extra_rows = (limit - peak_bytes) * rows // max(1, added_bytes)
        trial_rows = min(most, _MOST_GROWTH * rows, rows + safe_extra_rows)
        if trial_rows <= rows:
            break
        try:
            trial_peak_bytes, added_bytes = measure(trial_rows)
        except (RuntimeError, MemoryError) as error:
            if world_group.size > 1 or not is_out_of_memory(error):
                raise
            break
        if trial_peak_bytes > limit:
            break
        has_converged = trial_rows < _LEAST_GROWTH * rows
        rows, peak_bytes = trial_rows, trial_peak_bytes
        if has_converged:
            break
    gauges.release(device)
    return rows, peak_bytes


def require_one_row(peak: int, measured: MeasuredSizing) -> None:
    """Raise a `UserError` if the `peak` that `most_rows` returned is too high, as it can be for a single row."""
    threshold = measured.config.memory_critical_threshold
    if peak > measured.budget_bytes * threshold:
        raise UserError(
            f"One row takes {size(peak)}, which does not fit in {size(measured.budget_bytes)}. The smallest "
            f"memory_budget that would is {size_setting(int(peak / threshold / PLANNED_SHARE))}. It may need less with "
            "a lower max_context_length or with LoRA."
        )


def _peak_during(work: Callable[[], None], device: torch.device) -> int:
    """Run `work` and return its peak memory.

    The process's high-water mark shows that peak only if it rises, so a thread polls the memory in use as well.
    """
    earlier_peak = gauges.peak_bytes(device)
    polled_peak = 0
    done = threading.Event()

    def poll() -> None:
        nonlocal polled_peak
        while not done.wait(_SECONDS_BETWEEN_READINGS):
            polled_peak = max(polled_peak, gauges.used_bytes(device))

    poller = threading.Thread(target=poll, name="longstraw-probe", daemon=True)
    poller.start()
    try:
        work()
    finally:
        done.set()
        poller.join()
    peak = gauges.peak_bytes(device)
    if peak > earlier_peak:
        return peak
    return max(polled_peak, gauges.used_bytes(device))
