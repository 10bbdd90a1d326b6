"""Stores a page in each tier below the device, adds to it, and times reading it back."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch

from longstraw.doctor.check import Check, outcome
from longstraw.kernels.probing import seeded_normal, synchronize, why_unusable
from longstraw.state.tiers.base import Tier, Usage
from longstraw.state.tiers.disk import DiskTier
from longstraw.state.tiers.host import HostTier

_PAGE = (16_384, 8, 256)  # 128 MiB of fp32


def check_host_tier(device: torch.device) -> Check:
    if device.type != "cuda":
        return Check("host tier", "skipped", "only a GPU has one")
    return _check("host tier", device, lambda: HostTier(device, Usage()))


def check_disk_tier(device: torch.device, folder: Path) -> Check:
    return _check("disk tier", device, lambda: DiskTier(device, Usage(), folder, 4 * torch.Size(_PAGE).numel()))


def _check(name: str, device: torch.device, open_tier: Callable[[], Tier]) -> Check:
    page = seeded_normal(device, torch.float32)(*_PAGE)
    rates = []

    def returns_the_sum() -> bool:
        with closing(open_tier()) as tier:
            slab = tier.allocate(_PAGE, page.dtype, zeroed=False)
            slab.write(slice(None), page)
            slab.add(slice(None), page)
            slab.read(slice(None))()
            if isinstance(tier, DiskTier):
                _evict(tier.file.fileno())
            synchronize(device)
            started = time.perf_counter()
            found = slab.read(slice(None))()
            synchronize(device)
            rates.append(page.nbytes / (time.perf_counter() - started))
            return torch.equal(found, 2 * page)

    return outcome(name, why_unusable(returns_the_sum), next(iter(rates), None), "B")


def _evict(descriptor: int) -> None:
    """Drop a file from the system's cache where that is possible, so that reading it times the disk."""
    os.fsync(descriptor)
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
