"""How the ranks on one machine divide its GPUs and cores."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from longstraw.config.views import ParallelSettings
from longstraw.errors import UserError
from longstraw.records.launcher import Launcher


def require_devices(settings: ParallelSettings) -> None:
    """Raise if this machine has too few GPUs for the ranks that would run on it."""
    if settings.device == "cpu":
        return
    launcher = Launcher.find()
    gpus = torch.cuda.device_count()
    needed = settings.num_gpus
    if launcher and launcher.ranks > 1:
        if not gpus:  # a launcher's ranks then run on the CPU
            return
        needed = launcher.local_rank + 1
    if needed > max(gpus, 1):
        available = "1 GPU" if gpus == 1 else f"{gpus or 'no'} GPUs"
        raise UserError(
            f"num_gpus is {settings.num_gpus}, but this machine has {available}. "
            "Ask for fewer, or set device to cpu for ranks that are CPU processes."
        )


def local_ranks(settings: ParallelSettings) -> int:
    """Return how many ranks share this machine's memory."""
    launcher = Launcher.find()
    if launcher and launcher.ranks > 1:
        return launcher.local_ranks
    if settings.device != "cpu" and torch.cuda.device_count():
        return min(settings.num_gpus, torch.cuda.device_count())
    return settings.num_gpus


@contextmanager
def sharing_cores(ranks: int) -> Iterator[None]:
    """Limit torch to one rank's part of the threads. If OMP_NUM_THREADS is set, it counts one rank's already."""
    if ranks <= 1 or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(max(1, threads // ranks))
        yield
    finally:
        torch.set_num_threads(threads)
