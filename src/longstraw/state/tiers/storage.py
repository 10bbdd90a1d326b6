"""Describes which tiers a span's state may use, and allocates in them by position."""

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
    """Return the folder of the disk tier's file."""
    return Path(offload_dir or tempfile.gettempdir()).expanduser()


@dataclass(frozen=True)
class Storage:
    """The budget and the folder for a prompt's state, and its usage so far. Spans under the prompt share it."""

    budget: TierBudget = field(default_factory=TierBudget)
    offload_dir: str | os.PathLike[str] | None = None
    usage: Usage = field(default_factory=Usage)

    def after(self, placement: Placement) -> Self:
        """Return what is left for the descendants of a span that has this `placement`."""
        return replace(self, budget=self.budget.remaining_after(placement.bytes_with_gradient))


class Tiers:
    """The tiers of one span. Its oldest tokens lie on disk, later ones in host memory, and the newest on the device."""

    def __init__(self, device: torch.device, placement: Placement, storage: Storage) -> None:
        self._usage = storage.usage
        # Each tier comes after the offset of its first token, with the newest tokens' tier first.
        self._tiers: list[tuple[int, Tier]] = [(placement.device_start, DeviceTier(device))]
        if placement.host_start < placement.device_start:
            self._tiers.append((placement.host_start, HostTier(device, self._usage)))
        if placement.host_start > 0:
            folder = scratch_folder(storage.offload_dir)
            needed_bytes = placement.bytes_with_gradient["disk"]
            self._tiers.append((0, DiskTier(device, self._usage, folder, needed_bytes)))

    def allocate(self, offset: int | None, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool = False) -> Slab:
        """Return a slab in the tier of the token that lies `offset` into the span, or on the device for None."""
        tier = next(tier for start, tier in self._tiers if offset is None or offset >= start)
        slab = tier.allocate(shape, dtype, zeroed)
        size = math.prod(shape) * dtype.itemsize
        self._usage.take(tier.name, size)
        weakref.finalize(slab, self._usage.give_back, tier.name, size).atexit = False
        return slab

    def close(self) -> None:
        for _, tier in self._tiers:
            tier.close()
