"""The tier on disk: one file with no name, which the system removes however the process ends.

One thread does all reads and writes, in order, beside the compute. The file is not kept mapped, since mapped
pages count as resident memory.
"""

import math
import mmap
import shutil
import tempfile
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstraw.errors import UserError
from longstraw.state.tiers.base import Fetch, Rows, Slab, Usage
from longstraw.state.tiers.host import pinned

_MOST_QUEUED_WRITES = 4  # each holds its tensor


def open_scratch_file(folder: Path, needed_bytes: int) -> FileIO:
    """Raises unless `folder` takes a file of that size."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(folder).free) < needed_bytes:
            raise OSError(f"only {free:,} are free")
        # With no buffer, which would go stale when the file is changed through a mapping.
        return tempfile.TemporaryFile(buffering=0, dir=folder, prefix="longstraw-")
    except (FileExistsError, NotADirectoryError):
        raise _failure(folder, needed_bytes, OSError("it is not a folder")) from None
    except OSError as error:
        raise _failure(folder, needed_bytes, error) from None


class DiskTier:
    name = "disk"

    def __init__(self, device: torch.device, usage: Usage, folder: Path, needed_bytes: int) -> None:
        self.device, self.usage = device, usage
        self._folder, self._needed_bytes = folder, needed_bytes
        self.file = open_scratch_file(folder, needed_bytes)
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="longstraw-disk")
        self._writes: deque[Future[None]] = deque()
        self._error: Exception | None = None
        self._end = 0
        self._vacant: dict[int, list[int]] = defaultdict(list)  # offsets, by size

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool) -> Slab:
        size = math.prod(shape) * dtype.itemsize
        if not self._vacant[size]:
            self._vacant[size].append(self._end)
            self._end += -(-size // 8) * 8
        offset = self._vacant[size].pop()
        slab = _DiskSlab(self, offset, shape, dtype)
        weakref.finalize(slab, self._vacant[size].append, offset).atexit = False
        if zeroed:
            self.write_later(lambda: self.write_bytes(offset, np.zeros(size, np.uint8)))
        return slab

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        self.file.close()

    def write_later(self, job: Callable[[], None]) -> None:
        self._writes.append(self._worker.submit(self._run, job))
        while len(self._writes) > _MOST_QUEUED_WRITES:
            self._writes.popleft().result()

    def read_later(self, job: Callable[[], None]) -> Future[None]:
        return self._worker.submit(self._run, job)

    def write_bytes(self, offset: int, array: np.ndarray) -> None:
        self._transfer("write", self.file.write, offset, array)

    def read_bytes(self, offset: int, array: np.ndarray) -> None:
        self._transfer("read", self.file.readinto, offset, array)

    @contextmanager
    def mapping(self, offset: int, size: int) -> Iterator[memoryview]:
        """For a few rows of many: only the parts that are touched are read."""
        lead = offset % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(self.file.fileno(), lead + size, offset=offset - lead)
        with mapped, memoryview(mapped) as whole, whole[lead:] as part:
            yield part

    def _transfer(self, name: str, move: Callable[[memoryview], int | None], offset: int, array: np.ndarray) -> None:
        self.file.seek(offset)
        rest = array.data.cast("B")
        while rest:
            if not (count := move(rest)):
                raise OSError(f"a {name} gave {array.nbytes - len(rest):,} of {array.nbytes:,} bytes")
            rest = rest[count:]

    def _run(self, job: Callable[[], None]) -> None:
        """After one failure every job fails, so nothing is ever read from a write that was lost."""
        try:
            if self._error is None:
                return job()
        except Exception as error:
            self._error = error
        if isinstance(self._error, MemoryError):
            raise self._error
        raise _failure(self._folder, self._needed_bytes, self._error) from self._error


class _DiskSlab:
    def __init__(self, tier: DiskTier, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._tier, self._offset, self._shape, self._dtype = tier, offset, shape, dtype
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def write(self, rows: slice, tensor: Tensor) -> None:
        array = _bytes_of(self._to_host(tensor))
        self._tier.write_later(lambda: self._tier.write_bytes(self._place(rows), array))

    def add(self, rows: Rows, tensor: Tensor) -> None:
        values = self._to_host(tensor).flatten(1).numpy()  # sums are kept in types that numpy has
        indices = rows if isinstance(rows, slice) else rows.cpu().numpy()

        def job() -> None:
            if isinstance(indices, slice):
                total = np.empty_like(values)
                self._tier.read_bytes(self._place(indices), total)
                self._tier.write_bytes(self._place(indices), np.add(total, values, out=total))
            else:
                with self._mapping(indices) as mapped:
                    np.frombuffer(mapped, values.dtype).reshape(-1, values.shape[1])[indices] += values

        self._tier.write_later(job)

    def read(self, rows: Rows) -> Fetch:
        indices = rows if isinstance(rows, slice) else rows.cpu().numpy()
        count = len(range(self._shape[0])[indices] if isinstance(indices, slice) else indices)
        shape, on_gpu = (count, *self._shape[1:]), self._tier.device.type == "cuda"
        found = pinned(shape, self._dtype) if on_gpu else torch.empty(shape, dtype=self._dtype, device="cpu")
        array = _bytes_of(found)

        def job() -> None:
            if isinstance(indices, slice):
                self._tier.read_bytes(self._place(indices), array)
            else:
                with self._mapping(indices) as mapped:
                    array[:] = np.frombuffer(mapped, np.uint8).reshape(-1, self._row_bytes)[indices]

        arrival = self._tier.read_later(job)
        self._tier.usage.moved_bytes += found.nbytes

        def fetch() -> Tensor:
            arrival.result()
            return found.to(self._tier.device, non_blocking=True)

        return fetch

    def _place(self, rows: slice) -> int:
        return self._offset + range(self._shape[0])[rows].start * self._row_bytes

    def _mapping(self, indices: np.ndarray) -> Any:
        return self._tier.mapping(self._offset, (int(indices.max()) + 1) * self._row_bytes)

    def _to_host(self, tensor: Tensor) -> Tensor:
        self._tier.usage.moved_bytes += tensor.numel() * self._dtype.itemsize
        return tensor.detach().to("cpu", self._dtype, copy=True, memory_format=torch.contiguous_format)


def _bytes_of(tensor: Tensor) -> np.ndarray:
    """`[rows, bytes]`, sharing the memory of a contiguous tensor."""
    return tensor.view(-1).view(torch.uint8).view(len(tensor), -1).numpy()


def _failure(folder: Path, needed_bytes: int, error: Exception) -> UserError:
    return UserError(
        f"Cannot keep the prompt's state in {folder}, which needs {needed_bytes:,} bytes: "
        f"{getattr(error, 'strerror', None) or error}. Mend that, or set offload_dir to another folder."
    )
