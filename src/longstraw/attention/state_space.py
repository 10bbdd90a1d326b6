"""The selective state space of Mamba-2 (arXiv 2405.21060), from a given state.

With S a head's `[width, state size]` state, each token does

    S = exp(dt A) S + (dt x) outer B;   out = S C + D x

The heads of a group share B and C.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from longstraw.attention.delta_rule import BLOCK, decay_between
from longstraw.attention.recurrence import Library, Recurrence, chunk_path, step_path
from longstraw.kernels.probing import seeded_normal
from longstraw.kernels.registry import Case, Package
from longstraw.state.pages import accumulation_dtype

_MAMBA = Package("mamba_ssm", "pip install --no-build-isolation mamba-ssm")
_LIBRARY_BLOCK = 128  # tokens that its kernel solves together


def scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output, shaped like `x`, and the last state.

    `x` is `[batch, tokens, heads, width]`, and `b` and `c` are `[batch, tokens, groups, state size]`. The others are in
    fp32 or wider: `dt` is `[batch, tokens, heads]`, `a` and `d` are `[heads]`, and `state` has a row for each of `x`.
    """
    kernel: Recurrence = in_torch
    if x.size(1) > 1:
        kernel = SCAN.choose(Case(x.device, x.dtype, b.size(3), x.size(3)))
    with torch.autocast(x.device.type, enabled=False):
        return kernel(x, dt, a, b, c, d, state)


def next_token(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `scan` for one token with no gradient. It may overwrite `state` with the next state."""
    with torch.autocast(x.device.type, enabled=False):
        return SCAN_STEP.choose(Case(x.device, x.dtype, b.size(3), x.size(3)))(x, dt, a, b, c, d, state)


def in_torch(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Solve a block of tokens at once, so that only the states between blocks are computed in sequence.

    In a block that starts from S, let G be the running sum of dt A. Then token i gives

        exp(G_i) S C_i + sum_{j <= i} exp(G_i - G_j) (C_i . B_j) dt_j x_j.
    """
    tokens, groups = x.size(1), b.size(2)
    size = min(BLOCK, tokens)

    def in_blocks(tensor: Tensor) -> Tensor:
        """Return `[batch, blocks, groups, its heads or 1, size, width]`. Padding, with dt = 0, does nothing."""
        padded = pad(tensor.to(state.dtype), (0, 0, 0, 0, 0, -tokens % size))
        return padded.unflatten(2, (groups, -1)).unflatten(1, (-1, size)).permute(0, 1, 3, 4, 2, 5)

    written = in_blocks(x * dt.unsqueeze(3))
    sums = in_blocks((dt * a).unsqueeze(3)).cumsum(4)
    b, c = in_blocks(b), in_blocks(c)
    from_start = sums.exp()
    # A group's heads lie side by side in the rows of one matrix, so that B and C are not copied for each head.
    added = (written * (sums[..., -1:, :] - sums).exp()).mT.flatten(3, 4) @ b.squeeze(3)
    added = added.view(*added.shape[:2], *state.shape[1:])

    states = []  # S of each block
    for block_added, block_decay in zip(added.unbind(1), from_start[..., -1:, :].flatten(2, 3).unbind(1), strict=True):
        states.append(state)
        state = block_added.addcmul(state, block_decay)
    from_state = torch.stack(states, 1).view(*added.shape[:2], groups, -1, b.size(5)) @ c.squeeze(3).mT
    out = (c @ b.mT * decay_between(sums)) @ written + from_state.unflatten(3, (-1, x.size(3))).mT * from_start
    out = out.permute(0, 1, 4, 2, 3, 5).flatten(3, 4).flatten(1, 2)[:, :tokens]
    return out.addcmul(x, d.unsqueeze(1)).to(x.dtype), state


def _step_in_place(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    batch, _, groups, size = b.shape
    state.mul_((dt * a).exp().view(batch, -1, 1, 1))
    by_group = state.view(batch, groups, -1, size)
    by_group.addcmul_((x * dt.unsqueeze(3)).reshape(batch, groups, -1, 1), b.transpose(1, 2))
    out = (by_group @ c.permute(0, 2, 3, 1).to(state.dtype)).view(x.shape)
    return out.addcmul_(x, d.unsqueeze(1)).to(x.dtype), state


def in_library(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `scan` with the Triton kernel of mamba-ssm."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    return mamba_chunk_scan_combined(
        x, dt, a, b, c, chunk_size=_LIBRARY_BLOCK, D=d, initial_states=state.contiguous(), return_final_states=True
    )


def step_in_library(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `next_token` with the Triton kernel of mamba-ssm, which takes dt, A and D for each channel."""
    from mamba_ssm.ops.triton.selective_state_update import selective_state_update

    x, dt = x.squeeze(1), dt.mT.expand(-1, -1, x.size(3))
    a, d = a.view(-1, 1, 1).expand(state.shape[1:]), d.view(-1, 1).expand(x.shape[1:])
    bias = d.new_zeros(len(d), 1).expand_as(d)  # the kernel reads its strides even if it has none
    return selective_state_update(state, x, dt, a, b.squeeze(1), c.squeeze(1), d, dt_bias=bias).unsqueeze(1), state


def _sample_inputs(case: Case, batch: int, tokens: int, heads: int) -> list[Tensor]:
    draw = seeded_normal(case.device, accumulation_dtype(case.dtype))
    x = draw(batch, tokens, heads, case.value_width).to(case.dtype)
    b, c = draw(2, batch, tokens, 1, case.width).to(case.dtype)
    dt, a = draw(batch, tokens, heads).sigmoid(), draw(heads).sigmoid() / -10
    return [x, dt, a, b, c, draw(heads), draw(batch, heads, case.value_width, case.width)]


SCAN = chunk_path("Mamba-2 scan", Library("mamba-ssm", _MAMBA, in_library), in_torch, _sample_inputs)
SCAN_STEP = step_path(
    "Mamba-2 scan", Library("mamba-ssm", _MAMBA, step_in_library), _step_in_place, in_torch, _sample_inputs
)
