"""Which tiers a span's state may use, and allocating in them by position."""

import math
import os
import tempfile
import weakref
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch

from longstraw.specs.placement import Placement, TierBudget
from longstraw.state.tiers.base import DeviceTier, Slab, Tier, Usage
from longstraw.state.tiers.disk import DiskTier
from longstraw.state.tiers.host import HostTier


def scratch_folder(offload_dir: str | os.PathLike[str] | None) -> Path:
    return Path(offload_dir or tempfile.gettempdir()).expanduser()


@dataclass(frozen=True)
class Storage:
    """Where a prompt's state may lie, and what it has taken there. Spans under the prompt share it."""

    budget: TierBudget = field(default_factory=TierBudget)
    offload_dir: str | os.PathLike[str] | None = None
    usage: Usage = field(default_factory=Usage)

    def after(self, placement: Placement) -> Self:
        """What is left for the spans under one that is placed so."""
        return replace(self, budget=self.budget.remaining_after(placement.bytes_with_gradient))


class Tiers:
    def __init__(self, device: torch.device, placement: Placement, storage: Storage) -> None:
        self._usage = storage.usage
        self._tiers: list[tuple[int, Tier]] = [(placement.device_start, DeviceTier(device))]
        if placement.host_start < placement.device_start:
            self._tiers.append((placement.host_start, HostTier(device, self._usage)))
        if placement.host_start > 0:
            folder, needed_bytes = scratch_folder(storage.offload_dir), placement.bytes_with_gradient["disk"]
            self._tiers.append((0, DiskTier(device, self._usage, folder, needed_bytes)))

    def allocate(self, position: int | None, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool = False) -> Slab:
        """In the tier of `position`, which counts from the span's start; for None, on the device."""
        tier = next(tier for start, tier in self._tiers if position is None or position >= start)
        slab, size = tier.allocate(shape, dtype, zeroed), math.prod(shape) * dtype.itemsize
        self._usage.take(tier.name, size)
        weakref.finalize(slab, self._usage.give_back, tier.name, size).atexit = False
        return slab

    def close(self) -> None:
        for _, tier in self._tiers:
            tier.close()
