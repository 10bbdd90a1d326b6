"""The interface of a tier, the count of what the tiers hold, and the simplest tier: the compute device."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

RowIndex = slice | Tensor  # along the first axis; a tensor holds distinct indices
Fetch = Callable[[], Tensor]  # waits for a read that is under way


@dataclass
class Usage:
    """Counts the bytes that prompts' state and its gradient take in each tier, and the bytes that are moved."""

    peak_bytes: Counter[str] = field(default_factory=Counter)  # keyed by tier
    moved_bytes: int = 0  # the bytes moved to and from the device
    _held: Counter[str] = field(default_factory=Counter, repr=False)
    _given_back: deque[tuple[str, int]] = field(default_factory=deque, repr=False)  # not yet taken off `_held`

    @property
    def held_bytes(self) -> Counter[str]:
        """Return what each tier holds now."""
        while self._given_back:
            tier, size = self._given_back.popleft()
            self._held[tier] -= size
        return self._held

    def restart(self) -> None:
        """Count the peaks and the moved bytes from now on."""
        self.peak_bytes = self.held_bytes.copy()
        self.moved_bytes = 0

    def take(self, tier: str, size: int) -> None:
        """Count an allocation of `size` bytes."""
        self.held_bytes[tier] += size
        self.peak_bytes[tier] = max(self.peak_bytes[tier], self._held[tier])

    def give_back(self, tier: str, size: int) -> None:
        """Count `size` bytes as freed. Any thread may call this, so it only queues them for `held_bytes`."""
        self._given_back.append((tier, size))


class Slab(Protocol):
    """A slab is one stored tensor. Operations take effect in the order they are called, maybe after they return.

    Every tensor that is given or read is on the compute device.
    """

    def write(self, rows: slice, tensor: Tensor) -> None: ...

    def add(self, rows: RowIndex, tensor: Tensor) -> None: ...

    def read(self, rows: RowIndex) -> Fetch:
        """Start reading `rows`, and return the function that waits for them."""
        ...

    def peek(self, rows: slice) -> Tensor:
        """Return `rows` for a snapshot, on the device or on the host. Any thread may call this."""
        ...


class Tier(Protocol):
    """A tier is one kind of memory in which slabs are allocated."""

    name: str

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool) -> Slab:
        """Return a new slab. Its memory is freed when nothing refers to it."""
        ...

    def close(self) -> None: ...


class DeviceTier:
    """Keeps slabs as plain tensors on the compute device, so that a read of a run of rows is a view."""

    name = "device"

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool) -> "DeviceSlab":
        # A page's first two axes are tokens and heads, and kernels are fastest with each head's tokens together.
        heads_first = (shape[1], shape[0], *shape[2:])
        create = torch.zeros if zeroed else torch.empty
        tensor = create(heads_first, dtype=dtype, device=self._device)
        return DeviceSlab(tensor.transpose(0, 1))

    def close(self) -> None:
        """Do nothing, since the slabs are plain tensors."""


def add_to_rows(total: Tensor, rows: RowIndex, tensor: Tensor) -> None:
    """Add `tensor` to those `rows` of `total`, in place."""
    if isinstance(rows, slice):
        total[rows].add_(tensor)
    else:
        total.index_add_(0, rows, tensor.to(total.dtype))


@dataclass(frozen=True, eq=False)
class DeviceSlab:
    """A slab that is a plain tensor, or a run of another one's rows."""

    tensor: Tensor

    def write(self, rows: slice, tensor: Tensor) -> None:
        self.tensor[rows] = tensor

    def add(self, rows: RowIndex, tensor: Tensor) -> None:
        add_to_rows(self.tensor, rows, tensor)

    def read(self, rows: RowIndex) -> Fetch:
        found = self.tensor[rows]
        return lambda: found

    def peek(self, rows: slice) -> Tensor:
        return self.tensor[rows]
