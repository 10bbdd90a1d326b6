"""Chooses the fastest attention kernel that is correct on this device."""

import warnings
from functools import cache, partial

import torch
from torch import Tensor

from longstraw.attention.cpu import CpuFlash
from longstraw.attention.cuda import CudaEfficient, CudaFlash
from longstraw.attention.kernel import Kernel, Scoring
from longstraw.attention.probing import are_close, seeded_normal, why_unusable
from longstraw.attention.shifted import Shifted
from longstraw.attention.tiled import Tiled

FUSED_KERNELS: dict[str, tuple[Kernel, ...]] = {"cpu": (CpuFlash(),), "cuda": (CudaFlash(), CudaEfficient())}

# Each probe is a batch size, a number of query heads, of queries and of keys, and whether it is causal.
_PROBES = ((2, 4, 37, 37, True), (1, 2, 70, 45, False), (2, 2, 1, 3, False))
_PROBE_KEY_HEADS = 2


def kernel_for(q: Tensor, v: Tensor, scoring: Scoring) -> Kernel:
    """Return the kernel for queries and values like these."""
    if scoring.softcap:  # none of torch's fused kernels has a soft-cap
        return Tiled(softcap=scoring.softcap)
    return select_kernel(q.device, q.dtype, q.size(3), v.size(3))


@cache
def select_kernel(device: torch.device, dtype: torch.dtype, key_width: int, value_width: int) -> Kernel:
    """Return the first fused kernel that runs here and agrees with the tiled one, or else the tiled one.

    The fused operators are private to torch, and their limits vary with its version and with the GPU. Trying each
    on a small input is a surer guide than a table of those limits.
    """
    reasons = []
    for kernel in FUSED_KERNELS.get(device.type, ()):
        reason = why_unusable(partial(agrees_with_tiled, kernel, device, dtype, key_width, value_width))
        if reason is None:
            return Shifted(kernel) if Shifted.suits(device, dtype) else kernel
        reasons.append(f"{kernel.name}: {reason}")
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
    """Return whether `kernel` gives the tiled kernel's output, LSE and gradients on a few small inputs."""
    draw = seeded_normal(device, dtype)
    tolerance = max(8 * torch.finfo(dtype).eps, 2e-3)  # the floor allows for TF32 matrix products
    scale = key_width**-0.5
    for batch, heads, queries, keys, causal in _PROBES:
        q = draw(batch, heads, queries, key_width)
        grad = draw(batch, heads, queries, value_width)
        k = draw(batch, _PROBE_KEY_HEADS, keys, key_width)
        v = draw(batch, _PROBE_KEY_HEADS, keys, value_width)
        results = []
        for candidate in (kernel, Tiled()):
            out, lse = candidate.forward(q, k, v, causal, scale)
            results.append((out, lse, *candidate.backward(grad, q, k, v, out, lse, causal, scale)))
        if not are_close(results[0], results[1], tolerance):
            return False
    return True
