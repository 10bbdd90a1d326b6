"""A kernel in C for decoding on a CPU, which is compiled for the processor at hand if there is a compiler.

It does in one call what `dense.py` does in a dozen operators, and reads no token that is masked.
"""

import ctypes
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from longstraw.attention.probing import are_close, seeded_normal, why_unusable
from longstraw.state.decoding import NO_BLOCK, BatchTables, SpanRows
from longstraw.state.pages import Tensors

# It takes scaled fp32 queries of `[batch, heads, width]`, the tables, the pool, and pages with their spans' indices.
# It returns the output and the LSE, in fp32.
CpuKernel = Callable[[Tensor, BatchTables, Tensors, Sequence[tuple[int, Tensors]]], tuple[Tensor, Tensor]]

_SOURCE = Path(__file__).with_suffix(".c")
_COMPILER = ("gcc", "-O3", "-march=native", "-fno-strict-aliasing", "-fopenmp", "-shared", "-fPIC")
_COMPILER_SECONDS = 60
_WIDTH_UNIT = 16


def cpu_kernel(pool: Tensors) -> CpuKernel | None:
    """Return the kernel for state like that of `pool`, or None if there is none."""
    keys = pool[0]
    is_supported = keys.is_cpu and keys.dtype in (torch.float32, torch.bfloat16) and keys.size(3) % _WIDTH_UNIT == 0
    return _checked_kernel(keys.dtype, keys.size(3)) if is_supported else None


def is_laid_out_by_head(tensors: Tensors) -> bool:
    """Return whether a page holds each head's tokens together, as the kernel needs."""
    return all(tensor.stride()[1:] == (tensors[0].stride(1), tensor.size(3), 1) for tensor in tensors)


@cache
def _checked_kernel(dtype: torch.dtype, width: int) -> CpuKernel | None:
    build = cache(partial(_build, dtype, width))
    reason = why_unusable(lambda: _agrees_with_softmax(build(), dtype, width))
    if reason is None:
        return build()
    warnings.warn(f"Sampling on this CPU is slower, as its kernel needs gcc with OpenMP: {reason}", stacklevel=2)
    return None


def _build(dtype: torch.dtype, width: int) -> CpuKernel:
    macros = (f"-DWIDTH={width}", f"-DIS_BF16={int(dtype == torch.bfloat16)}")
    with tempfile.TemporaryDirectory(prefix="longstraw-") as folder:
        library = Path(folder) / "kernel.so"
        command = [*_COMPILER, *macros, str(_SOURCE), "-o", str(library), "-lm"]
        subprocess.run(command, check=True, capture_output=True, timeout=_COMPILER_SECONDS)
        attend = ctypes.CDLL(str(library)).attend
    attend.argtypes = [ctypes.c_int64] * 15  # counts and addresses

    def kernel(
        q: Tensor, tables: BatchTables, pool: Tensors, pages: Sequence[tuple[int, Tensors]]
    ) -> tuple[Tensor, Tensor]:
        batch, heads, _ = q.shape
        key_heads = pool[0].size(1)
        fields: list[int] = []  # those of each `Page` of the C file
        for span, tensors in pages:
            keys, values, places = tensors[0], tensors[-1], tables.spans[span].places
            fields += (keys.data_ptr(), values.data_ptr(), keys.stride(1), keys.size(2), places.data_ptr())
        page_table = (ctypes.c_int64 * len(fields))(*fields)
        q = q.contiguous()
        out, lse = torch.empty_like(q), q.new_empty(batch, heads)
        queries = (q.data_ptr(), batch, key_heads, heads // key_heads)
        blocks = (pool[0].data_ptr(), pool[-1].data_ptr(), tables.block_tokens, tables.blocks.data_ptr())
        rows = (tables.blocks.size(1), tables.lengths.data_ptr())
        rest = (ctypes.addressof(page_table), len(pages), torch.get_num_threads(), out.data_ptr(), lse.data_ptr())
        if attend(*queries, *blocks, *rows, *rest):
            raise MemoryError("the decoding kernel could not allocate its running sums")
        return out, lse

    return kernel


@torch.no_grad()
def _agrees_with_softmax(kernel: CpuKernel, dtype: torch.dtype, width: int) -> bool:
    """Compare on two rows of 20 and 3 own tokens, of which only the first follows a page."""
    draw = seeded_normal(torch.device("cpu"), dtype)
    q = draw(2, 4, width).float() * width**-0.5
    pool, page = (draw(3, 2, 16, width), draw(3, 2, 16, width)), (draw(1, 2, 300, width), draw(1, 2, 300, width))
    unused = torch.empty(0)
    blocks = torch.tensor([[2, 0], [1, NO_BLOCK]], device="cpu")
    lengths, places = blocks.new_tensor([19, 2]), blocks.new_tensor([0, -1])
    tables = BatchTables(16, 0, unused, lengths, blocks, unused, unused, (SpanRows(unused, places),))
    out, lse = kernel(q, tables, pool, [(0, page)])

    first = [torch.cat([shared[0], own[2], own[0, :, :4]], dim=1) for shared, own in zip(page, pool, strict=True)]
    for row, (keys, values) in enumerate((first, [own[1, :, :3] for own in pool])):
        scores = q[row].view(2, 2, width) @ keys.float().mT
        wanted = ((scores.softmax(-1) @ values.float()).flatten(0, 1), scores.logsumexp(-1).flatten())
        if not are_close((out[row], lse[row]), wanted, 1e-5):
            return False
    return True
