"""How much memory this process holds, and how much more it can have."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil
import torch

from longstraw.compat.pinned_memory import empty_pinned_cache

HOST = torch.device("cpu")

_MEMBERSHIP, _CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controllers that a line of membership lists, which is none in version 2: the folder, the files of the limit
# and of the usage, and the prefix of the lines for the file cache.
_GROUP_FILES = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def used_bytes(device: torch.device) -> int:
    """On a GPU, what tensors take; on a CPU, resident memory."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def peak_bytes(device: torch.device) -> int:
    """The most that `used_bytes` has been."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # getrusage would count the peak of the process that started this one
        for line in Path("/proc/self/status").read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_bytes(device: torch.device) -> int:
    """On the host, within the limits of a container or a Slurm job."""
    if device.type != "cuda":
        return min([psutil.virtual_memory().available, *_free_in_control_groups()])
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def trim() -> None:
    """Give back the freed memory that glibc keeps resident. Using it again costs page faults."""
    with suppress(AttributeError, OSError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def release(device: torch.device) -> None:
    """Give back all that a failed step left."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        empty_pinned_cache()
    trim()


def _free_in_control_groups() -> Iterator[int]:
    """Under each limit from this process's group up. The file cache counts as free, since it gives way."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if files := _GROUP_FILES.get("memory" if "memory" in controllers.split(",") else controllers):
            top, limit, usage, prefix = files
            own = PurePosixPath(path.lstrip("/"))
            for folder in (_CONTROL_GROUPS / top / group for group in (own, *own.parents)):
                with suppress(OSError, ValueError, KeyError):  # not mounted here, or its limit is "max"
                    free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    yield max(0, free + int(counts[f"{prefix}active_file"]) + int(counts[f"{prefix}inactive_file"]))
