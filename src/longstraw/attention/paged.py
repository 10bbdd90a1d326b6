"""Causal attention of new tokens over themselves and over the pages of the tokens before them.

Pages are visited one at a time and are never joined, masked or saved for the backward pass. Every query
sees every page whole, so batch rows and grouped heads fold into the query axis: one kernel call a page.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longstraw.attention.kernel import Kernel
from longstraw.attention.merge import merge_lse
from longstraw.attention.select import select_kernel
from longstraw.state.pages import Page

Past = Callable[[], Iterable[Page]]  # called once by the forward pass and once more by the backward pass


def paged_attention(q: Tensor, k: Tensor, v: Tensor, past: Past, scale: float) -> Tensor:
    """`q`, `k` and `v` are `[batch, heads, tokens, width]`; the result is `[batch, tokens, heads, width]`.

    Its backward pass adds the pages' gradient to their gradient pages.
    """
    return _PagedAttention.apply(q, k, v, past, scale)


def decode_attention(q: Tensor, k: Tensor, v: Tensor, past: Past, scale: float) -> Tensor:
    """The same for one query a row, with no gradient. `k` and `v` hold all of that row's own tokens."""
    kernel = _kernel_for(q, v)
    batch, heads, _, width = q.shape
    grouped = q.reshape(batch, k.size(1), -1, width)
    out, _ = _merge_past(kernel, grouped, *kernel.forward(grouped, k, v, False, scale), k.size(1), past, scale)
    return out.reshape(batch, 1, heads, -1)


class _PagedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, past: Past, scale: float) -> Tensor:
        kernel = _kernel_for(q, v)
        out, lse = _merge_past(kernel, q, *kernel.forward(q, k, v, True, scale), k.size(1), past, scale)
        out = out.transpose(1, 2).contiguous()
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.kernel, ctx.past, ctx.scale = kernel, past, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        grad, out = grad.contiguous().transpose(1, 2), out.transpose(1, 2)
        with torch.autocast(q.device.type, enabled=False):
            dq, dk, dv = ctx.kernel.backward(grad, q, k, v, out, lse, True, ctx.scale)
            shape = q.shape
            grad, q, out, lse, dq = (_fold(t, k.size(1)) for t in (grad, q, out, lse, dq.to(lse.dtype)))
            # Pages depend on the trained weights exactly when this layer's own keys or values do.
            pages_need_gradient = ctx.needs_input_grad[1] or ctx.needs_input_grad[2]
            for page in ctx.past():
                page_dq, *page_gradients = ctx.kernel.backward(grad, q, *page.tensors, out, lse, False, ctx.scale)
                dq += page_dq
                if page.add_gradient and pages_need_gradient:
                    page.add_gradient(page_gradients)
        return _unfold(dq, shape), dk, dv, None, None


def _kernel_for(q: Tensor, v: Tensor) -> Kernel:
    return select_kernel(q.device, q.dtype, q.size(3), v.size(3))


def _merge_past(
    kernel: Kernel, q: Tensor, out: Tensor, lse: Tensor, key_heads: int, past: Past, scale: float
) -> tuple[Tensor, Tensor]:
    """Extend `out` and `lse`, which cover the queries' own keys, over every page."""
    shape = q.shape
    q, out, lse = _fold(q, key_heads), _fold(out, key_heads), _fold(lse, key_heads)
    for page in past():
        keys, values = page.tensors
        out, lse = merge_lse(out, lse, *kernel.forward(q, keys, values, False, scale))
    return _unfold(out.to(q.dtype), shape), _unfold(lse, shape)


def _fold(tensor: Tensor, key_heads: int) -> Tensor:
    """`[batch, heads, tokens, ...]` to `[1, key_heads, batch * group * tokens, ...]`."""
    return tensor.unflatten(1, (key_heads, -1)).transpose(0, 1).flatten(1, 3).unsqueeze(0).contiguous()


def _unfold(tensor: Tensor, query_shape: torch.Size) -> Tensor:
    batch, _, tokens, _ = query_shape
    return tensor[0].unflatten(1, (batch, -1, tokens)).transpose(0, 1).flatten(1, 2)
