"""Measuring the work and the memory that a step took, on each rank and over all of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from longstraw.context import RunContext
from longstraw.parallel.shards import local_tensor
from longstraw.specs.passes import Pass
from longstraw.specs.placement import TIERS
from longstraw.state.gauges import HOST, peak_bytes, used_bytes

_COUNTED_TOKENS = ("read", "kept", "swept", "reference", "restored")


@dataclass(frozen=True)
class StepUsage:
    """The work and the memory that a step took, over all ranks."""

    passes: list[Pass]
    metrics: dict[str, int]  # memory in use is that of the rank with the most, and the others are sums

    @classmethod
    def of_ranks(cls, by_rank: Sequence[Mapping[str, Any]]) -> Self:
        """Combine each rank's `local_usage`."""
        sums = Counter[str]()
        passes = []
        for usage in by_rank:
            sums.update(usage["summed"])
            passes += [Pass(range(start, stop), *rest) for start, stop, *rest in usage["passes"]]
        metrics = dict(sums)
        for name in by_rank[0]["maximized"]:
            metrics[name] = max(usage["maximized"][name] for usage in by_rank)
        return cls(passes, metrics)


def local_usage(context: RunContext) -> dict[str, Any]:
    """Return this rank's part of `StepUsage`, as JSON."""
    counts, model = context.counts, context.model
    maximized = {f"memory/tier/{tier}_bytes": counts.usage.peak_bytes[tier] for tier in TIERS}
    maximized["memory/weight_bytes_per_rank"] = sum(local_tensor(weight).nbytes for weight in model.parameters())
    maximized["memory/host_bytes"] = used_bytes(HOST)
    maximized["memory/peak_bytes"] = peak_bytes(next(model.parameters()).device)

    summed = {"memory/moved_bytes": counts.usage.moved_bytes}
    passes = []
    if context.world.cp_group.rank == 0:  # every rank of a context-parallel group counts the whole group's work
        summed |= {f"tokens/{work}": counts.tokens[work] for work in _COUNTED_TOKENS}
        passes = [[positions.start, positions.stop, *rest] for positions, *rest in counts.passes]
    return {"maximized": maximized, "summed": summed, "passes": passes}
