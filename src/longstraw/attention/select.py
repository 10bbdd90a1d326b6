"""Choosing the fastest kernel that is right on this device."""

import warnings
from functools import cache

import torch
from torch import Tensor

from longstraw.attention.cpu import CpuFlash
from longstraw.attention.cuda import CudaEfficient, CudaFlash
from longstraw.attention.kernel import Kernel
from longstraw.attention.shifted import Shifted
from longstraw.attention.tiled import Tiled

FUSED_KERNELS: dict[str, tuple[Kernel, ...]] = {"cpu": (CpuFlash(),), "cuda": (CudaFlash(), CudaEfficient())}


@cache
def select_kernel(device: torch.device, dtype: torch.dtype, key_width: int, value_width: int) -> Kernel:
    """The first fused kernel that runs here and agrees with the tiled one, or else the tiled one.

    The fused ops are private to torch, and their limits vary with its version and with the GPU. Trying each
    on a small input is a surer guide than a table of those limits.
    """
    reasons = []
    for kernel in FUSED_KERNELS.get(device.type, ()):
        try:
            if agrees_with_tiled(kernel, device, dtype, key_width, value_width):
                return Shifted(kernel) if Shifted.suits(device, dtype) else kernel
            reasons.append(f"{kernel.name}: its result is wrong")
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            reasons.append(f"{kernel.name}: {str(error).splitlines()[0]}")
    warnings.warn(
        f"No fused attention kernel takes {dtype} heads of width {key_width} on {device}, so the slower "
        f"tiled one is used. {'; '.join(reasons)}",
        stacklevel=2,
    )
    return Tiled()


@torch.no_grad()
def agrees_with_tiled(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, key_width: int, value_width: int
) -> bool:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    tolerance = max(8 * torch.finfo(dtype).eps, 2e-3)  # the floor allows for TF32 matrix products
    for batch, heads, queries, keys, causal in (
        (2, 4, 37, 37, True),
        (1, 2, 70, 45, False),
        (2, 2, 1, 3, False),
    ):
        q, grad = draw(batch, heads, queries, key_width), draw(batch, heads, queries, value_width)
        k, v = draw(batch, 2, keys, key_width), draw(batch, 2, keys, value_width)
        results = []
        for candidate in (kernel, Tiled()):
            out, lse = candidate.forward(q, k, v, causal, key_width**-0.5)
            results.append((out, lse, *candidate.backward(grad, q, k, v, out, lse, causal, key_width**-0.5)))
        for found, wanted in zip(*results, strict=True):
            if not (found.float() - wanted.float()).norm() <= tolerance * wanted.float().norm():
                return False
    return True
