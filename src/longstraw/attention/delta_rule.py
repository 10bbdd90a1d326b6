"""The gated delta rule (arXiv 2412.06464), from a given state.

With S a head's `[key width, value width]` state, and q and k scaled to unit length, each token does

    S = exp(g) S;   S = S + k (beta (v - k S));   out = q S / sqrt(key width)

The decay g is one number for a head, or one for each row of S, as in Kimi Delta Attention (arXiv 2510.26692).
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from longstraw.attention.recurrence import Library, Recurrence, chunk_path, step_path
from longstraw.kernels.probing import seeded_normal
from longstraw.kernels.registry import Case, FastPath, Package
from longstraw.state.pages import accumulation_dtype

DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

BLOCK = 64  # tokens solved together

_FLA = Package("fla", "pip install 'longstraw[cuda]'")


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output, shaped like `v`, and the last state.

    `q`, `k` and `v` are `[batch, tokens, heads, width]`, `g` and `beta` are `[batch, tokens, heads]`, and `state` is
    `[batch, heads, key width, value width]` in fp32 or wider. A `g` for each channel is shaped like `k`.
    """
    rule: DeltaRule = in_torch
    if q.size(1) > 1:
        path = CHANNEL_DELTA_RULE if g.ndim == 4 else DELTA_RULE
        rule = path.choose(Case(v.device, v.dtype, k.size(3), v.size(3)))
    with torch.autocast(q.device.type, enabled=False):
        return rule(q, k, v, g, beta, state)


def next_token(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `delta_rule` for one token with no gradient. It may overwrite `state` with the next state."""
    path = CHANNEL_DELTA_RULE_STEP if g.ndim == 4 else DELTA_RULE_STEP
    return path.choose(Case(v.device, v.dtype, k.size(3), v.size(3)))(q, k, v, g, beta, state)


def _by_head(dtype: torch.dtype, *tensors: Tensor) -> list[Tensor]:
    """Return each tensor as `[batch, heads, tokens, width or 1]`."""
    return [(tensor if tensor.ndim == 4 else tensor.unsqueeze(3)).transpose(1, 2).to(dtype) for tensor in tensors]


def _step_in_place(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `next_token` with torch's own operators.

    Both q and k read the old state, in one pass over it: the new one gives q S + (q . k) W, where W is what k writes.
    """
    dtype = v.dtype
    with torch.autocast(q.device.type, enabled=False):
        q, k, v, g, beta = _by_head(state.dtype, q, k, v, g, beta)
        both = _unit(torch.cat([q, k], dim=2))
        q, k = both.chunk(2, dim=2)
        from_q, from_k = (both @ state.mul_(g.exp().mT)).chunk(2, dim=2)
        written = beta * (v - from_k)
        state.addcmul_(k.mT, written)
        out = from_q.addcmul(q @ k.mT, written).mul_(q.size(3) ** -0.5)
    return out.transpose(1, 2).to(dtype), state


def in_torch(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the rule with torch's own operators, in the state's dtype."""
    dtype = v.dtype
    q, k, v, g, beta = _by_head(state.dtype, q, k, v, g, beta)
    out, state = _in_blocks(_unit(q) * q.size(3) ** -0.5, _unit(k), v, g, beta, state)
    return out.transpose(1, 2).to(dtype), state


def _in_fla(module: str, function: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Any:
    """Compute the rule with one of flash-linear-attention's Triton kernels."""
    q, k, v, g, beta, state = (tensor.contiguous() for tensor in (q, k, v, g, beta, state))
    kernel = getattr(import_module(f"fla.ops.{module}"), function)
    return kernel(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)


in_fla = partial(_in_fla, "gated_delta_rule", "chunk_gated_delta_rule")


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _in_blocks(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Solve a block of tokens at once, so that only the states between blocks are computed in sequence.

    In a block that starts from S, let G be the running sum of g, and D[i, j] = exp(G_i - G_j) for j <= i. What the
    tokens write, W_i = beta_i (v_i - k_i S_i), solves the triangular system

        W_i + beta_i sum_{j < i} D[i, j] (k_i . k_j) W_j = beta_i (v_i - exp(G_i) k_i S).
    """
    tokens = q.size(2)
    by_channel = g.size(3) > 1
    size = min(BLOCK, 1 << (tokens - 1).bit_length() if by_channel else tokens)
    # A padded token has g = 0 and beta = 0, so it leaves the state as it is.
    q, k, v, g, beta = (pad(t, (0, 0, 0, -tokens % size)).unflatten(2, (-1, size)) for t in (q, k, v, g, beta))
    g = g.cumsum(3)
    if by_channel:
        system, scores = _decayed_products(torch.stack([beta * k, q]), k, g)
    else:
        decay = decay_between(g)  # D
        system, scores = (beta * k) @ k.mT * decay, q @ k.mT * decay
    from_start = g.exp()  # exp(G)
    # S is not known yet, so its coefficients are solved for too: W = from_values - from_state S.
    known = beta * torch.cat([v, k * from_start], dim=4)
    solved = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
    from_values, from_state = solved.split([v.size(4), k.size(4)], dim=4)
    keys_at_end = (k * (g[..., -1:, :] - g).exp()).mT

    states = []  # S of each block
    written = []  # W of each block
    blocks = (t.unbind(2) for t in (from_values, from_state, keys_at_end, from_start[..., -1:, :].mT))
    for block_from_values, block_from_state, block_keys, block_decay in zip(*blocks, strict=True):
        states.append(state)
        written.append(block_from_values - block_from_state @ state)
        state = (block_keys @ written[-1]).addcmul(state, block_decay)
    out = (q * from_start) @ torch.stack(states, 2) + scores @ torch.stack(written, 2)
    return out.flatten(2, 3)[:, :, :tokens], state


def decay_between(sums: Tensor) -> Tensor:
    """Return `exp(sums[i] - sums[j])` for j <= i, and 0 for a later j. `sums` is `[..., tokens, 1]`."""
    later = torch.ones(sums.size(-2), sums.size(-2), dtype=torch.bool, device=sums.device).triu_(1)
    return (sums - sums.mT).masked_fill(later, -torch.inf).exp()


def _decayed_products(rows: Tensor, k: Tensor, sums: Tensor) -> Tensor:
    """Return `sum(rows[i] * k[j] * exp(sums[i] - sums[j]))` over the channels, for j <= i, and 0 for a later j.

    Taking the decay apart as exp(sums[i]) exp(-sums[j]) would overflow. So the triangle is built from ever larger
    squares, each with its decay taken apart at a token between its rows and its columns, where neither part exceeds 1.
    """
    triangles = (rows * k).sum(-1)[..., None, None]  # those on the diagonal, [..., count, size, size]
    while triangles.size(-3) > 1:
        half = triangles.size(-1)
        halves = (tensor.unflatten(-2, (-1, 2, half)).unbind(-3) for tensor in (rows, k, sums))
        (_, later_rows), (earlier_keys, _), (earlier_sums, later_sums) = halves
        between = earlier_sums[..., -1:, :]
        squares = (later_rows * (later_sums - between).exp()) @ (earlier_keys * (between - earlier_sums).exp()).mT
        first, second = triangles.unflatten(-3, (-1, 2)).unbind(-3)
        triangles = torch.cat([pad(first, (0, half)), torch.cat([squares, second], dim=-1)], dim=-2)
    return triangles.squeeze(-3)


def _sample_inputs(by_channel: bool, case: Case, batch: int, tokens: int, heads: int) -> list[Tensor]:
    draw = seeded_normal(case.device, accumulation_dtype(case.dtype))
    q, k, v = (draw(batch, tokens, heads, width).to(case.dtype) for width in (case.width, case.width, case.value_width))
    g = draw(*k.shape[: 4 if by_channel else 3]).sigmoid() / -20
    beta = draw(batch, tokens, heads).sigmoid().to(case.dtype)
    return [q, k, v, g, beta, draw(batch, heads, case.width, case.value_width)]


def _paths(name: str, by_channel: bool, chunks: DeltaRule, step: DeltaRule) -> tuple[FastPath[Recurrence], ...]:
    library = "flash-linear-attention"
    inputs = partial(_sample_inputs, by_channel)
    return (
        chunk_path(name, Library(library, _FLA, chunks), in_torch, inputs),
        step_path(name, Library(library, _FLA, step), _step_in_place, in_torch, inputs),
    )


DELTA_RULE, DELTA_RULE_STEP = _paths(
    "gated delta rule", False, in_fla, partial(_in_fla, "gated_delta_rule", "fused_recurrent_gated_delta_rule")
)
CHANNEL_DELTA_RULE, CHANNEL_DELTA_RULE_STEP = _paths(
    "delta rule by channel", True, partial(_in_fla, "kda", "chunk_kda"), partial(_in_fla, "kda", "fused_recurrent_kda")
)
