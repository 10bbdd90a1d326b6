"""Dividing a span's state among the tiers. The newest tokens get the fastest one."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from longstraw.specs.layers import WIDE_BYTES, LayerPlan

TIERS = ("device", "host", "disk")


@dataclass(frozen=True)
class StateShape:
    """What decides the size of one span's state. Sizes are one rank's share."""

    plan: LayerPlan
    item_bytes: int
    tokens: int
    chunk_size: int
    page_size: int  # a whole number of chunks
    exact: bool
    ranks: int = 1

    def state_bytes(self, start: int = 0, stop: int | None = None) -> int:
        """Of the pages from `start` to `stop`, and their chunks' boundaries.

        With no `stop`, the last boundary counts too: it is always on the device.
        """
        end = self.tokens if stop is None else stop
        boundaries = (
            max(0, min(end, self.tokens - 1) // self.chunk_size - start // self.chunk_size) if self.exact else 0
        )
        shared = (end - start) * self._state_per_token + boundaries * self._boundary
        return (shared + (self._boundary if stop is None else 0)) // self.ranks

    def gradient_bytes(self, start: int = 0, stop: int | None = None) -> int:
        """The most at one time. The sweep frees it as it goes, so a window's layer has it for a few pages only."""
        tokens = (self.tokens if stop is None else stop) - start
        held = (
            count * (min(tokens, window + 2 * self.page_size) if window else tokens)
            for window, count in self._gradient_per_token.items()
        )
        return sum(held) // self.ranks if self.exact else 0

    def bytes_with_gradient(self, start: int = 0, stop: int | None = None) -> int:
        return self.state_bytes(start, stop) + self.gradient_bytes(start, stop)

    @cached_property
    def _state_per_token(self) -> int:
        return self.plan.state_bytes_per_token(self.item_bytes)

    @cached_property
    def _boundary(self) -> int:
        return self.plan.boundary_bytes(self.item_bytes)

    @cached_property
    def _gradient_per_token(self) -> Counter[int | None]:
        """By the layers' window."""
        found: Counter[int | None] = Counter()
        for layer in self.plan.layers:
            found[layer.window] += layer.paged_per_token * WIDE_BYTES * layer.has_gradient
        return found


@dataclass(frozen=True)
class Placement:
    """Positions at which tiers begin. What lies before the host's is on disk."""

    shape: StateShape
    host_start: int
    device_start: int

    @property
    def state_bytes(self) -> dict[str, int]:
        return self._by_tier(self.shape.state_bytes)

    @property
    def gradient_bytes(self) -> dict[str, int]:
        return self._by_tier(self.shape.gradient_bytes)

    @property
    def bytes_with_gradient(self) -> dict[str, int]:
        return self._by_tier(self.shape.bytes_with_gradient)

    def _by_tier(self, count: Callable[[int, int | None], int]) -> dict[str, int]:
        edges = ((self.device_start, None), (self.host_start, self.device_start), (0, self.host_start))
        return {tier: count(*edge) for tier, edge in zip(TIERS, edges, strict=True)}


@dataclass(frozen=True)
class TierBudget:
    """`capsule_ratio` caps the device's share of a span's state. The two sizes cap state and gradient together."""

    capsule_ratio: float | None = None
    capsule_bytes: int | None = None
    host_bytes: int = 0

    def assign_tiers(self, shape: StateShape) -> Placement:
        def first_page(fits: Callable[[int], bool], stop: int) -> int:
            return min(bisect_left(range(0, stop, shape.page_size), True, key=fits) * shape.page_size, stop)

        def fits_device(start: int) -> bool:
            ratio, most = self.capsule_ratio, self.capsule_bytes
            within_share = ratio is None or shape.state_bytes(start) <= ratio * shape.state_bytes()
            return within_share and (most is None or shape.bytes_with_gradient(start) <= most)

        def fits_host(start: int) -> bool:
            return shape.bytes_with_gradient(start, device_start) <= self.host_bytes

        device_start = first_page(fits_device, shape.tokens)
        return Placement(shape, first_page(fits_host, device_start) if self.host_bytes else device_start, device_start)

    def fits_on_device(self, size: int) -> bool:
        """Whether so many bytes would all stay on the device."""
        return self.capsule_ratio in (None, 1) and (self.capsule_bytes is None or size <= self.capsule_bytes)

    def remaining_after(self, *taken: dict[str, int]) -> Self:
        """What is left beside these, each of so many bytes in each tier."""
        device, host = (sum(each[tier] for each in taken) for tier in ("device", "host"))
        capsule_bytes = None if self.capsule_bytes is None else max(0, self.capsule_bytes - device)
        return replace(self, capsule_bytes=capsule_bytes, host_bytes=max(0, self.host_bytes - host))


def whole_chunks(page_size: int, chunk_size: int) -> int:
    return -(-page_size // chunk_size) * chunk_size


def pinnable_bytes(free_host_bytes: int, cpu_offload: bool) -> int:
    """Return how many bytes of host memory the host tier may pin.

    It is half of what is free, because pinned memory cannot be swapped out, and torch rounds each piece up to a power
    of two.
    """
    return free_host_bytes // 2 if cpu_offload else 0
