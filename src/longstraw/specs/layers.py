"""Descriptions of a model's layers in plain numbers: what they keep of a prompt, and what they compute."""

from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import cycle, islice
from math import ceil
from typing import Self

WIDE_BYTES = 4  # the size of one fp32 element
_SAVED_BYTES_PER_STREAM_ELEMENT = 9  # where hyper-connections norm and mix them, as measured on Qwen4 and DeepSeek-V4


@dataclass(frozen=True)
class Pairs:
    """The work of a layer's forward pass for one pair of a query and a key."""

    flops: int
    reach: int | None = None  # the most keys that a query sees, or None for all earlier ones
    scattered: bool = False  # each query selects its own keys, which are gathered one by one
    unfused: int = 0  # the fp32 elements that a pair makes outside a fused kernel
    tile: tuple[int, int] = (0, 0)  # the most of those elements in one tile, on a CPU and on a GPU
    head_width: int = 64  # a fused kernel's speed depends on it
    in_fp32: bool = False  # whether its products are computed in fp32, whatever the model's dtype
    sums_per_query: int = 0  # the fp32 elements of a query's running results, if they outweigh its layer's graph
    expanded_per_key: int = 0  # the elements of the key that a latent is expanded to
    stride: int = 1  # the tokens that are compressed into one key. `reach` still counts tokens.


@dataclass(frozen=True)
class LayerSpec:
    """The sizes of one token-mixing layer. They count elements in the model's dtype, unless their names say fp32."""

    kind: str
    paged_per_token: int = 0  # the state that is stored for each token, such as keys and values
    carried: int = 0  # the recurrent state at each chunk boundary
    carried_fp32: int = 0
    graph_per_token: int = 0  # what autograd saves
    graph_fp32_per_token: int = 0
    fp32_flops_per_token: int = 0  # besides those of its linear layers
    by_head_per_token: int = 0  # what ranks that divide its heads among them exchange, there and back
    pairs: Pairs | None = None  # None if it does not attend to earlier tokens
    operations: int = 0  # roughly how many ops one call launches
    has_gradient: bool = True
    decode_operations: int = 20  # as `operations`, for one decoded token and without its projections and norms
    operations_per_token: float = 0  # more of a call's ops, for a layer that loops over its tokens
    norms: int = 0  # inside the layer, such as those of its queries and keys
    on_gpu: "LayerSpec | None" = None  # the layer with the GPU's fused kernel for 16 bits, where that differs
    is_part: bool = False  # it is one more state of a layer that has several

    @property
    def window(self) -> int | None:
        """The length of its sliding window in tokens, or None if it has none."""
        if self.pairs is None or self.pairs.scattered:
            return None
        return self.pairs.reach

    @property
    def query_width(self) -> int:
        """The elements in one token's queries, over all heads."""
        if self.pairs is None:
            return 0
        # A pair takes two products of that width, or one in an indexer, which has no values.
        products = 2 if self.has_gradient else 1
        return self.pairs.flops // (2 * products)

    @property
    def sees_all(self) -> bool:
        """Whether it is full attention, which sees every earlier token."""
        return bool(self.pairs and not self.pairs.reach and self.pairs.stride == 1 and self.has_gradient)

    @property
    def keeps_attention(self) -> bool:
        """Whether the read can keep its result for the sweep, which it does where the work is quadratic."""
        return self.sees_all or bool(self.pairs and not self.has_gradient)

    def attention_bytes_per_token(self, item_bytes: int, cp_size: int) -> int:
        """Return the bytes of that result for one token: the output and its LSE, or each rank's selection."""
        if not (self.pairs and self.keeps_attention):
            return 0
        if not self.has_gradient:
            return self.graph_fp32_per_token * WIDE_BYTES * cp_size
        return self.query_width * item_bytes + self.query_width // self.pairs.head_width * WIDE_BYTES

    def graph_bytes_per_token(self, item_bytes: int) -> int:
        """Return the bytes that autograd saves for one token, at `item_bytes` for each element of the model's dtype."""
        return self.graph_per_token * item_bytes + self.graph_fp32_per_token * WIDE_BYTES


@dataclass(frozen=True)
class LayerPlan:
    """A model's layers that keep state, in order, and the widths of what lies between them."""

    layers: tuple[LayerSpec, ...]
    blocks: int  # transformer blocks
    hidden: int
    mlp: int  # the MLP's width. With experts, the summed width of those that a token visits.
    vocabulary: int = 0
    experts_per_token: int = 0
    mlp_tensors: int = 4  # how many tensors of the MLP's width a graph saves
    has_fused_norms: bool = False  # a norm that is not fused saves its input in fp32
    fused_kinds: frozenset[str] = frozenset()  # the kinds of layer that have their `on_gpu` sizes
    streams: int = 1  # the copies of the hidden state that hyper-connections carry from block to block
    mlp_blocks: int = 0  # where a block is either an MLP or a layer that mixes tokens, how many are MLPs

    @property
    def mlps(self) -> int:
        """How many MLPs a token passes through."""
        return self.mlp_blocks or self.blocks

    @property
    def stream_elements(self) -> int:
        """The elements of one token that pass through a hyper-connection, or 0 if there are none."""
        return self.streams * self.hidden if self.streams > 1 else 0

    @property
    def counts(self) -> dict[str, int]:
        """How many layers there are of each kind."""
        return dict(Counter(layer.kind for layer in self.layers if not layer.is_part).most_common())

    @cached_property
    def alike(self) -> Counter[LayerSpec]:
        """The distinct layers, each with its count."""
        return Counter(self.layers)

    def __str__(self) -> str:
        return ", ".join(f"{count} {kind}" for kind, count in self.counts.items())

    def state_bytes_per_token(self, item_bytes: int) -> int:
        """Return the bytes of pages for one token, over all layers."""
        return item_bytes * sum(count * layer.paged_per_token for layer, count in self.alike.items())

    def attention_bytes_per_token(self, item_bytes: int, cp_size: int) -> int:
        """Return the bytes that the read keeps of attention's results for one token, over all layers and ranks."""
        return sum(count * layer.attention_bytes_per_token(item_bytes, cp_size) for layer, count in self.alike.items())

    def with_fused(self, kinds: frozenset[str]) -> Self:
        """Return the plan for a GPU that has the fused kernels of these kinds of layer."""
        layers = list(self.layers)
        for number, layer in enumerate(layers):
            if layer.on_gpu and layer.kind in kinds:
                layers[number] = replace(layer.on_gpu, paged_per_token=layer.paged_per_token)
        return replace(self, layers=tuple(layers), fused_kinds=kinds)

    def as_observed(self, calls: int, paged_per_token: int) -> Self:
        """Return the plan corrected by a real pass, which made `calls` layer calls and stored `paged_per_token`.

        A few families run their layers more than once, or keep more than their config shows.
        """
        layers = list(islice(cycle(self.layers), calls))
        expected = sum(layer.paged_per_token for layer in layers)
        scale = Fraction(paged_per_token, expected or 1)
        scaled = [replace(layer, paged_per_token=ceil(layer.paged_per_token * scale)) for layer in layers]
        return replace(self, layers=tuple(scaled))

    def boundary_bytes(self, item_bytes: int) -> int:
        """Return the bytes of recurrent state at one chunk boundary, over all layers."""
        counts = self.alike.items()
        return sum(count * (layer.carried * item_bytes + layer.carried_fp32 * WIDE_BYTES) for layer, count in counts)

    def graph_bytes_per_token(self, item_bytes: int) -> int:
        """Return the bytes that autograd saves for one token, with LoRA on every linear layer."""
        # The norm before each half of a block saves its input and its output, and so does each expert.
        norm_input_item_bytes = item_bytes if self.has_fused_norms else WIDE_BYTES
        norm_bytes = self.hidden * (norm_input_item_bytes + item_bytes)
        norm_bytes += self.stream_elements * _SAVED_BYTES_PER_STREAM_ELEMENT
        norms = self.blocks if self.mlp_blocks else 2 * self.blocks
        mlp_bytes = (self.mlp_tensors * self.mlp + 2 * self.experts_per_token * self.hidden) * item_bytes
        mixing_bytes = sum(count * layer.graph_bytes_per_token(item_bytes) for layer, count in self.alike.items())
        return norms * norm_bytes + self.mlps * mlp_bytes + mixing_bytes
