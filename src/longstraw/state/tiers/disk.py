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
from contextlib import AbstractContextManager, contextmanager
from io import FileIO
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from longstraw.errors import UserError
from longstraw.state.tiers.base import Fetch, RowIndex, Slab, Usage
from longstraw.state.tiers.host import pinned

_MOST_QUEUED_WRITES = 4  # each holds its tensor
_ALIGNMENT = 8  # bytes, so that a mapped slab of any dtype is aligned


def open_scratch_file(folder: Path, needed_bytes: int) -> FileIO:
    """Open a nameless file in `folder`. Raise `UserError` unless the folder has space for `needed_bytes`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(folder).free
        if free < needed_bytes:
            raise OSError(f"only {free:,} are free")
        # It has no buffer, since one would go stale when the file is changed through a mapping.
        return tempfile.TemporaryFile(buffering=0, dir=folder, prefix="longstraw-")
    except (FileExistsError, NotADirectoryError):
        raise _failure(folder, needed_bytes, OSError("it is not a folder")) from None
    except OSError as error:
        raise _failure(folder, needed_bytes, error) from None


class DiskTier:
    """Keeps slabs in one scratch file, and owns the thread that reads and writes it."""

    name = "disk"

    def __init__(self, device: torch.device, usage: Usage, folder: Path, needed_bytes: int) -> None:
        self.device = device
        self.usage = usage
        self._folder = folder
        self._needed_bytes = needed_bytes
        self.file = open_scratch_file(folder, needed_bytes)
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="longstraw-disk")
        self._writes: deque[Future[None]] = deque()
        self._error: Exception | None = None
        self._end = 0  # where the allocated part of the file ends
        self._vacant: dict[int, list[int]] = defaultdict(list)  # the offsets of freed slabs, by their size

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool) -> Slab:
        size = math.prod(shape) * dtype.itemsize
        if not self._vacant[size]:
            self._vacant[size].append(self._end)
            self._end += math.ceil(size / _ALIGNMENT) * _ALIGNMENT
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
        """Queue `job` on the disk's thread, and wait if too many writes are queued."""
        self._writes.append(self._worker.submit(self._run, job))
        while len(self._writes) > _MOST_QUEUED_WRITES:
            self._writes.popleft().result()

    def read_later(self, job: Callable[[], None]) -> Future[None]:
        """Queue `job` on the disk's thread, behind all earlier writes."""
        return self._worker.submit(self._run, job)

    def write_bytes(self, offset: int, array: np.ndarray) -> None:
        self._transfer("write", self.file.write, offset, array)

    def read_bytes(self, offset: int, array: np.ndarray) -> None:
        self._transfer("read", self.file.readinto, offset, array)

    @contextmanager
    def mapping(self, offset: int, size: int) -> Iterator[memoryview]:
        """Map a part of the file, for access to scattered rows. Only the bytes that are touched are read."""
        lead = offset % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(self.file.fileno(), lead + size, offset=offset - lead)
        with mapped, memoryview(mapped) as whole, whole[lead:] as part:
            yield part

    def _transfer(self, name: str, move: Callable[[memoryview], int | None], offset: int, array: np.ndarray) -> None:
        """Call `move`, which may move fewer bytes than it is given, until all of `array` is read or written."""
        self.file.seek(offset)
        rest = array.data.cast("B")
        while rest:
            count = move(rest)
            if not count:
                raise OSError(f"a {name} gave {array.nbytes - len(rest):,} of {array.nbytes:,} bytes")
            rest = rest[count:]

    def _run(self, job: Callable[[], None]) -> None:
        """Run `job`. After one failure every job fails, so nothing is ever read from a write that was lost."""
        try:
            if self._error is None:
                return job()
        except Exception as error:
            self._error = error
        if isinstance(self._error, MemoryError):
            raise self._error
        raise _failure(self._folder, self._needed_bytes, self._error) from self._error


class _DiskSlab:
    """A slab in the scratch file. A run of rows is read or written whole, and scattered rows through a mapping."""

    def __init__(self, tier: DiskTier, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._tier = tier
        self._offset = offset
        self._shape = shape
        self._dtype = dtype
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def write(self, rows: slice, tensor: Tensor) -> None:
        array = _bytes_of(self._to_host(tensor))
        self._tier.write_later(lambda: self._tier.write_bytes(self._file_offset(rows), array))

    def add(self, rows: RowIndex, tensor: Tensor) -> None:
        values = self._to_host(tensor).flatten(1).numpy()  # sums are kept in types that numpy has
        indices = _for_numpy(rows)
        self._tier.usage.moved_bytes += values.nbytes  # the sum so far is read, too

        def job() -> None:
            if isinstance(indices, slice):
                total = np.empty_like(values)
                self._tier.read_bytes(self._file_offset(indices), total)
                self._tier.write_bytes(self._file_offset(indices), np.add(total, values, out=total))
            else:
                with self._mapping(indices) as mapped:
                    np.frombuffer(mapped, values.dtype).reshape(-1, values.shape[1])[indices] += values

        self._tier.write_later(job)

    def read(self, rows: RowIndex) -> Fetch:
        indices = _for_numpy(rows)
        count = len(self._row_range(indices)) if isinstance(indices, slice) else len(indices)
        shape = (count, *self._shape[1:])
        if self._tier.device.type == "cuda":
            found = pinned(shape, self._dtype)
        else:
            found = torch.empty(shape, dtype=self._dtype, device="cpu")
        array = _bytes_of(found)

        def job() -> None:
            if isinstance(indices, slice):
                self._tier.read_bytes(self._file_offset(indices), array)
            else:
                with self._mapping(indices) as mapped:
                    array[:] = np.frombuffer(mapped, np.uint8).reshape(-1, self._row_bytes)[indices]

        arrival = self._tier.read_later(job)
        self._tier.usage.moved_bytes += found.nbytes

        def fetch() -> Tensor:
            arrival.result()
            return found.to(self._tier.device, non_blocking=True)

        return fetch

    def peek(self, rows: slice) -> Tensor:
        found = torch.empty((len(self._row_range(rows)), *self._shape[1:]), dtype=self._dtype, device="cpu")
        array = _bytes_of(found)
        self._tier.read_later(lambda: self._tier.read_bytes(self._file_offset(rows), array)).result()
        return found

    def _row_range(self, rows: slice) -> range:
        return range(self._shape[0])[rows]

    def _file_offset(self, rows: slice) -> int:
        return self._offset + self._row_range(rows).start * self._row_bytes

    def _mapping(self, indices: np.ndarray) -> AbstractContextManager[memoryview]:
        """Map the slab from its first row to the last of `indices`."""
        return self._tier.mapping(self._offset, (int(indices.max()) + 1) * self._row_bytes)

    def _to_host(self, tensor: Tensor) -> Tensor:
        self._tier.usage.moved_bytes += tensor.numel() * self._dtype.itemsize
        return tensor.detach().to("cpu", self._dtype, copy=True, memory_format=torch.contiguous_format)


def _for_numpy(rows: RowIndex) -> slice | np.ndarray:
    return rows if isinstance(rows, slice) else rows.cpu().numpy()


def _bytes_of(tensor: Tensor) -> np.ndarray:
    """Return a `[rows, bytes]` view of a contiguous tensor."""
    return tensor.view(-1).view(torch.uint8).view(len(tensor), -1).numpy()


def _failure(folder: Path, needed_bytes: int, error: Exception) -> UserError:
    reason = getattr(error, "strerror", None) or error
    return UserError(
        f"Cannot keep the prompt's state in {folder}, which needs {needed_bytes:,} bytes: "
        f"{reason}. Fix that, or set offload_dir to another folder."
    )
