"""Mamba-2 (Nemotron-H, Granite 4, Falcon-H1, Bamba, Zamba2): a short convolution, then the selective state space."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus
from transformers.activations import ACT2FN

from longstraw.attention.delta_rule import BLOCK
from longstraw.attention.state_space import next_token, scan
from longstraw.models.layers.convolution import convolve
from longstraw.models.layers.kind import Layer, has_parts, require_plain_convolution
from longstraw.specs.layers import LayerSpec
from longstraw.state.memory import Memory
from longstraw.state.pages import accumulation_dtype


class Mamba2(Layer):
    """The layer kind of Mamba-2.

    Carries the convolution's last inputs and each head's state. Ranks divide the heads, each with all tokens.
    """

    layer_types = ("linear_attention", "mamba", "hybrid")
    has_convolution = True
    decodes_from_tables = True

    def __init__(self, module: Any, config: Any) -> None:
        super().__init__(module, config)
        require_plain_convolution(module)
        self._activation = ACT2FN[module.activation]
        self._inner = module.num_heads * module.head_dim
        self._shared = 2 * module.n_groups * module.ssm_state_size  # the channels of B and C

    @staticmethod
    def matches(module: Any) -> bool:
        sizes = ("num_heads", "head_dim", "n_groups", "ssm_state_size")
        return has_parts(module, "in_proj", "conv1d", "A_log", "D", "dt_bias", "out_proj", *sizes)

    def spec(self) -> LayerSpec:
        module = self.module
        channels, _, taps = module.conv1d.weight.shape
        state = self._inner * module.ssm_state_size
        # The scan and its norm save about eight tensors of the heads' width, two triangles, and states for each block.
        in_scan = 8 * self._inner + self._shared + 2 * module.num_heads * BLOCK + 2 * state // BLOCK
        spec = LayerSpec(
            "Mamba-2",
            carried=channels * (taps - 1),
            carried_fp32=state,
            graph_per_token=4 * channels + 2 * self._inner,
            graph_fp32_per_token=in_scan,
            fp32_flops_per_token=BLOCK * (2 * self._inner + self._shared) + 4 * state,
            by_head_per_token=2 * self._inner + self._shared,
            operations=110,
            operations_per_token=1 / BLOCK,
            decode_operations=40,
        )
        # The kernel of mamba-ssm saves its inputs and its output in 16 bits. The norm's tensors remain.
        fused = replace(spec, graph_fp32_per_token=5 * self._inner, fp32_flops_per_token=0, operations_per_token=0)
        return replace(spec, on_gpu=replace(fused, operations=60, decode_operations=30))

    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        return {"forward": partial(self._forward, next_memory)}

    def _forward(self, next_memory: Callable[[], Memory], hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        module, memory = self.module, next_memory()
        heads, width, size = module.num_heads, module.head_dim, module.ssm_state_size
        gate, inputs, dt = self._project(hidden_states).split([self._inner, self._inner + self._shared, heads], dim=2)
        wide = accumulation_dtype(inputs.dtype)
        dt = softplus(dt.to(wide) + module.dt_bias).clamp(*module.time_step_limit or (0, inf))

        shard = memory.share
        weight, bias = module.conv1d.weight, module.conv1d.bias
        own_heads = shard.own_heads(torch.arange(heads, device=dt.device), 0)
        if not shard.is_alone:  # exchange this rank's tokens of all heads for all tokens of its own heads
            x, shared = inputs.split([self._inner, self._shared], dim=2)
            inputs = torch.cat([shard.by_head(x.unflatten(2, (heads, width))).flatten(2), shard.everywhere(shared)], 2)
            dt = shard.by_head(dt)
            channels = torch.arange(len(weight), device=dt.device)
            of_own_heads = channels[: self._inner].view(heads, -1)[own_heads].flatten()
            own_channels = torch.cat([of_own_heads, channels[self._inner :]])
            weight = weight[own_channels]
            if bias is not None:
                bias = bias[own_channels]

        recalled = memory.recall(inputs, dt, module.A_log, *module.conv1d.parameters())
        if recalled:
            last_inputs, state = recalled
        else:
            last_inputs = inputs.new_zeros(len(inputs), weight.size(2) - 1, inputs.size(2))
            state = inputs.new_zeros(len(inputs), len(own_heads), width, size, dtype=wide)
        inputs = torch.cat([last_inputs, inputs], dim=1)
        mixed = self._activation(convolve(inputs, weight, bias)).to(inputs.dtype)
        x, shared = mixed.tensor_split([len(own_heads) * width], dim=2)
        b_and_c = shared.unflatten(2, (2, -1, size))
        if not shard.is_alone:  # its heads need not be whole groups
            b_and_c = b_and_c[:, :, :, own_heads // (heads // module.n_groups)]
        a, d = (shard.own_heads(each, 0) for each in (-module.A_log.to(wide).exp(), module.D.to(wide)))
        recurrence = next_token if memory.decoding else scan
        out, state = recurrence(x.unflatten(2, (-1, width)), dt, a, b_and_c[:, :, 0], b_and_c[:, :, 1], d, state)
        memory.carry(inputs[:, dt.size(1) :], state)

        out = shard.by_token(out, heads).flatten(2)
        out = module.norm(out, gate) if getattr(module, "mamba_rms_norm", True) else out * silu(gate)
        return module.out_proj(out.to(hidden_states.dtype))

    def _project(self, hidden_states: Tensor) -> Tensor:
        module = self.module
        if has_parts(module, "mup_vector"):  # Falcon-H1 scales the input, and each part of the output
            return module.in_proj(hidden_states * module.ssm_in_multiplier) * module.mup_vector
        return module.in_proj(hidden_states)
