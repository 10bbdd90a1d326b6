"""Gated DeltaNet (Qwen3.5 and later) and Kimi Delta Attention: a short convolution, then the gated delta rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from longstraw.attention.delta_rule import BLOCK, delta_rule, next_token
from longstraw.models.layers.convolution import convolve
from longstraw.models.layers.kind import Layer, has_parts, require_plain_convolution
from longstraw.models.refusal import refuse
from longstraw.specs.layers import LayerSpec
from longstraw.state.memory import Memory
from longstraw.state.pages import accumulation_dtype

# Each [batch, tokens, ...]: queries, keys and values side by side; the output's gate; beta's logits; the decay's input.
Projections = tuple[Tensor, Tensor, Tensor, Tensor]


def _project_joined(module: Any, x: Tensor) -> Projections:
    return module.in_proj_qkv(x), module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)


def _project_grouped_by_head(module: Any, x: Tensor) -> Projections:
    *qkv, gate, b, a = module.fix_query_key_value_ordering(module.in_proj_qkvz(x), module.in_proj_ba(x))
    return torch.cat([part.flatten(2) for part in qkv], dim=2), gate, b, a


def _qkv_side_by_side(module: Any, x: Tensor) -> Tensor:
    return torch.cat([module.q_proj(x), module.k_proj(x), module.v_proj(x)], dim=2)


def _project_apart(module: Any, x: Tensor) -> Projections:
    return _qkv_side_by_side(module, x), module.g_proj(x), module.b_proj(x), module.a_proj(x)


def _project_with_low_rank_gate(module: Any, x: Tensor) -> Projections:
    return _qkv_side_by_side(module, x), module.g_b_proj(module.g_a_proj(x)), module.b_proj(x), x


def _project_with_full_gate(module: Any, x: Tensor) -> Projections:
    return _qkv_side_by_side(module, x), module.g_proj(x), module.b_proj(x), x


@dataclass(frozen=True)
class _ProjectionLayout:
    """One way in which checkpoints divide the layer into parts, by the parts' names."""

    marker: str  # a part that only this layout has
    project: Callable[[Any, Tensor], Projections]
    norm: str
    output: str


_LAYOUTS = (
    _ProjectionLayout("in_proj_qkv", _project_joined, "norm", "out_proj"),
    _ProjectionLayout("in_proj_qkvz", _project_grouped_by_head, "norm", "out_proj"),
    _ProjectionLayout("a_proj", _project_apart, "o_norm", "o_proj"),
    _ProjectionLayout("g_a_proj", _project_with_low_rank_gate, "o_norm", "o_proj"),
    _ProjectionLayout("g_proj", _project_with_full_gate, "o_norm", "o_proj"),
)


def _layout_of(module: Any) -> _ProjectionLayout:
    matching = [layout for layout in _LAYOUTS if has_parts(module, layout.marker, layout.norm, layout.output)]
    if not matching:
        refuse(f"the projections of {type(module).__name__} are laid out in a way that is not implemented")
    return matching[0]


class GatedDeltaNet(Layer):
    """The layer kind of Gated DeltaNet.

    Carries the convolution's last inputs and each head's state. Ranks divide the heads, each with all tokens.
    """

    layer_types = ("linear_attention",)
    has_convolution = True
    decodes_from_tables = True

    def __init__(self, module: Any, config: Any) -> None:
        super().__init__(module, config)
        self._layout = _layout_of(module)
        require_plain_convolution(module)
        self._key_heads, self._heads, self._key_width, self._value_width = self._sizes()
        self._activation = ACT2FN[module.activation]

    @staticmethod
    def matches(module: Any) -> bool:
        parts = ("conv1d", "A_log", "dt_bias", "num_v_heads", "head_k_dim", "head_v_dim", "key_dim", "value_dim")
        return has_parts(module, *parts)

    def _sizes(self) -> tuple[int, int, int, int]:
        """Return how many key heads and value heads there are, and their widths."""
        module = self.module
        return module.key_dim // module.head_k_dim, module.num_v_heads, module.head_k_dim, module.head_v_dim

    def _decay(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """Return g, the logarithm of the decay."""
        return -self.module.A_log.to(dtype).exp() * softplus(inputs.to(dtype) + self.module.dt_bias)

    def spec(self) -> LayerSpec:
        channels, _, taps = self.module.conv1d.weight.shape
        heads, key, value = self._heads, self._key_width, self._value_width
        state = heads * key * value
        # The rule and its norm save about ten key-sized and ten value-sized tensors, and a state for each block.
        rule = heads * (10 * key + 10 * value + 7 * BLOCK) + 2 * state // BLOCK
        spec = LayerSpec(
            "recurrent",
            carried=channels * (taps - 1),
            carried_fp32=state,
            graph_per_token=2 * channels + 2 * heads * value,
            graph_fp32_per_token=rule,
            fp32_flops_per_token=heads * BLOCK * (5 * key + 3 * value) + 6 * state,
            by_head_per_token=2 * heads * (key + value),
            operations=140,
            operations_per_token=4 / BLOCK,
            decode_operations=45,
        )
        # flash-linear-attention saves its inputs and each block's solution in 16 bits. The norm's tensors remain.
        fused = replace(
            spec,
            graph_per_token=spec.graph_per_token + heads * (3 * key + 2 * value + BLOCK),
            graph_fp32_per_token=4 * heads * value,
            fp32_flops_per_token=0,
            operations=70,
            operations_per_token=0,
            decode_operations=30,
        )
        return replace(spec, on_gpu=fused)

    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        return {"forward": partial(self._forward, next_memory)}

    def _forward(self, next_memory: Callable[[], Memory], hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        module, memory = self.module, next_memory()
        batch, tokens, _ = hidden_states.shape
        qkv, gate, b, a = self._layout.project(module, hidden_states)
        wide = accumulation_dtype(qkv.dtype)
        beta = b.sigmoid()
        if getattr(module, "allow_neg_eigval", False):
            beta = beta * 2
        g = self._decay(a, wide)

        shard = memory.share
        weight, bias = module.conv1d.weight, module.conv1d.bias
        if not shard.is_alone:  # exchange this rank's tokens of all heads for all tokens of its own heads
            channels = self._channels(qkv.device)
            qkv = shard.by_head(qkv[:, :, channels]).flatten(2)
            g = shard.by_head(g)
            beta = shard.by_head(beta)
            own_channels = shard.own_heads(channels, 0).flatten()
            weight = weight[own_channels]
            if bias is not None:
                bias = bias[own_channels]

        recalled = memory.recall(qkv, beta, g, *module.conv1d.parameters())
        if recalled:
            last_inputs, state = recalled
        else:
            last_inputs = qkv.new_zeros(batch, weight.size(2) - 1, qkv.size(2))
            state = qkv.new_zeros(batch, g.size(2), self._key_width, self._value_width, dtype=wide)
        qkv = torch.cat([last_inputs, qkv], dim=1)
        mixed = self._activation(convolve(qkv, weight, bias)).to(qkv.dtype)
        q, k, v = self._split_all_heads(mixed) if shard.is_alone else self._split_own_heads(mixed)
        rule = next_token if memory.decoding else delta_rule
        out, state = rule(q, k, v, g, beta, state)
        memory.carry(qkv[:, g.size(1) :], state)

        out = shard.by_token(out, self._heads)
        norm, output = getattr(module, self._layout.norm), getattr(module, self._layout.output)
        out = norm(out.reshape(-1, self._value_width), gate.reshape(-1, self._value_width))
        return output(out.view(batch, tokens, -1))

    def _split_all_heads(self, qkv: Tensor) -> Sequence[Tensor]:
        """Split the stock order of channels into q, k and v, each `[batch, tokens, value heads, width]`."""
        keys = self._key_heads * self._key_width
        q, k, v = qkv.tensor_split([keys, 2 * keys], dim=2)
        q = q.unflatten(2, (-1, self._key_width))
        k = k.unflatten(2, (-1, self._key_width))
        repeats = self._heads // k.size(2)
        q = q.repeat_interleave(repeats, dim=2)
        k = k.repeat_interleave(repeats, dim=2)
        return q, k, v.unflatten(2, (-1, self._value_width))

    def _channels(self, device: torch.device) -> Tensor:
        """Return, as `[value heads, width]`, the convolution's channels that hold each head's query, key and value."""
        numbers = torch.arange(len(self.module.conv1d.weight), device=device)
        return torch.cat(list(self._split_all_heads(numbers.view(1, 1, -1))), dim=3)[0, 0]

    def _split_own_heads(self, qkv: Tensor) -> Sequence[Tensor]:
        """Split channels that are in the order of `_channels` into q, k and v."""
        widths = [self._key_width, self._key_width, self._value_width]
        return qkv.unflatten(2, (-1, sum(widths))).split(widths, dim=3)


class KimiDelta(GatedDeltaNet):
    """The layer kind of Kimi Delta Attention (Kimi Linear), which has a decay for each channel of a key."""

    @staticmethod
    def matches(module: Any) -> bool:
        return has_parts(module, "conv1d", "forget_gate", "b_proj", "num_heads", "head_dim")

    def _sizes(self) -> tuple[int, int, int, int]:
        return self.module.num_heads, self.module.num_heads, self.module.head_dim, self.module.head_dim

    def _decay(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        return self.module.forget_gate(inputs).to(dtype)

    def spec(self) -> LayerSpec:
        plain, keys = super().spec(), self._heads * self._key_width
        assert plain.on_gpu
        fused = replace(
            plain.on_gpu, kind="Kimi delta", graph_fp32_per_token=plain.on_gpu.graph_fp32_per_token + 4 * keys
        )
        # Each of the six sizes of a block's squares saves decays and decayed keys, in place of whole triangles.
        saved = plain.graph_fp32_per_token + 20 * keys - 5 * BLOCK * self._heads
        return replace(plain, kind=fused.kind, graph_fp32_per_token=saved, operations=260, on_gpu=fused)
