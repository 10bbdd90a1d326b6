"""What the settings `debug` and `profile` turn on."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from longstraw.monitor.terminal import Terminal

_DEBUG_VARIABLES = {"CUDA_LAUNCH_BLOCKING": "1", "NCCL_DEBUG": "INFO", "TORCH_DISTRIBUTED_DEBUG": "DETAIL"}


@contextmanager
def debugging(warn: Callable[[str], None]) -> Iterator[None]:
    """Set the debugging variables of CUDA, NCCL and torch during the block. One that is set keeps its value."""
    if torch.cuda.is_initialized() and os.environ.get("CUDA_LAUNCH_BLOCKING") != "1":
        warn("debug cannot make CUDA synchronous, as it is in use already. Start Python with CUDA_LAUNCH_BLOCKING=1.")
    with ExitStack() as undo:
        for name in _DEBUG_VARIABLES.keys() - os.environ.keys():
            os.environ[name] = _DEBUG_VARIABLES[name]
            undo.callback(os.environ.pop, name, None)
        if dist.is_available():  # torch read its variable when it was imported
            undo.callback(dist.set_debug_level, dist.get_debug_level())
            dist.set_debug_level_from_env()
        yield


@contextmanager
def profiling(run: Path, step: int, terminal: Terminal) -> Iterator[None]:
    """Profile the block, and write its trace to the run's folder. A failure to write is only a warning."""
    activities = [ProfilerActivity.CPU]
    if terminal.device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
    with profile(activities=activities) as profiler:
        yield
    path = run / "profile" / f"step-{step:06d}.json"
    try:
        path.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(path))
        terminal.say(f"wrote the trace of step {step} to {path}")
    except (OSError, RuntimeError) as error:
        terminal.warn(f"The trace of step {step} was not written: {error}")
