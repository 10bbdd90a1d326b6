"""Dividing a prompt's state among the tiers. The newest tokens get the fastest one."""

from dataclasses import dataclass

from longstraw.plan.layers import LayerPlan

_GRADIENT_BYTES = 4


@dataclass(frozen=True)
class StateShape:
    """What decides the size of one prompt's state."""

    plan: LayerPlan
    item_bytes: int
    tokens: int
    chunk_size: int
    page_size: int  # a whole number of chunks
    exact: bool

    def state_bytes(self, since: int = 0) -> int:
        """The pages from the one at position `since`, and their chunks' boundaries. The last boundary always counts."""
        tokens = max(0, self.tokens - since)
        boundaries = max(1, -(-tokens // self.chunk_size)) if self.exact else 1
        return tokens * self.plan.state_bytes_per_token(self.item_bytes) + boundaries * self._boundary_bytes

    def bytes_with_gradient(self, since: int = 0) -> int:
        gradient = max(0, self.tokens - since) * self.plan.state_bytes_per_token(_GRADIENT_BYTES) if self.exact else 0
        return self.state_bytes(since) + gradient

    @property
    def _boundary_bytes(self) -> int:
        return self.plan.boundary_bytes(self.item_bytes)


@dataclass(frozen=True)
class Placement:
    """Positions at which tiers begin. What lies before the host's is on disk."""

    host_start: int
    device_start: int
    disk_bytes: int  # with the gradient


def whole_chunks(page_size: int, chunk_size: int) -> int:
    return -(-page_size // chunk_size) * chunk_size


def place(shape: StateShape, capsule_ratio: float | None, capsule_bytes: int | None, host_bytes: int) -> Placement:
    """`capsule_ratio` caps the device's share of the state. The two sizes cap state and gradient together."""
    starts = range(0, shape.tokens, shape.page_size)

    def fits_device(start: int) -> bool:
        within_share = capsule_ratio is None or shape.state_bytes(start) <= capsule_ratio * shape.state_bytes()
        return within_share and (capsule_bytes is None or shape.bytes_with_gradient(start) <= capsule_bytes)

    device_start = next(filter(fits_device, starts), shape.tokens)
    in_memory = shape.bytes_with_gradient(device_start) + host_bytes
    host_start = next((start for start in starts if shape.bytes_with_gradient(start) <= in_memory), device_start)
    host_start = min(host_start, device_start) if host_bytes else device_start
    return Placement(host_start, device_start, shape.bytes_with_gradient() - shape.bytes_with_gradient(host_start))
