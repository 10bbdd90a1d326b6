"""The tier in pinned host memory, behind a GPU. Copies run in order on one side stream, beside the compute."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from longstraw.state.tiers.base import Fetch, RowIndex, Slab, Usage, add_to_rows

_MOST_PENDING = 4  # each holds a tensor on the device


def pinned(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return an empty tensor in pinned host memory."""
    try:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    except RuntimeError as error:  # CUDA's message would blame the GPU
        if "out of memory" in str(error):
            raise MemoryError("no more host memory can be pinned") from error
        raise


class HostTier:
    """Keeps slabs in pinned host memory, and owns the side stream on which they are copied."""

    name = "host"

    def __init__(self, device: torch.device, usage: Usage) -> None:
        self.device = device
        self.usage = usage
        self.stream = torch.cuda.Stream(device)
        self._pending: deque[torch.cuda.Event] = deque()

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool) -> Slab:
        tensor = pinned(shape, dtype)
        return _HostSlab(self, tensor.zero_() if zeroed else tensor)

    def close(self) -> None:
        self.stream.synchronize()

    def hand_over(self, tensor: Tensor) -> None:
        """Let the side stream use what the compute stream is making, and keep its memory from being reused."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        tensor.record_stream(self.stream)
        self.keep_pace(self.stream)

    def keep_pace(self, stream: torch.cuda.Stream) -> None:
        """Mark this point in `stream`, and wait if too many marks are pending.

        A tensor that two streams use is freed only once both are done with it, so Python must not run far ahead.
        """
        self._pending.append(stream.record_event())
        if len(self._pending) > _MOST_PENDING:
            self._pending.popleft().synchronize()


@dataclass(frozen=True, eq=False)
class _HostSlab:
    tier: HostTier
    tensor: Tensor

    def write(self, rows: slice, tensor: Tensor) -> None:
        tensor = tensor.contiguous()
        self.tier.hand_over(tensor)
        with torch.cuda.stream(self.tier.stream):
            self.tensor[rows].copy_(tensor, non_blocking=True)
        self.tier.usage.moved_bytes += tensor.nbytes

    def add(self, rows: RowIndex, tensor: Tensor) -> None:
        if not isinstance(rows, slice):  # the host adds a few scattered rows itself
            self.tier.stream.synchronize()
            add_to_rows(self.tensor, rows.cpu(), tensor.cpu())
            self.tier.usage.moved_bytes += tensor.nbytes
            return
        self.tier.hand_over(tensor)
        with torch.cuda.stream(self.tier.stream):
            total = self.tensor[rows].to(self.tier.device, non_blocking=True).add_(tensor)
            self.tensor[rows].copy_(total, non_blocking=True)
        self.tier.usage.moved_bytes += 2 * total.nbytes

    def read(self, rows: RowIndex) -> Fetch:
        if not isinstance(rows, slice):
            self.tier.stream.synchronize()
            rows = rows.cpu()
        with torch.cuda.stream(self.tier.stream):
            found = self.tensor[rows].to(self.tier.device, non_blocking=True)
            arrival = self.tier.stream.record_event()
        self.tier.usage.moved_bytes += found.nbytes

        def fetch() -> Tensor:
            compute = torch.cuda.current_stream(self.tier.device)
            compute.wait_event(arrival)
            found.record_stream(compute)
            self.tier.keep_pace(compute)
            return found

        return fetch

    def peek(self, rows: slice) -> Tensor:
        self.tier.stream.synchronize()
        return self.tensor[rows]
