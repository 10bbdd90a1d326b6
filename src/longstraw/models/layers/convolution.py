"""Layers that look back over only a few tokens. Each carries its last inputs, and runs its own stock forward."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from longstraw.models.code import family_namespaces
from longstraw.models.layers.kind import Layer, has_parts
from longstraw.models.patching import replaced
from longstraw.models.refusal import refuse
from longstraw.specs.layers import LayerSpec
from longstraw.state.memory import Memory, preceded

STOCK_CONVOLUTION = "causal_conv1d_fn"  # its name in each of transformers' modeling files


def convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None, dilation: int = 1) -> Tensor:
    """Convolve each channel of `[batch, tokens, channels]` alone, with no padding, in the weight's dtype.

    Seen as an image with channels last, `inputs` needs no copy.
    """
    image = inputs.to(weight.dtype).unsqueeze(1).permute(0, 3, 1, 2)
    out = torch.conv2d(image, weight.unsqueeze(2), bias, dilation=(1, dilation), groups=inputs.size(2))
    return out.squeeze(2).transpose(1, 2)


class ShortConvolution(Layer):
    """The layer kind of a short causal convolution of each channel (LFM2), whatever gates surround it."""

    layer_types = ("conv", "hybrid", "hybrid_sliding")
    has_convolution = True
    decodes_from_tables = True

    @staticmethod
    def matches(module: Any) -> bool:
        convolutions = _convolutions_in(module)
        if len(convolutions) != 1 or has_parts(module, "A_log"):  # that would be a recurrence too
            return False
        is_by_channel = convolutions[0].groups == convolutions[0].in_channels
        return is_by_channel and any(STOCK_CONVOLUTION in names for names in family_namespaces(module))

    def spec(self) -> LayerSpec:
        (convolution,) = _convolutions_in(self.module)
        channels, _, taps = convolution.weight.shape
        return LayerSpec(
            "convolution",
            carried=channels * (taps - 1) * convolution.dilation[0],
            graph_per_token=6 * channels,  # with the two gates of LFM2
            operations=25,
            decode_operations=12,
        )

    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        return {"forward": partial(self._forward, next_memory)}

    def _forward(self, next_memory: Callable[[], Memory], *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            for namespace in family_namespaces(self.module):
                undo.enter_context(replaced(namespace, STOCK_CONVOLUTION, partial(_convolve_on, next_memory)))
            return type(self.module).forward(self.module, *args, **kwargs)


def _convolutions_in(module: nn.Module) -> list[nn.Conv1d]:
    return [child for child in module.children() if isinstance(child, nn.Conv1d)]


def _convolve_on(
    next_memory: Callable[[], Memory],
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_kwargs: Any,
) -> Tensor:
    """Stand in for the stock convolution, which takes `[batch, channels, tokens]`."""
    joined = preceded(next_memory(), inputs.mT, (weight.size(1) - 1) * dilation)
    out = convolve(joined, weight.unsqueeze(1), bias, dilation).mT
    return (ACT2FN[activation](out) if activation else out).to(inputs.dtype)


class ConvolvedProjection(Layer):
    """The layer kind of queries and keys that are convolved, beside values that are delayed by a token (Zaya)."""

    layer_types = ShortConvolution.layer_types
    has_convolution = True
    decodes_from_tables = True

    def __init__(self, module: Any, config: Any) -> None:
        super().__init__(module, config)
        if config.attention_bias:  # tokens of zeros before the first would not be projected to zeros
            refuse("its convolved queries and keys have a bias")
        self._count = max(1, module.conv_kernel_size)

    @staticmethod
    def matches(module: Any) -> bool:
        return has_parts(module, "conv_qk_depthwise", "conv_qk_grouped", "v_proj_delayed", "conv_kernel_size")

    def spec(self) -> LayerSpec:
        width, channels = self.module.hidden_size, self.module.conv_qk_grouped.in_channels
        return LayerSpec(
            "convolution", carried=self._count * width, graph_per_token=width + 3 * channels, operations=40
        )

    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        return {"forward": partial(self._forward, next_memory)}

    def _forward(self, next_memory: Callable[[], Memory], hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
        joined = preceded(next_memory(), hidden_states, self._count)
        return tuple(part[:, self._count :] for part in type(self.module).forward(self.module, joined, None))


class NgramEmbedding(Layer):
    """The layer kind of embeddings that are looked up by a hash of the last few tokens (Qwen4-Exp)."""

    decodes_from_tables = True

    @staticmethod
    def matches(module: Any) -> bool:
        return has_parts(module, "ngram_embedding", "context_len", "eos_token_id")

    def spec(self) -> LayerSpec:
        return LayerSpec("n-gram embedding", carried_fp32=self.module.context_len, operations=60, decode_operations=60)

    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        return {"forward": partial(self._forward, next_memory)}

    def _forward(self, next_memory: Callable[[], Memory], input_ids: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        """State begins as zeros, and the text as if after end tokens. So ids are carried less the end token's."""
        module = self.module
        joined = preceded(next_memory(), (input_ids - module.eos_token_id).float().unsqueeze(2), module.context_len)
        ids = joined.squeeze(2).long() + module.eos_token_id
        return type(module).forward(module, ids, None)[:, module.context_len :]
