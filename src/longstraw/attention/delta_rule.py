"""The gated delta rule (arXiv 2412.06464), from a given state.

With S a head's `[key width, value width]` state, and q and k scaled to unit length, each token does

    S = exp(g) S;   S = S + k (beta (v - k S));   out = q S / sqrt(key width)
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from longstraw.kernels.probing import are_close, seeded_normal
from longstraw.kernels.registry import Candidate, Case, FastPath, Package, Trial
from longstraw.state.pages import accumulation_dtype

DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

BLOCK = 64  # tokens solved together

_FLA = Package("fla", "pip install 'longstraw[cuda]'")
_TOLERANCE = 0.05  # the library keeps a block's intermediate results in 16 bits


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output, shaped like `v`, and the last state.

    `q`, `k` and `v` are `[batch, tokens, heads, width]`, `g` and `beta` are `[batch, tokens, heads]`, and `state` is
    `[batch, heads, key width, value width]` in fp32 or wider.
    """
    rule: DeltaRule = in_torch
    if q.size(1) > 1:
        rule = DELTA_RULE.choose(Case(v.device, v.dtype, k.size(3), v.size(3)))
    with torch.autocast(q.device.type, enabled=False):
        return rule(q, k, v, g, beta, state)


def next_token(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `delta_rule` for one token with no gradient. It may overwrite `state` with the next state."""
    return DELTA_RULE_STEP.choose(Case(v.device, v.dtype, k.size(3), v.size(3)))(q, k, v, g, beta, state)


def _step_in_place(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `next_token` with torch's own operators.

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
    out, state = _in_blocks(_unit(q) * q.size(3) ** -0.5, _unit(k), v, g, beta, state)
    return out.transpose(1, 2).to(dtype), state


def in_fla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the rule with flash-linear-attention's Triton kernel."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v, g, beta, state = (tensor.contiguous() for tensor in (q, k, v, g, beta, state))
    return chunk_gated_delta_rule(
        q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


def _step_in_fla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    return fused_recurrent_gated_delta_rule(
        q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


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


def _sample_inputs(case: Case, batch: int, tokens: int, heads: int) -> list[Tensor]:
    draw = seeded_normal(case.device, accumulation_dtype(case.dtype))
    q, k, v = (draw(batch, tokens, heads, width).to(case.dtype) for width in (case.width, case.width, case.value_width))
    g = draw(batch, tokens, heads).sigmoid() / -20
    beta = draw(batch, tokens, heads).sigmoid().to(case.dtype)
    return [q, k, v, g, beta, draw(batch, heads, case.width, case.value_width)]


@torch.enable_grad()
def _with_gradients(rule: DeltaRule, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    """Return the results and the inputs' gradients, with a gradient for the last state too."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = rule(*inputs)
    slopes = (inputs[2].detach().flip(1), inputs[5].detach().flip(2))
    return (*outputs, *torch.autograd.grad(outputs, inputs, slopes))


def _agrees(rule: DeltaRule, case: Case) -> bool:
    inputs = _sample_inputs(case, 2, 70, 2)
    return are_close(_with_gradients(rule, inputs), _with_gradients(in_torch, inputs), _TOLERANCE)


def _trial(rule: DeltaRule, case: Case) -> Trial:
    """Count the FLOPs of the plain recurrence, and twice as many for its backward pass."""
    tokens, heads = (4096, 32) if case.on_gpu else (512, 2)
    flops = 3 * 6 * tokens * heads * case.width * case.value_width
    return Trial(flops, "FLOP", partial(_with_gradients, rule, _sample_inputs(case, 1, tokens, heads)))


def _step_agrees(rule: DeltaRule, case: Case) -> bool:
    return are_close(rule(*_sample_inputs(case, 3, 1, 2)), in_torch(*_sample_inputs(case, 3, 1, 2)), _TOLERANCE)


def _step_trial(rule: DeltaRule, case: Case) -> Trial:
    inputs = _sample_inputs(case, 64 if case.on_gpu else 8, 1, 32)
    return Trial(2 * inputs[5].nbytes, "B", partial(rule, *inputs))


DELTA_RULE = FastPath[DeltaRule](
    "gated delta rule",
    [Candidate("flash-linear-attention", lambda _: in_fla, lambda case: case.has_tensor_cores, _FLA)],
    Candidate("torch's operators", lambda _: in_torch),
    _agrees,
    _trial,
)
DELTA_RULE_STEP = FastPath[DeltaRule](
    "gated delta rule while decoding",
    [Candidate("flash-linear-attention", lambda _: _step_in_fla, lambda case: case.has_tensor_cores, _FLA)],
    Candidate("torch's operators", lambda _: _step_in_place),
    _step_agrees,
    _step_trial,
)
