"""Compressing each block of a few tokens into one entry. Blocks begin at position 0, wherever the chunks do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from longstraw.models.code import family_namespaces
from longstraw.models.fused.rotary import ROTARY_FUNCTION
from longstraw.specs.arithmetic import block_ends
from longstraw.specs.layers import LayerSpec
from longstraw.state.memory import Memory, own_positions, positions_of, preceded

# Takes the states of each block's tokens, `[batch, blocks, tokens, width]`, and the position at which each block
# starts, `[batch or 1, blocks]`. Returns `[batch, blocks, width of an entry]`.
Summary = Callable[[Tensor, Tensor], Tensor]


def keep_blocks(
    next_memory: Callable[[], Memory], states: Tensor, stride: int, reach: int, summarize: Summary
) -> tuple[Tensor, Memory]:
    """Keep an entry for each block that ends among the new tokens. Return those, and the memory that has them all.

    An entry summarizes the `states` of the `reach` tokens through its block's last. A first memory carries so many.
    """
    joined = preceded(next_memory(), states, reach)
    memory = next_memory()
    if memory.decoding:
        entries = summarize(joined[:, None, 1:], positions_of(memory, 1, states.device) + 1 - stride)
    else:
        [(_, past)] = memory.branches()
        own = own_positions(past, states.size(1))
        ends = block_ends(own, stride)
        # Where none ends, one is made up and dropped, so that all ranks build the same graph.
        first, count = (ends.start - own.start + 1, len(ends)) if ends else (0, 1)
        windows = joined.narrow(1, first, (count - 1) * stride + reach).unfold(1, reach, stride).mT
        starts = torch.arange(count, device=states.device).unsqueeze(0) * stride + (ends.start + 1 - stride)
        entries = summarize(windows, starts)[:, : len(ends)]
    (entries,) = memory.keep(entries.to(states.dtype).unsqueeze(1), stride=stride)
    return entries, memory


def last_tokens_spec(reach: int, width: int, has_gradient: bool) -> LayerSpec:
    """Return the spec of the first memory of `keep_blocks`."""
    return LayerSpec("last tokens", carried=reach * width, has_gradient=has_gradient, operations=30, is_part=True)


def rotary_function(module: Any) -> Callable[..., Any]:
    """Return the rotary function of the module's family."""
    return next(names[ROTARY_FUNCTION] for names in family_namespaces(module) if ROTARY_FUNCTION in names)


class GatedPooling:
    """DeepSeek-V4's compressor: each channel of an entry is a softmax-weighted mean over its tokens.

    With projections of twice an entry's width, the first half of each is for the block after its own.
    """

    def __init__(self, module: Any) -> None:
        self._module = module
        self.stride, projected = module.position_bias.shape
        self.reach = self.stride * projected // module.head_dim
        self.state_width = 2 * projected

    def keep(self, next_memory: Callable[[], Memory], hidden_states: Tensor) -> tuple[Tensor, Memory]:
        states = torch.cat([self._module.kv_proj(hidden_states), self._module.gate_proj(hidden_states)], dim=2)
        return keep_blocks(next_memory, states, self.stride, self.reach, self._summarize)

    def rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotate `[batch, tokens, heads, width]`."""
        cos, sin = self._module.rotary_emb(x, position_ids=positions, layer_type="compress")
        return rotary_function(self._module)(x, cos, sin, unsqueeze_dim=2)

    def _summarize(self, windows: Tensor, starts: Tensor) -> Tensor:
        module, stride = self._module, self.stride
        values, gates = windows.chunk(2, dim=3)
        gates = gates + module.position_bias.repeat(self.reach // stride, 1)
        if self.reach > stride:
            width = module.head_dim
            earlier = gates[:, :, :stride, :width].masked_fill((starts <= 0)[..., None, None], -torch.inf)
            gates = torch.cat([earlier, gates[:, :, stride:, width:]], dim=2)
            values = torch.cat([values[:, :, :stride, :width], values[:, :, stride:, width:]], dim=2)
        pooled = (values * gates.softmax(2, dtype=torch.float32).to(values.dtype)).sum(2)
        return self.rotated(module.kv_norm(pooled).unsqueeze(2), starts).squeeze(2)
