"""Measures how much memory this process holds and how much more it can have, and returns what it has freed."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil
import torch

from longstraw.compat.pinned_memory import empty_pinned_cache

HOST = torch.device("cpu")

_MEMBERSHIP = Path("/proc/self/cgroup")
_CONTROL_GROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class _CgroupFiles:
    """The names under which one version of Linux's control groups reports a group's memory."""

    mount: str  # under `_CONTROL_GROUPS`
    limit: str
    usage: str
    stat_prefix: str  # the prefix of the file cache's lines in memory.stat


_CGROUP_V1 = _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2 = _CgroupFiles("", "memory.max", "memory.current", "")


def used_bytes(device: torch.device) -> int:
    """Return the memory that tensors take on a GPU, or this process's resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return psutil.Process().memory_info().rss


def peak_bytes(device: torch.device) -> int:
    """Return the most that `used_bytes` has been."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # getrusage would count the peak of the process that started this one
        for line in Path("/proc/self/status").read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    import resource

    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def free_bytes(device: torch.device) -> int:
    """Return how much more can be allocated. On the host, the limit of a container or a Slurm job counts too."""
    if device.type != "cuda":
        return min([psutil.virtual_memory().available, *_free_in_control_groups()])
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def trim() -> None:
    """Give back the freed memory that glibc keeps resident. Using it again costs page faults."""
    with suppress(AttributeError, OSError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def release(device: torch.device) -> None:
    """Collect garbage and empty the allocators' caches, as is needed after a failed step."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        empty_pinned_cache()
    trim()


def _free_in_control_groups() -> Iterator[int]:
    """Yield the bytes that are free in this process's control group, and in each group above it that has a limit."""
    if not _MEMBERSHIP.exists():
        return
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            files = _CGROUP_V1
        elif not controllers:  # version 2 lists none
            files = _CGROUP_V2
        else:
            continue
        own_group = PurePosixPath(path.lstrip("/"))
        for group in (own_group, *own_group.parents):
            with suppress(OSError, ValueError, KeyError):  # it is not mounted here, or its limit is "max"
                yield _free_in_group(_CONTROL_GROUPS / files.mount / group, files)


def _free_in_group(folder: Path, files: _CgroupFiles) -> int:
    """Return the bytes left under one group's limit. The file cache counts as free, since the kernel evicts it."""
    limit = int((folder / files.limit).read_text())
    usage = int((folder / files.usage).read_text())
    stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    file_cache = int(stats[f"{files.stat_prefix}active_file"]) + int(stats[f"{files.stat_prefix}inactive_file"])
    return max(0, limit - usage + file_cache)
