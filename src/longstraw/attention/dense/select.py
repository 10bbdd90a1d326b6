"""The fast path of a chunk's attention: its kernels, and the inputs on which they are compared and timed."""

from typing import NamedTuple

import torch
from torch import Tensor

from longstraw.attention.dense import cuda
from longstraw.attention.dense.by_queries import InFixedWindows, within_a_window
from longstraw.attention.dense.by_regions import ByRegions
from longstraw.attention.dense.cpu import CpuFlash
from longstraw.attention.dense.shifted import Shifted
from longstraw.attention.dense.tiled import Tiled
from longstraw.attention.kernel import Backward, KeyRun, PageKernel, Scoring
from longstraw.kernels.probing import are_close, rounding_tolerance, seeded_normal
from longstraw.kernels.registry import TRITON, Candidate, Case, FastPath, Package, Trial
from longstraw.plan.costs.work import FUSED_BACKWARD
from longstraw.state.pages import OwnPage, accumulation_dtype

_FLASH_3 = Package("flash_attn_interface", "build the folder `hopper` of the flash-attention repository")
_WIDEST_FLASH = 256


class _Chunk(NamedTuple):
    batch: int
    key_heads: int
    tokens: int
    earlier_tokens: int
    window: int  # if the case has one


_PROBES = (_Chunk(2, 2, 37, 45, 11), _Chunk(1, 1, 70, 3, 50), _Chunk(2, 1, 1, 3, 2))
_TIMED = {False: _Chunk(1, 2, 512, 1024, 256), True: _Chunk(1, 16, 4096, 8192, 1024)}  # indexed by `on_gpu`


def kernel_for(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> PageKernel:
    """Return the kernel for queries, keys and values like these."""
    if scoring.window and scoring.is_chunked:
        return InFixedWindows(kernel_for(q, k, v, within_a_window(scoring)), scoring.window)
    group = q.size(1) // k.size(1)
    return ATTENTION.choose(Case(q.device, q.dtype, q.size(3), v.size(3), group, bool(scoring.window), scoring.softcap))


def _attend_and_differentiate(kernel: PageKernel, case: Case, chunk: _Chunk) -> Trial:
    """Return a forward and a backward pass over the chunk and one page. It gives the output, the LSE and gradients."""
    draw = seeded_normal(case.device, case.dtype)
    scoring = Scoring(case.width**-0.5, chunk.window if case.has_window else None, case.softcap)
    heads, new = chunk.key_heads * case.group, range(chunk.earlier_tokens, chunk.earlier_tokens + chunk.tokens)
    q, grad = (draw(chunk.batch, len(new), heads, width).transpose(1, 2) for width in (case.width, case.value_width))
    if case.softcap:
        q = q * case.softcap**0.5  # so that the cap bends some scores
    pages = []
    for rows, positions in ((chunk.batch, new), (1, range(new.start))):
        tensors = tuple(draw(rows, chunk.key_heads, len(positions), width) for width in (case.width, case.value_width))
        pages.append((positions, tensors))

    def zeros(like: Tensor) -> Tensor:
        return torch.zeros_like(like, dtype=accumulation_dtype(like.dtype))

    def run() -> list[Tensor]:
        runs, gradients, attended = [], [zeros(q)], None
        for positions, (k, v) in pages:
            gradients += (zeros(k), zeros(v))
            runs.append(KeyRun(OwnPage(0, (k, v), tuple(gradients[-2:])), slice(0, len(positions)), positions))
            attended = kernel.attend(q, new, runs[-1], scoring, attended)
        assert attended is not None
        out, lse = attended
        queries = Backward(grad, q, out.to(q.dtype), lse, gradients[0], new, keys_need_gradient=True)
        for key_run in runs:
            kernel.add_gradients(queries, key_run, scoring)
        return [out, lse, *gradients]

    pairs = chunk.batch * heads * len(new) * (scoring.window or new.start + len(new) / 2)
    return Trial((1 + FUSED_BACKWARD) * 2 * (case.width + case.value_width) * pairs, "FLOP", run)


def _agrees(kernel: PageKernel, case: Case) -> bool:
    probes = list(_PROBES)
    if isinstance(kernel, ByRegions) and isinstance(kernel.kernel, cuda.Cudnn):  # it leaves small inputs to another
        probes.append(_Chunk(1, 1, cuda.CUDNN_UNIT, cuda.CUDNN_UNIT + 5, 0))
    for chunk in probes:
        found, wanted = (_attend_and_differentiate(one, case, chunk).run() for one in (kernel, _tiled(case)))
        if not are_close(found, wanted, rounding_tolerance(case.dtype)):
            return False
    return True


def _trial(kernel: PageKernel, case: Case) -> Trial:
    chunk = _TIMED[case.on_gpu]
    return _attend_and_differentiate(kernel, case, chunk._replace(key_heads=max(1, chunk.key_heads // case.group)))


def _tiled(case: Case) -> PageKernel:
    return ByRegions(Tiled(softcap=case.softcap))


def _accumulating(_case: Case) -> PageKernel:
    from longstraw.attention.dense.accumulating import Accumulating

    return Accumulating()


def _suits_triton(case: Case) -> bool:
    return case.has_tensor_cores and case.width == case.value_width <= _WIDEST_FLASH


def _suits_flash(case: Case) -> bool:
    return _suits_triton(case) and not case.softcap and case.width % 8 == 0


def _is_hopper(case: Case) -> bool:
    return torch.cuda.get_device_capability(case.device)[0] == 9


def _suits_cudnn(case: Case) -> bool:
    """Its backward pass takes heads wider than 128 only on Hopper."""
    return _suits_flash(case) and not case.has_window and (case.width <= 128 or _is_hopper(case))


ATTENTION = FastPath[PageKernel](
    "attention",
    [
        Candidate(
            "FlashAttention 3",
            lambda _: ByRegions(cuda.Flash3()),
            lambda case: _suits_flash(case) and _is_hopper(case),
            _FLASH_3,
        ),
        Candidate("cuDNN", lambda _: ByRegions(cuda.Cudnn(), cuda.CUDNN_UNIT), _suits_cudnn),
        Candidate("varlen flash", lambda _: cuda.VarlenFlash(), lambda case: _suits_flash(case) and case.has_window),
        Candidate("FlashAttention 2", lambda _: ByRegions(cuda.CudaFlash()), _suits_flash),
        Candidate("Triton", _accumulating, _suits_triton, TRITON),
        Candidate(
            "memory-efficient", lambda _: ByRegions(cuda.CudaEfficient()), lambda case: case.on_gpu and not case.softcap
        ),
        Candidate(
            "shifted bfloat16",
            lambda _: ByRegions(Shifted(CpuFlash())),
            lambda case: Shifted.suits(case.device, case.dtype) and not case.softcap,
        ),
        Candidate("CPU flash", lambda _: ByRegions(CpuFlash()), lambda case: case.on_cpu and not case.softcap),
    ],
    Candidate("tiled products", _tiled),
    _agrees,
    _trial,
)
