"""The division of a span's state among the tiers. The newest tokens get the fastest tier."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from longstraw.specs.arithmetic import round_up
from longstraw.specs.layers import WIDE_BYTES, LayerPlan

TIERS = ("device", "host", "disk")


@dataclass(frozen=True)
class StateShape:
    """All that decides the size of one span's state. Methods return one rank's share, in bytes."""

    plan: LayerPlan
    item_bytes: int  # the size of one element in the model's dtype
    tokens: int
    chunk_size: int
    page_size: int  # a whole number of chunks
    exact: bool  # the state has a gradient, so the recurrent state is kept at every chunk boundary
    cp_size: int = 1

    def state_bytes(self, start: int = 0, stop: int | None = None) -> int:
        """Return the bytes of the pages from position `start` to `stop`, and of their chunks' boundaries.

        With no `stop`, the span's last boundary counts too. It is always on the device.
        """
        end = self.tokens if stop is None else stop
        boundaries = 0
        if self.exact:
            boundaries = max(0, min(end, self.tokens - 1) // self.chunk_size - start // self.chunk_size)
        if stop is None:
            boundaries += 1
        return ((end - start) * self._page_bytes_per_token + boundaries * self._boundary_bytes) // self.cp_size

    def gradient_bytes(self, start: int = 0, stop: int | None = None) -> int:
        """Return the most bytes of gradient that the pages from `start` to `stop` have at one time.

        The sweep frees the gradient as it goes, so a sliding-window layer has it for only a few pages.
        """
        if not self.exact:
            return 0
        end = self.tokens if stop is None else stop
        total = 0
        for window, bytes_per_token in self._gradient_bytes_per_token.items():
            tokens = end - start
            if window:
                tokens = min(tokens, window + 2 * self.page_size)
            total += tokens * bytes_per_token
        return total // self.cp_size

    def bytes_with_gradient(self, start: int = 0, stop: int | None = None) -> int:
        """Return the sum of `state_bytes` and `gradient_bytes`."""
        return self.state_bytes(start, stop) + self.gradient_bytes(start, stop)

    @cached_property
    def _page_bytes_per_token(self) -> int:
        return self.plan.state_bytes_per_token(self.item_bytes)

    @cached_property
    def _boundary_bytes(self) -> int:
        return self.plan.boundary_bytes(self.item_bytes)

    @cached_property
    def _gradient_bytes_per_token(self) -> Counter[int | None]:
        """The bytes of one token's fp32 gradient, summed over the layers that have the same window."""
        by_window: Counter[int | None] = Counter()
        for layer in self.plan.layers:
            if layer.has_gradient:
                by_window[layer.window] += layer.paged_per_token * WIDE_BYTES
        return by_window


@dataclass(frozen=True)
class Placement:
    """The tier of each position in a span: disk before `host_start`, then the host, and the device from `device_start`.

    Its properties give bytes by tier.
    """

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

    def _by_tier(self, bytes_between: Callable[[int, int | None], int]) -> dict[str, int]:
        return {
            "device": bytes_between(self.device_start, None),
            "host": bytes_between(self.host_start, self.device_start),
            "disk": bytes_between(0, self.host_start),
        }


@dataclass(frozen=True)
class TierBudget:
    """How much state the device and the host may hold. The rest goes to disk. None means no limit."""

    capsule_ratio: float | None = None  # the most of a span's state that may be on the device
    capsule_bytes: int | None = None  # the limit on state and gradient together, on the device
    host_bytes: int = 0  # the limit on state and gradient together, in host memory

    def assign_tiers(self, shape: StateShape) -> Placement:
        """Give the device as many of the span's last pages as it may hold, and the host as many before those."""

        def first_page_start(fits_from: Callable[[int], bool], stop: int) -> int:
            page = bisect_left(range(0, stop, shape.page_size), True, key=fits_from)
            return min(page * shape.page_size, stop)

        def fits_device_from(start: int) -> bool:
            if self.capsule_ratio is not None and shape.state_bytes(start) > self.capsule_ratio * shape.state_bytes():
                return False
            return self.capsule_bytes is None or shape.bytes_with_gradient(start) <= self.capsule_bytes

        def fits_host_from(start: int) -> bool:
            return shape.bytes_with_gradient(start, device_start) <= self.host_bytes

        device_start = first_page_start(fits_device_from, shape.tokens)
        host_start = first_page_start(fits_host_from, device_start) if self.host_bytes else device_start
        return Placement(shape, host_start, device_start)

    def fits_on_device(self, size: int) -> bool:
        """Return whether `size` bytes of state would all stay on the device."""
        return self.capsule_ratio in (None, 1) and (self.capsule_bytes is None or size <= self.capsule_bytes)

    def remaining_after(self, *taken: dict[str, int]) -> Self:
        """Return the budget that is left beside some spans. Each argument is one span's bytes by tier."""
        capsule_bytes = self.capsule_bytes
        if capsule_bytes is not None:
            capsule_bytes = max(0, capsule_bytes - sum(span["device"] for span in taken))
        host_bytes = max(0, self.host_bytes - sum(span["host"] for span in taken))
        return replace(self, capsule_bytes=capsule_bytes, host_bytes=host_bytes)


def whole_chunks(page_size: int, chunk_size: int) -> int:
    """Round a page's size in tokens up to a whole number of chunks."""
    return round_up(page_size, chunk_size)


def pinnable_bytes(free_host_bytes: int, cpu_offload: bool) -> int:
    """Return how many bytes of host memory the host tier may pin.

    It is half of what is free, because pinned memory cannot be swapped out, and torch rounds each piece up to a power
    of two.
    """
    return free_host_bytes // 2 if cpu_offload else 0
