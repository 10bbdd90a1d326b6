"""The compute device: which one, in what type, and how it says that its memory has run out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from longstraw.errors import UserError
from longstraw.plan.machines import PRESETS

_CPU_BF16_UNITS = ("avx512_bf16", "amx_bf16", "bf16")
# torch has a class for running out of memory only in its own allocator on a GPU.
_WORDS_OF_THE_HOST = ("DefaultCPUAllocator", "std::bad_alloc")
_WORDS_OF_GPU_LIBRARIES = ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
_CACHED_KERNELS = 64  # the shapes of one pass; more gave no speed


def choose_device(setting: str) -> torch.device:
    if setting in PRESETS:
        raise UserError(f"device {PRESETS[setting].name} is for `longstraw plan`. To compute, use auto, cpu or cuda.")
    if setting == "cuda" and not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA"
        raise UserError(f"device is cuda, but {cause}. Use --device cpu, or mend the installation.")
    if setting == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def choose_dtype(setting: str, device: torch.device) -> torch.dtype:
    """For `auto`, a 16-bit type only where the hardware computes in it: emulated, it is many times slower."""
    if setting != "auto":
        return getattr(torch, setting)
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    capabilities = torch.cpu.get_capabilities()
    return torch.bfloat16 if any(capabilities.get(unit) for unit in _CPU_BF16_UNITS) else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities().get('cpu_name') or 'CPU'}, {torch.get_num_threads()} threads"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def bound_kernel_caches() -> None:
    """For 16-bit matrices a CPU keeps half a MiB for each shape that it has seen, by default for 1,024 shapes.

    oneDNN and its wrapper in torch read these variables once, at their first use.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_CACHED_KERNELS))


def is_out_of_host_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _says(error, _WORDS_OF_THE_HOST)


def is_out_of_memory(error: BaseException) -> bool:
    on_gpu = isinstance(error, torch.OutOfMemoryError) or _says(error, _WORDS_OF_GPU_LIBRARIES)
    return on_gpu or is_out_of_host_memory(error)


def _says(error: BaseException, phrases: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        detail = next(iter(str(error).splitlines()), type(error).__name__)
        raise UserError(f"The device ran out of memory. {remedy} ({detail})") from error
