"""Tries a fast kernel on a small input before its first use, since its limits vary with the release and the device."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def why_unusable(agrees_with_reference: Callable[[], bool]) -> str | None:
    """Run a kernel's comparison with its reference, and return why the kernel cannot be used, or None if it can."""
    try:
        return None if agrees_with_reference() else "its result is wrong"
    except torch.OutOfMemoryError:
        raise  # this says nothing about the kernel, and the choice is cached
    except Exception as error:  # a removed operator raises AttributeError, and Triton has classes of its own
        return f"{type(error).__name__}: {error}".splitlines()[0]


def seeded_normal(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Return a function that draws normal tensors of a given shape, and leaves the global generator alone."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    return draw


def are_close(found: Iterable[Tensor], wanted: Iterable[Tensor], tolerance: float) -> bool:
    """Return whether each tensor's relative error in the L2 norm is within `tolerance`. A NaN never is."""
    for result, reference in zip(found, wanted, strict=True):
        error = (result.float() - reference.float()).norm()
        if not error <= tolerance * reference.float().norm():
            return False
    return True
