"""Choosing the chunk size from a model's shape and the memory that is free."""

from dataclasses import dataclass
from typing import Any, Self

# Both are indexed by "on a GPU". A CPU is fastest while a chunk's tensors stay in its cache; a GPU needs
# thousands of tokens to hide the launch of each kernel.
LARGEST_CHUNK = {False: 512, True: 8192}
PAGE_SIZE = {False: 4096, True: 32768}
SMALLEST_CHUNK = 64


@dataclass(frozen=True)
class ModelSpec:
    """A stack of full-attention layers, by the widths that decide its memory."""

    layers: int
    hidden: int
    mlp: int
    heads: int
    key_heads: int
    head_width: int

    @classmethod
    def from_config(cls, config: Any) -> Self:
        hidden, heads = config.hidden_size, config.num_attention_heads
        return cls(
            layers=config.num_hidden_layers,
            hidden=hidden,
            mlp=getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None) or 4 * hidden,
            heads=heads,
            key_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_width=getattr(config, "head_dim", None) or hidden // heads,
        )

    def state_bytes_per_token(self, item_bytes: int) -> int:
        """A key and a value in each layer."""
        return self.layers * 2 * self.key_heads * self.head_width * item_bytes

    def graph_bytes_per_token(self, item_bytes: int) -> int:
        """An estimate of what autograd saves when every weight is trained.

        A layer saves an fp32 input and two outputs for each of its two norms, the attention's query, key,
        value and output, and four tensors of the gated MLP.
        """
        attention = 2 * (self.heads + self.key_heads) * self.head_width
        return self.layers * (2 * self.hidden * 4 + (4 * self.hidden + attention + 4 * self.mlp) * item_bytes)


def choose_chunk_size(spec: ModelSpec, item_bytes: int, spare_bytes: int, on_gpu: bool) -> int:
    """The largest power of two whose graph fits half of `spare_bytes`; the rest is for logits and temporaries."""
    chunk = LARGEST_CHUNK[on_gpu]
    while chunk > SMALLEST_CHUNK and chunk * spec.graph_bytes_per_token(item_bytes) > spare_bytes / 2:
        chunk //= 2
    return chunk
