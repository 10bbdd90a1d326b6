"""Choosing the compute device and its type, and recognising that its memory has run out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from longstraw.errors import UserError
from longstraw.plan.machines import PRESETS

_CPU_BF16_UNITS = ("avx512_bf16", "amx_bf16", "bf16")
# torch has a class for running out of memory only in its own allocator on a GPU.
_HOST_ALLOCATION_ERRORS = ("DefaultCPUAllocator", "std::bad_alloc")
_GPU_ALLOCATION_ERRORS = ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
_CACHED_KERNELS = 64  # the shapes of one pass; more gave no speed


def choose_device(setting: str) -> torch.device:
    """Return the device that the setting `device` names. `auto` is the current GPU, if there is one."""
    if setting in PRESETS:
        raise UserError(f"device {PRESETS[setting].name} is for `longstraw plan`. To compute, use auto, cpu or cuda.")
    if setting == "cuda" and not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA"
        raise UserError(f"device is cuda, but {cause}. Use --device cpu, or mend the installation.")
    if setting == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def choose_dtype(setting: str, device: torch.device) -> torch.dtype:
    """Return the type that the setting `dtype` names.

    `auto` is a 16-bit type only where the hardware computes in it, since emulating one is many times slower.
    """
    if setting != "auto":
        return getattr(torch, setting)
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major >= 8:
            return torch.bfloat16
        return torch.float16 if major == 7 else torch.float32
    capabilities = torch.cpu.get_capabilities()
    return torch.bfloat16 if any(capabilities.get(unit) for unit in _CPU_BF16_UNITS) else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    """Return the type's name as the settings spell it, such as `bfloat16`."""
    return str(dtype).removeprefix("torch.")


def device_name(device: torch.device) -> str:
    """Return the GPU's name, or the CPU's with the number of threads in use."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities().get('cpu_name') or 'CPU'}, {torch.get_num_threads()} threads"


def bound_kernel_caches() -> None:
    """Limit oneDNN's kernel caches, which by default keep half a MiB for each of 1,024 shapes of 16-bit matrices.

    oneDNN and its wrapper in torch read these variables once, at their first use.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_CACHED_KERNELS))


def is_out_of_host_memory(error: BaseException) -> bool:
    """Return whether the error is a failed allocation in host memory."""
    return isinstance(error, MemoryError) or _mentions(error, _HOST_ALLOCATION_ERRORS)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error is a failed allocation, on the host or on a GPU."""
    on_gpu = isinstance(error, torch.OutOfMemoryError) or _mentions(error, _GPU_ALLOCATION_ERRORS)
    return on_gpu or is_out_of_host_memory(error)


def _mentions(error: BaseException, phrases: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    """Turn running out of memory into a `UserError` that suggests the `remedy`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        detail = next(iter(str(error).splitlines()), type(error).__name__)
        raise UserError(f"The device ran out of memory. {remedy} ({detail})") from error
