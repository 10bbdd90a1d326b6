"""The gated delta rule (arXiv 2412.06464), from a given state.

With S a head's `[key width, value width]` state, and q and k scaled to unit length, each token does

    S = exp(g) S;   S = S + k (beta (v - k S));   out = q S / sqrt(key width)
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import pad

from longstraw.attention.probing import are_close, seeded_normal, why_unusable
from longstraw.state.pages import accumulation_dtype

DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

BLOCK = 64  # tokens solved together


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output, shaped like `v`, and the last state.

    `q`, `k` and `v` are `[batch, tokens, heads, width]`, `g` and `beta` are `[batch, tokens, heads]`, and `state` is
    `[batch, heads, key width, value width]` in fp32 or wider.
    """
    rule: DeltaRule = in_torch
    if q.size(1) > 1:
        rule = select_delta_rule(v.device, v.dtype, k.size(3), v.size(3))
    with torch.autocast(q.device.type, enabled=False):
        return rule(q, k, v, g, beta, state)


def next_token_in_place(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `delta_rule` for one token with no gradient, and overwrite `state` with the next state.

    Both q and k read the old state, in one pass over it: the new one gives q S + (q . k) W, where W is what k writes.
    """
    dtype = v.dtype
    with torch.autocast(q.device.type, enabled=False):
        q, k, v, g, beta = (t.transpose(1, 2).to(state.dtype) for t in (q, k, v, g.unsqueeze(3), beta.unsqueeze(3)))
        both = _unit(torch.cat([q, k], dim=2))
        q, k = both.chunk(2, dim=2)
        from_q, from_k = (both @ state.mul_(g.exp())).chunk(2, dim=2)
        written = beta * (v - from_k)
        state.addcmul_(k.mT, written)
        out = from_q.addcmul(q @ k.mT, written).mul_(q.size(3) ** -0.5)
    return out.transpose(1, 2).to(dtype), state


def in_torch(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the rule with torch's own operators, in the state's dtype."""
    dtype = v.dtype
    q, k, v, g, beta = (t.transpose(1, 2).to(state.dtype) for t in (q, k, v, g.unsqueeze(3), beta.unsqueeze(3)))
    solve = _one_token if q.size(2) == 1 else _in_blocks
    out, state = solve(_unit(q) * q.size(3) ** -0.5, _unit(k), v, g, beta, state)
    return out.transpose(1, 2).to(dtype), state


def in_fla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the rule with flash-linear-attention's Triton kernel."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v, g, beta, state = (tensor.contiguous() for tensor in (q, k, v, g, beta, state))
    return chunk_gated_delta_rule(
        q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


@cache
def select_delta_rule(device: torch.device, dtype: torch.dtype, key_width: int, value_width: int) -> DeltaRule:
    """Return `in_fla` where its library is installed, applies, and agrees with `in_torch`. Else return `in_torch`."""
    if device.type != "cuda" or dtype.itemsize != 2 or find_spec("fla") is None:
        return in_torch
    reason = why_unusable(partial(agrees_with_torch, in_fla, device, dtype, key_width, value_width))
    if reason is None:
        return in_fla
    warnings.warn(f"flash-linear-attention is not used, so Gated DeltaNet layers are slower: {reason}", stacklevel=2)
    return in_torch


@torch.inference_mode(False)
@torch.enable_grad()
def agrees_with_torch(
    rule: DeltaRule, device: torch.device, dtype: torch.dtype, key_width: int, value_width: int
) -> bool:
    """Return whether `rule` gives the results and gradients of `in_torch`, with a gradient for the last state too."""
    draw = seeded_normal(device, accumulation_dtype(dtype))
    shape = (2, 70, 2)  # batch, tokens, heads
    state_shape = (2, 2, key_width, value_width)
    q = draw(*shape, key_width).to(dtype)
    k = draw(*shape, key_width).to(dtype)
    v = draw(*shape, value_width).to(dtype)
    out_grad = draw(*shape, value_width).to(dtype)
    g = draw(*shape).sigmoid() / -20
    beta = draw(*shape).sigmoid().to(dtype)
    state = draw(*state_shape)
    state_grad = draw(*state_shape)

    inputs = [tensor.requires_grad_() for tensor in (q, k, v, g, beta, state)]
    results = []
    for candidate in (rule, in_torch):
        outputs = candidate(*inputs)
        results.append((*outputs, *torch.autograd.grad(outputs, inputs, (out_grad, state_grad))))
    return are_close(results[0], results[1], tolerance=0.05)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _one_token(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    state = state * g.exp()
    state = state.addcmul(k.mT, beta * (v - k @ state))
    return q @ state, state


def _in_blocks(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Solve a block of tokens at once, so that only the states between blocks are computed in sequence.

    In a block that starts from S, let G be the running sum of g, and D[i, j] = exp(G_i - G_j) for j <= i. What the
    tokens write, W_i = beta_i (v_i - k_i S_i), solves the triangular system

        W_i + beta_i sum_{j < i} D[i, j] (k_i . k_j) W_j = beta_i (v_i - exp(G_i) k_i S).
    """
    tokens = q.size(2)
    size = min(BLOCK, tokens)
    # A padded token has g = 0 and beta = 0, so it leaves the state as it is.
    q, k, v, g, beta = (pad(t, (0, 0, 0, -tokens % size)).unflatten(2, (-1, size)) for t in (q, k, v, g, beta))
    g = g.cumsum(3)
    later = torch.ones(size, size, dtype=torch.bool, device=q.device).triu_(1)
    decay = (g - g.mT).masked_fill(later, -torch.inf).exp()  # D
    from_start = g.exp()  # exp(G)
    system = (beta * k) @ k.mT * decay
    # S is not known yet, so its coefficients are solved for too: W = from_values - from_state S.
    known = beta * torch.cat([v, k * from_start], dim=4)
    solved = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
    from_values, from_state = solved.split([v.size(4), k.size(4)], dim=4)
    keys_at_end = (k * (g[..., -1:, :] - g).exp()).mT

    states = []  # S of each block
    written = []  # W of each block
    blocks = (t.unbind(2) for t in (from_values, from_state, keys_at_end, from_start[..., -1:, :]))
    for block_from_values, block_from_state, block_keys, block_decay in zip(*blocks, strict=True):
        states.append(state)
        written.append(block_from_values - block_from_state @ state)
        state = (block_keys @ written[-1]).addcmul(state, block_decay)
    out = (q * from_start) @ torch.stack(states, 2) + (q @ k.mT * decay) @ torch.stack(written, 2)
    return out.flatten(2, 3)[:, :, :tokens], state
