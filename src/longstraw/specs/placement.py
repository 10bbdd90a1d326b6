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
    keeps_gradient: bool  # then the recurrent state is kept at every chunk boundary too
    cp_size: int = 1

    def state_bytes(self, start: int = 0, stop: int | None = None) -> int:
        """Return the bytes of the pages from position `start` to `stop`, and of their chunks' boundaries.

        With no `stop`, the span's last boundary counts too. It is always on the device.
        """
        end = self.tokens if stop is None else stop
        boundaries = 0
        if self.keeps_gradient:
            boundaries = max(0, min(end, self.tokens - 1) // self.chunk_size - start // self.chunk_size)
        if stop is None:
            boundaries += 1
        return ((end - start) * self._page_bytes_per_token + boundaries * self._boundary_bytes) // self.cp_size

    def gradient_bytes(self, start: int = 0, stop: int | None = None) -> int:
        """Return the most bytes of gradient that the pages from `start` to `stop` have at one time.

        The sweep frees the gradient as it goes, so a sliding-window layer has it for only a few pages.
        """
        if not self.keeps_gradient:
            return 0
        end = self.tokens if stop is None else stop
        total = 0
        for window, bytes_per_token in self._gradient_bytes_per_token.items():
            tokens = end - start
            if window:
                tokens = min(tokens, window + 2 * self.page_size)
            total += tokens * bytes_per_token
        return total // self.cp_size

    def page_bytes(self, start: int, stop: int) -> int:
        """Return the bytes of the pages alone from `start` to `stop`."""
        return (stop - start) * self._page_bytes_per_token // self.cp_size

    def attention_bytes(self, start: int = 0, stop: int | None = None) -> int:
        """Return the bytes of the results of attention for the tokens from `start` to `stop`."""
        end = self.tokens if stop is None else stop
        return (end - start) * self.plan.attention_bytes_per_token(self.item_bytes, self.cp_size) // self.cp_size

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
        for layer, count in self.plan.alike.items():
            if layer.has_gradient:
                by_window[layer.window] += count * layer.paged_per_token * WIDE_BYTES
        return by_window


BytesBetween = Callable[[int, int | None], int]  # from one position in a span to another, or to its end


@dataclass(frozen=True)
class Placement:
    """The tiers of one kind of a span's data: disk before `host_start`, then host, and device from `device_start`."""

    shape: StateShape
    host_start: int
    device_start: int
    tier_bytes: dict[str, int]

    def tier_of(self, offset: int) -> str:
        """Return the tier of the token that lies `offset` into the span."""
        if offset >= self.device_start:
            return "device"
        return "host" if offset >= self.host_start else "disk"

    def first_borrowed(self, spare_bytes: int) -> int:
        """Return from where on the offloaded pages fit in `spare_bytes` of the device, taking the newest first."""

        def fits_from(start: int) -> bool:
            return self.shape.page_bytes(start, self.device_start) <= spare_bytes

        return _first_page_start(self.shape, fits_from, self.device_start)


@dataclass(frozen=True)
class TierBudget:
    """How much the device and the host may hold. The rest goes to disk. None means no limit.

    Each method gives the device as many of the span's last pages as it may hold, and the host as many before those.
    """

    capsule_ratio: float | None = None  # the most of a span's state that may be on the device
    capsule_bytes: int | None = None  # the limit on the device
    host_bytes: int = 0  # the limit in host memory

    def place_state(self, shape: StateShape) -> Placement:
        return self._place(shape, shape.state_bytes, self._first_within_ratio(shape, shape.state_bytes))

    def place_gradient(self, state: Placement) -> Placement:
        """Place the gradient in what the state has left. It is on the device only where its pages are."""
        first_on_device = state.device_start if state.shape.keeps_gradient else 0
        return self._place(state.shape, state.shape.gradient_bytes, first_on_device)

    def place_attention(self, shape: StateShape) -> Placement:
        return self._place(shape, shape.attention_bytes, self._first_within_ratio(shape, shape.attention_bytes))

    def fits_on_device(self, size: int) -> bool:
        """Return whether `size` bytes of state would all stay on the device."""
        return self.capsule_ratio in (None, 1) and (self.capsule_bytes is None or size <= self.capsule_bytes)

    def remaining_after(self, *placements: Placement | None) -> Self:
        """Return the budget that is left beside these."""
        taken = tier_bytes(*placements)
        capsule_bytes = self.capsule_bytes
        if capsule_bytes is not None:
            capsule_bytes = max(0, capsule_bytes - taken["device"])
        host_bytes = max(0, self.host_bytes - taken["host"])
        return replace(self, capsule_bytes=capsule_bytes, host_bytes=host_bytes)

    def _first_within_ratio(self, shape: StateShape, bytes_between: BytesBetween) -> int:
        if self.capsule_ratio is None:
            return 0
        most_bytes = self.capsule_ratio * bytes_between(0, None)
        return _first_page_start(shape, lambda start: bytes_between(start, None) <= most_bytes, shape.tokens)

    def _place(self, shape: StateShape, bytes_between: BytesBetween, first_on_device: int) -> Placement:
        def fits_device_from(start: int) -> bool:
            is_within_bytes = self.capsule_bytes is None or bytes_between(start, None) <= self.capsule_bytes
            return start >= first_on_device and is_within_bytes

        def fits_host_from(start: int) -> bool:
            return bytes_between(start, device_start) <= self.host_bytes

        device_start = _first_page_start(shape, fits_device_from, shape.tokens)
        host_start = _first_page_start(shape, fits_host_from, device_start) if self.host_bytes else device_start
        by_tier = {
            "device": bytes_between(device_start, None),
            "host": bytes_between(host_start, device_start),
            "disk": bytes_between(0, host_start),
        }
        return Placement(shape, host_start, device_start, by_tier)


def tier_bytes(*placements: Placement | None) -> dict[str, int]:
    """Return the sum of these placements' bytes in each tier."""
    return {tier: sum(placement.tier_bytes[tier] for placement in placements if placement) for tier in TIERS}


def _first_page_start(shape: StateShape, fits_from: Callable[[int], bool], stop: int) -> int:
    """Return the first start of a page from which all fits up to `stop`, or `stop` if there is none."""
    if stop == 0 or fits_from(0):
        return 0
    page = bisect_left(range(0, stop, shape.page_size), True, key=fits_from)
    return min(page * shape.page_size, stop)


def whole_chunks(page_size: int, chunk_size: int) -> int:
    """Round a page's size in tokens up to a whole number of chunks."""
    return round_up(page_size, chunk_size)


def pinnable_bytes(free_host_bytes: int, cpu_offload: bool) -> int:
    """Return how many bytes of host memory the host tier may pin.

    It is half of what is free, because pinned memory cannot be swapped out, and torch rounds each piece up to a power
    of two.
    """
    return free_host_bytes // 2 if cpu_offload else 0
