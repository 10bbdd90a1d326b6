"""A kernel in C for decoding on a CPU, which is compiled for the processor at hand if there is a compiler.

It does in one call what `operators.py` does in a dozen operators, and reads no token that is masked.
"""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from longstraw.attention.decode.operators import in_operators
from longstraw.attention.decode.parts import Decoded
from longstraw.attention.kernel import Scoring
from longstraw.kernels.registry import Case
from longstraw.state.decoding import BatchTables
from longstraw.state.pages import Page, Tensors

_SOURCE = Path(__file__).with_suffix(".c")
_COMPILER = ("gcc", "-O3", "-march=native", "-fno-strict-aliasing", "-fopenmp", "-shared", "-fPIC")
_COMPILER_SECONDS = 60
_WIDTH_UNIT = 16


def suits(case: Case) -> bool:
    has_type = case.on_cpu and case.dtype in (torch.float32, torch.bfloat16)
    return has_type and case.width % _WIDTH_UNIT == 0 and not (case.has_window or case.softcap)


def compile_for(case: Case) -> Callable[..., Decoded]:
    """Return the `DecodeKernel`. It needs gcc with OpenMP."""
    return partial(_attend, _build(case.dtype, case.width))


@cache
def _build(dtype: torch.dtype, width: int) -> Any:
    macros = (f"-DWIDTH={width}", f"-DIS_BF16={int(dtype == torch.bfloat16)}")
    with tempfile.TemporaryDirectory(prefix="longstraw-") as folder:
        library = Path(folder) / "kernel.so"
        command = [*_COMPILER, *macros, str(_SOURCE), "-o", str(library), "-lm"]
        subprocess.run(command, check=True, capture_output=True, timeout=_COMPILER_SECONDS)
        attend = ctypes.CDLL(str(library)).attend
    attend.argtypes = [ctypes.c_int64] * 15  # counts and addresses
    return attend


def _attend(
    compiled: Any,
    q: Tensor,
    tables: BatchTables,
    pool: Tensors,
    pages: Iterable[tuple[int, Page]],
    scoring: Scoring,
    width: int,
) -> Decoded:
    pages = list(pages)
    if not all(_is_laid_out_by_head(page.tensors) for _, page in pages):
        return in_operators(q, tables, pool, pages, scoring, width)
    batch, heads, _ = q.shape
    key_heads = pool[0].size(1)
    fields: list[int] = []  # those of each `Page` of the C file
    for span, page in pages:
        keys, values, places = page.tensors[0], page.tensors[-1], tables.spans[span].places
        fields += (keys.data_ptr(), values.data_ptr(), keys.stride(1), keys.size(2), places.data_ptr())
    page_table = (ctypes.c_int64 * len(fields))(*fields)
    scaled = (q.float() * scoring.scale).contiguous()
    out, lse = torch.empty_like(scaled), scaled.new_empty(batch, heads)
    queries = (scaled.data_ptr(), batch, key_heads, heads // key_heads)
    blocks = (pool[0].data_ptr(), pool[-1].data_ptr(), tables.block_tokens, tables.blocks.data_ptr())
    rows = (tables.blocks.size(1), tables.lengths.data_ptr())
    rest = (ctypes.addressof(page_table), len(pages), torch.get_num_threads(), out.data_ptr(), lse.data_ptr())
    if compiled(*queries, *blocks, *rows, *rest):
        raise MemoryError("the decoding kernel could not allocate its running sums")
    return Decoded(out[..., :width].to(q.dtype), lambda: lse)


def _is_laid_out_by_head(tensors: Tensors) -> bool:
    """Return whether a page holds each head's tokens together, as the kernel needs."""
    return all(tensor.stride()[1:] == (tensors[0].stride(1), tensor.size(3), 1) for tensor in tensors)
