"""The budget that a tree's spans share, each span's claim on it, and the tiers in which a span allocates."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from longstraw.snapshots.record import Location, Part
from longstraw.specs.placement import Placement, StateShape, TierBudget, tier_bytes
from longstraw.state.tiers.base import DeviceSlab, DeviceTier, Slab, Tier, Usage
from longstraw.state.tiers.disk import DiskTier
from longstraw.state.tiers.host import HostTier


def scratch_folder(offload_dir: str | os.PathLike[str] | None) -> Path:
    """Return the folder of the disk tier's file."""
    return Path(offload_dir or tempfile.gettempdir()).expanduser()


@dataclass(eq=False)
class Claim:
    """Where one span's data lies."""

    parent: "Claim | None"
    state: Placement
    attention: Placement | None = None  # the results of attention, if the read keeps them
    gradient: Placement | None = None  # placed only once a backward pass is near, so that until then it takes no room

    @property
    def lineage(self) -> list["Claim"]:
        return [*self.parent.lineage, self] if self.parent else [self]


@dataclass(frozen=True)
class Storage:
    """The budgets and the folder for the spans of one tree, with the claims of those that are open."""

    budget: TierBudget = field(default_factory=TierBudget)  # for state and its gradient
    attention_budget: TierBudget | None = None  # for the results of attention. Without one they are not kept.
    offload_dir: str | os.PathLike[str] | None = None
    usage: Usage = field(default_factory=Usage)
    siblings_share_budget: bool = True  # or else each span may take all that its ancestors leave
    # With it, all spans use these tiers, and so one file and one thread. Without it, each span has its own.
    shared_tiers: dict[str, Tier] | None = None
    _claims: weakref.WeakSet[Claim] = field(default_factory=weakref.WeakSet)

    @property
    def device_bytes(self) -> int:
        """All that the open spans have claimed of the device. It is the same on every rank."""
        placements = [each for claim in self._claims for each in (claim.state, claim.gradient, claim.attention)]
        return tier_bytes(*placements)["device"]

    def claim(self, shape: StateShape, parent: Claim | None) -> Claim:
        """Place a new span's state in what the other spans leave."""
        claim = Claim(parent, self._remaining(self._rivals(parent)).place_state(shape))
        self._claims.add(claim)
        return claim

    def attention_placement(self, claim: Claim, tokens: int) -> Placement | None:
        """Return where the results of attention for a span's first `tokens` would go now, if they are kept."""
        if self.attention_budget is None or not claim.state.shape.keeps_gradient or tokens <= 0:
            return None
        budget = self.attention_budget.remaining_after(*(rival.attention for rival in self._rivals(claim)))
        return budget.place_attention(replace(claim.state.shape, tokens=tokens))

    def gradient_placement(self, claim: Claim, asking: Claim) -> Placement:
        """Return where the gradient of `claim` would go now. `asking` is that claim, or a descendant's."""
        return self._remaining(self._rivals(asking)).place_gradient(claim.state)

    def release(self, claim: Claim) -> None:
        self._claims.discard(claim)

    def close(self) -> None:
        while self.shared_tiers:
            self.shared_tiers.popitem()[1].close()

    def _rivals(self, claim: Claim | None) -> list[Claim]:
        if self.siblings_share_budget:
            return list(self._claims)
        return claim.lineage if claim else []

    def _remaining(self, rivals: Iterable[Claim]) -> TierBudget:
        return self.budget.remaining_after(*(each for rival in rivals for each in (rival.state, rival.gradient)))


class Tiers:
    """The tiers of one span. Host memory and the disk are set up when the first slab goes there."""

    def __init__(self, device: torch.device, storage: Storage, disk_bytes: int) -> None:
        """`disk_bytes` is what the span is expected to keep on disk. That there is room for it is checked now."""
        self.device = device
        self._storage = storage
        self._device_tier = DeviceTier(device)
        self._others: dict[str, Tier] = {} if storage.shared_tiers is None else storage.shared_tiers
        self._parts = weakref.WeakSet[Part]()
        if disk_bytes:
            self._open("disk", disk_bytes)

    def allocate(
        self, placement: Placement, offset: int, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool = False
    ) -> Slab:
        """Return a slab in the tier that `placement` has for the token that lies `offset` into the span."""
        name = placement.tier_of(offset)
        if name == "device":
            return self.allocate_on_device(shape, dtype, zeroed)
        slab = self._open(name, placement.tier_bytes[name]).allocate(shape, dtype, zeroed)
        self._count(slab, name, math.prod(shape) * dtype.itemsize)
        return slab

    def allocate_on_device(self, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool = False) -> DeviceSlab:
        slab = self._device_tier.allocate(shape, dtype, zeroed)
        self._count(slab, "device", slab.tensor.nbytes)
        return slab

    def part_of(self, slabs: Sequence[Slab], rows: slice, saved_at: Location | None = None, group: str = "") -> Part:
        """Return these rows of the slabs as a part of a snapshot. It keeps the slabs from being freed."""
        part = Part(lambda: (slab.peek(rows) for slab in slabs), saved_at, group=group)
        self._parts.add(part)
        return part

    def close(self) -> None:
        for part in list(self._parts):
            part.wait()
        if self._storage.shared_tiers is None:
            for tier in self._others.values():
                tier.close()

    def _open(self, name: str, needed_bytes: int) -> Tier:
        if name not in self._others:
            usage = self._storage.usage
            if name == "host":
                self._others[name] = HostTier(self.device, usage)
            else:
                folder = scratch_folder(self._storage.offload_dir)
                self._others[name] = DiskTier(self.device, usage, folder, needed_bytes)
        return self._others[name]

    def _count(self, slab: Slab, tier: str, size: int) -> None:
        self._storage.usage.take(tier, size)
        weakref.finalize(slab, self._storage.usage.give_back, tier, size).atexit = False
