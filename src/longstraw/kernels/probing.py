"""Seeded inputs, comparisons and timings, with which a kernel is tried before its first use."""

import time
from collections.abc import Callable, Iterable
from statistics import median

import torch
from torch import Tensor

_TIMED_CALLS = 5


def why_unusable(agrees_with_reference: Callable[[], bool]) -> str | None:
    """Run a kernel's comparison with its reference, and return why the kernel cannot be used, or None if it can."""
    try:
        return None if agrees_with_reference() else "its result is wrong"
    except torch.OutOfMemoryError:
        raise  # this says nothing about the kernel, and the choice is cached
    except Exception as error:  # a removed operator raises AttributeError, and Triton has classes of its own
        return _one_line(error)


def _one_line(error: BaseException) -> str:
    """Describe the error's first cause. Triton's compiler shows the source, and gives its reason last."""
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    return f"{type(error).__name__}: {lines[-1] if lines[0].startswith('at ') else lines[0]}"


def seeded_normal(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Return a function that draws normal tensors of a given shape, and leaves the global generator alone."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    return draw


def rounding_tolerance(dtype: torch.dtype) -> float:
    """Return the relative error that rounding to `dtype` explains. Its floor allows for TF32 matrix products."""
    return max(8 * torch.finfo(dtype).eps, 2e-3)


def are_close(found: Iterable[Tensor], wanted: Iterable[Tensor], tolerance: float) -> bool:
    """Return whether each tensor's relative error in the L2 norm is within `tolerance`. A NaN never is."""
    for result, reference in zip(found, wanted, strict=True):
        error = (result.float() - reference.float()).norm()
        if not error <= tolerance * reference.float().norm():
            return False
    return True


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_of(call: Callable[[], object], device: torch.device) -> float:
    """Return the median time of a few calls, after one in which the kernels are compiled and loaded."""
    times = []
    for _ in range(1 + _TIMED_CALLS):
        synchronize(device)
        started = time.perf_counter()
        call()
        synchronize(device)
        times.append(time.perf_counter() - started)
    return median(times[1:])
