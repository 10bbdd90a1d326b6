"""Finding how many rows fit in one batch, by real forward and backward passes."""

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
from longstraw.specs.passes import Pass
from longstraw.specs.placement import TierBudget
from longstraw.specs.sizes import Sizes
from longstraw.state import gauges

_MOST_GROWTH, _LEAST_GROWTH = 4, 1.05  # from one try to the next
_SECONDS_BETWEEN_LOOKS = 0.002


@dataclass(frozen=True)
class MeasuredSizing:
    """The `Sizing` of a model that the planner does not know. Its one size is the rows in a graph."""

    config: LongStrawConfig
    budget_bytes: int
    on_gpu: bool
    rows: int
    predicted_bytes: int = 0
    flops_per_row: float = 0

    @property
    def sizes(self) -> Sizes:
        return Sizes(
            1, self.rows, 1, 1, 0, False, TierBudget(), TierBudget(), self.on_gpu, names=("replay_batch_size",)
        )

    @property
    def usable_bytes(self) -> int:
        """A size that is given may use the margin too, so that a resumed run keeps its own."""
        margin = PLANNED_SHARE if self.config.replay_batch_size == "auto" else 1
        return int(self.budget_bytes * self.config.memory_critical_threshold * margin)

    def shrunk(self, sizes: Sizes) -> Sizes:
        return replace(sizes, replay_batch_size=-(-sizes.replay_batch_size // 2))

    def flops(self, sizes: Sizes, passes: Iterable[Pass]) -> float:
        return self.flops_per_row * sum(one.backward for one in passes)


def most_rows(
    dry_run: Callable[[int], None], most: int, limit: int, device: torch.device, world_group: RankGroup
) -> tuple[int, int]:
    """The most rows whose peak is within `limit` on every rank, and that peak. For one row it may be over.

    On a CPU a try that is too large would not fail, but break the budget. So each counts all that the last one took
    against its rows, and the tries close in from below.
    """
    gauges.trim()
    before = gauges.used_bytes(device)

    def peak_of(rows: int) -> list[int]:
        peak = _peak_during(lambda: dry_run(rows), device)
        gauges.trim()
        return [max(each) for each in zip(*world_group.all_gather_json([peak, peak - before]), strict=True)]

    rows, (peak, taken) = 1, peak_of(1)
    while (more := min(most, _MOST_GROWTH * rows, rows + (limit - peak) * rows // max(1, taken))) > rows:
        try:
            found = peak_of(more)
        except (RuntimeError, MemoryError) as error:
            if world_group.size > 1 or not is_out_of_memory(error):
                raise
            break
        if found[0] > limit:
            break
        rows, (peak, taken), is_close = more, found, more < _LEAST_GROWTH * rows
        if is_close:
            break
    gauges.release(device)
    return rows, peak


def require_one_row(peak: int, measured: MeasuredSizing) -> None:
    if peak > measured.budget_bytes * (threshold := measured.config.memory_critical_threshold):
        raise UserError(
            f"One row takes {size(peak)}, which does not fit in {size(measured.budget_bytes)}. The smallest "
            f"memory_budget that would is {size_setting(int(peak / threshold / PLANNED_SHARE))}. It may need less with "
            "a lower max_context_length or with LoRA."
        )


def _peak_during(work: Callable[[], None], device: torch.device) -> int:
    """The process's own peak tells only if it rises, so a thread watches too."""
    seen, earlier, done = [0], gauges.peak_bytes(device), threading.Event()

    def watch() -> None:
        while not done.wait(_SECONDS_BETWEEN_LOOKS):
            seen[0] = max(seen[0], gauges.used_bytes(device))

    watcher = threading.Thread(target=watch, name="longstraw-probe", daemon=True)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    peak = gauges.peak_bytes(device)
    return peak if peak > earlier else max(seen[0], gauges.used_bytes(device))
