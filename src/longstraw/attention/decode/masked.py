"""Attention of a few queries under a mask, which decoding needs for the rows' own tokens and for windows."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from longstraw.compat.attention_ops import cpu_flash_masked, cuda_efficient_masked
from longstraw.kernels.probing import are_close, rounding_tolerance, seeded_normal
from longstraw.kernels.registry import Candidate, Case, FastPath, Trial
from longstraw.specs.arithmetic import round_up
from longstraw.state.pages import accumulation_dtype

# It takes `[batch, heads, tokens, width]` queries, keys and values with equally many heads, a bias from `as_bias`, and
# the scale. It returns the output and the LSE.
MaskedKernel = Callable[[Tensor, Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]

_BIAS_ALIGNMENT = 16  # elements, for each row of a bias on a GPU


def hidden_score(dtype: torch.dtype) -> float:
    """Return the score of a masked key. It is finite, so that a query that sees no key has a finite output."""
    return -3e4 if dtype == torch.float16 else -1e30


def as_bias(is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a mask of `[batch, queries, keys]` into a bias. The mask may have one row for all queries."""
    batch, queries, keys = is_visible.shape
    padded = torch.full(
        (batch, 1, queries, round_up(keys, _BIAS_ALIGNMENT)), hidden_score(dtype), dtype=dtype, device=is_visible.device
    )
    return padded[..., :keys].masked_fill_(is_visible.unsqueeze(1), 0)


def masked_kernel(q: Tensor, softcap: float | None = None) -> MaskedKernel:
    """Return the fastest kernel that is correct for queries like `q`."""
    if softcap:
        return partial(in_products, softcap=softcap)
    return MASKED_ATTENTION.choose(Case(q.device, q.dtype, q.size(-1)))


def in_products(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """The `MaskedKernel` of plain matrix products, which works everywhere."""
    scores = (q @ k.mT).to(accumulation_dtype(q.dtype)).mul_(scale)
    if softcap:
        scores.div_(softcap).tanh_().mul_(softcap)
    scores += bias
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)


def _agrees(kernel: MaskedKernel, case: Case) -> bool:
    """Compare on three rows: one that sees some keys, one that sees all, and one that sees none."""
    device, dtype, width = case.device, case.dtype, case.width
    draw = seeded_normal(device, dtype)
    q, k, v = draw(3, 2, 3, width), draw(3, 2, 21, width), draw(3, 2, 21, width)
    seen = torch.tensor([5, 21, 0], device=device).view(3, 1, 1)
    bias = as_bias(torch.arange(21, device=device) < seen, dtype)
    out, lse = kernel(q, k, v, bias, width**-0.5)
    wanted_out, wanted_lse = in_products(q.float(), k.float(), v.float(), bias.float(), width**-0.5)
    has_no_weight = bool(out[2].isfinite().all() and (lse[2] < hidden_score(dtype) / 2).all())
    return has_no_weight and are_close((out[:2], lse[:2]), (wanted_out[:2], wanted_lse[:2]), rounding_tolerance(dtype))


def _trial(kernel: MaskedKernel, case: Case) -> Trial:
    draw = seeded_normal(case.device, case.dtype)
    q, k, v = draw(8, 4, 8, case.width), draw(8, 4, 2048, case.width), draw(8, 4, 2048, case.width)
    return Trial(k.nbytes + v.nbytes, "B", partial(kernel, q, k, v, as_bias(k[:, :1, :, 0] > 0, case.dtype), 0.1))


MASKED_ATTENTION = FastPath[MaskedKernel](
    "masked attention",
    [
        Candidate("memory-efficient", lambda _: cuda_efficient_masked, lambda case: case.on_gpu),
        Candidate("CPU flash", lambda _: cpu_flash_masked, lambda case: case.on_cpu),
    ],
    Candidate("matrix products", lambda _: in_products),
    _agrees,
    _trial,
)
