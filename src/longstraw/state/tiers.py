"""Which tiers a span's state may use, and allocating in them by position."""

import math
import os
import tempfile
import weakref
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import psutil
import torch

from longstraw.plan.placement import Placement, StateShape, place
from longstraw.state.disk import DiskTier
from longstraw.state.host import HostTier
from longstraw.state.tier import DeviceTier, Slab, Tier, Usage


@dataclass(frozen=True)
class Storage:
    """Where a prompt's state may lie, and what it has taken there. Spans under the prompt share it."""

    capsule_ratio: float | None = None
    capsule_bytes: int | None = None
    cpu_offload: bool = True
    offload_dir: str | os.PathLike[str] | None = None
    usage: Usage = field(default_factory=Usage)

    @property
    def folder(self) -> Path:
        return Path(self.offload_dir or tempfile.gettempdir()).expanduser()

    def place(self, shape: StateShape, device: torch.device) -> Placement:
        """On a CPU, device and host are one pool. Behind a GPU, half of the host's memory may be pinned."""
        host_bytes = psutil.virtual_memory().total // 2 if self.cpu_offload and device.type == "cuda" else 0
        return place(shape, self.capsule_ratio, self.capsule_bytes, host_bytes)

    def after(self, shape: StateShape, placement: Placement) -> Self:
        """What is left for the spans under one that is placed so."""
        taken = shape.bytes_with_gradient(placement.device_start)
        return self if self.capsule_bytes is None else replace(self, capsule_bytes=max(0, self.capsule_bytes - taken))


class Tiers:
    def __init__(self, device: torch.device, placement: Placement, storage: Storage) -> None:
        self._usage = storage.usage
        self._tiers: list[tuple[int, Tier]] = [(placement.device_start, DeviceTier(device))]
        if placement.host_start < placement.device_start:
            self._tiers.append((placement.host_start, HostTier(device, self._usage)))
        if placement.host_start > 0:
            self._tiers.append((0, DiskTier(device, self._usage, storage.folder, placement.disk_bytes)))

    def allocate(self, position: int | None, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool = False) -> Slab:
        """In the tier of `position`, which counts from the span's start; for None, on the device."""
        tier = next(tier for start, tier in self._tiers if position is None or position >= start)
        slab, size = tier.allocate(shape, dtype, zeroed), math.prod(shape) * dtype.itemsize
        held, peak = self._usage.held_bytes, self._usage.peak_bytes
        held[tier.name] += size
        peak[tier.name] = max(peak[tier.name], held[tier.name])
        weakref.finalize(slab, held.subtract, {tier.name: size}).atexit = False
        return slab

    def close(self) -> None:
        for _, tier in self._tiers:
            tier.close()
