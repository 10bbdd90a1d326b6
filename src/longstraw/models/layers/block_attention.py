"""Attention over blocks of tokens: those that an indexer selects (Qwen4), or their compressed entries (DeepSeek-V4)."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from longstraw.attention.compressed import Blocks, compressed_attention
from longstraw.attention.kernel import Scoring
from longstraw.attention.paged import paged_attention
from longstraw.attention.sparse import SelectedPositions, selected_attention
from longstraw.models.layers.attention import ATTEND, Attention, require_plain
from longstraw.models.layers.block_indexers import CompressedIndexer, MeanBlockIndexer
from longstraw.models.layers.blocks import GatedPooling, last_tokens_spec
from longstraw.models.layers.indexer import selection_of
from longstraw.models.layers.kind import Layer, has_parts
from longstraw.models.layers.latent import sparse_spec
from longstraw.models.layers.masks import window_of
from longstraw.models.refusal import refuse
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.layers import LayerSpec, Pairs
from longstraw.state.memory import Memory


class BlockSparseAttention(Attention):
    """The layer kind of grouped-query attention over an indexer's selection.

    Each key head has pages of its own, which hold a token's value and then its key. That is a latent to the sparse
    kernels, once the queries have zeros in the value's place.
    """

    @staticmethod
    def matches(module: Any) -> bool:
        return Attention.matches(module) and MeanBlockIndexer.matches(getattr(module, "indexer", None))

    def spec(self) -> LayerSpec:
        """Return the spec of one key head."""
        module, whole = self.module, super().spec()
        heads, width, selected = module.num_key_value_groups, 2 * module.head_dim, module.indexer.token_budget
        spec = LayerSpec(
            "block-sparse attention",
            paged_per_token=width,
            graph_per_token=whole.graph_per_token // self._key_heads + heads * width,
            graph_fp32_per_token=(whole.graph_fp32_per_token + selected) // self._key_heads,
            operations=whole.operations,
            decode_operations=70,
            norms=1,
        )
        return sparse_spec(spec, Pairs(3 * heads * width, selected, scattered=True), heads, width)

    def specs(self) -> list[LayerSpec]:
        return [self.spec(), *[_as_part(self.spec())] * (self._key_heads - 1)]

    @property
    def _key_heads(self) -> int:
        return self._outputs_of("k_proj") // self.module.head_dim

    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        return {ATTEND: partial(_attend_by_key_head, next_memory)}


def _attend_by_key_head(
    next_memory: Callable[[], Memory],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    _mask: Any,  # it only repeats the selection
    scaling: float,
    indices: Tensor,
    **arguments: Any,
) -> Tensor:
    require_plain(arguments)
    selection, width = selection_of(indices), v.size(3)
    assert selection is not None
    memories = [next_memory() for _ in range(k.size(1))]
    by_head = torch.cat([v, k], dim=3).split(1, dim=1)
    kept = [memory.keep(latents) for memory, latents in zip(memories, by_head, strict=True)]
    outputs = []
    for queries, (latents,), memory in zip(q.chunk(k.size(1), dim=1), kept, memories, strict=True):
        outputs.append(selected_attention(pad(queries, (width, 0)), latents, selection, memory, scaling, width))
    return torch.cat(outputs, dim=2)


class CompressedAttention(Layer):
    """The layer kind of DeepSeek-V4's attention: a sliding window of latents, and in most layers compressed blocks.

    The module's own forward runs. Its compressor is replaced by one that hands the blocks to the attention function.
    """

    layer_types = ("compressed_sparse_attention", "heavily_compressed_attention")
    decodes_from_tables = True

    def __init__(self, module: Any, config: Any) -> None:
        super().__init__(module, config)
        compressor = module.compressor
        if compressor is not None and not has_parts(compressor, "position_bias", "overlap_groups", "rotary_emb"):
            refuse(f"{type(compressor).__name__} compresses keys in a way that is not implemented")
        self._pooling = None if compressor is None else GatedPooling(compressor)
        self._indexer = getattr(compressor, "indexer", None)
        if self._indexer is not None and not CompressedIndexer.matches(self._indexer):
            refuse(f"{type(self._indexer).__name__} selects keys in a way that is not implemented")

    @staticmethod
    def matches(module: Any) -> bool:
        parts = ("kv_proj", "sinks", "sliding_window", "num_heads", "head_dim")
        return Attention.matches(module) and hasattr(module, "compressor") and has_parts(module, *parts)

    def spec(self) -> LayerSpec:
        """Return the spec of the window, with the graph of the whole layer."""
        module, width = self.module, self.module.head_dim
        queries = module.num_heads * width
        return LayerSpec(
            "compressed attention" if self._pooling else "sliding attention",
            paged_per_token=width,
            graph_per_token=4 * queries + 4 * width,
            graph_fp32_per_token=queries + width,
            pairs=Pairs(4 * queries, module.sliding_window, head_width=width),
            operations=130,
            decode_operations=70,
            norms=2,
        )

    def specs(self) -> list[LayerSpec]:
        pooling, heads, width = self._pooling, self.module.num_heads, self.module.head_dim
        if pooling is None:
            return [self.spec()]
        pairs = Pairs(4 * heads * width, head_width=width, stride=pooling.stride)
        blocks = LayerSpec(
            "compressed blocks",
            paged_per_token=ceil_div(width, pooling.stride),
            graph_per_token=pooling.state_width,
            graph_fp32_per_token=pooling.state_width // 2,
            pairs=pairs,
            operations=60,
            decode_operations=70,
        )
        if self._indexer is not None:
            selected = replace(pairs, reach=self._indexer.index_topk * pooling.stride, scattered=True)
            blocks = sparse_spec(blocks, selected, heads, width)
        return [last_tokens_spec(pooling.reach, pooling.state_width, has_gradient=True), _as_part(blocks), self.spec()]

    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        handed: list[Blocks] = []  # from the compressor to the attention call that follows it
        patches: dict[str, Any] = {ATTEND: partial(self._attend, next_memory, handed)}
        if self._pooling:
            patches["compressor"] = partial(self._compress, next_memory, handed)
        return patches

    def _compress(
        self,
        next_memory: Callable[[], Memory],
        handed: list[Blocks],
        hidden_states: Tensor,
        q_residual: Tensor,
        position_ids: Tensor,
        *_args: Any,
        **_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        """Keep the new blocks. The stock forward gets no entries to append, and no mask for them."""
        assert self._pooling
        entries, memory = self._pooling.keep(next_memory, hidden_states)
        selection = None
        if self._indexer is not None:
            selection = selection_of(self._indexer(hidden_states, q_residual, position_ids))
        assert not isinstance(selection, SelectedPositions)
        handed[:] = [Blocks(entries, memory, self._pooling.stride, selection)]
        return entries.detach()[:, :, :0], entries.new_empty(1, 0, 0, dtype=torch.bool)

    def _attend(
        self,
        next_memory: Callable[[], Memory],
        handed: list[Blocks],
        q: Tensor,
        latents: Tensor,
        _values: Tensor,
        mask: Any,
        scaling: float,
        sliding_window: int,
        s_aux: Tensor,
        **arguments: Any,
    ) -> Tensor:
        require_plain(arguments)
        blocks = handed.pop() if self._pooling else None
        memory = next_memory()
        (latents,) = memory.keep(latents)
        if blocks is None:
            return paged_attention(
                q, latents, latents, memory, Scoring(scaling, window_of(mask, sliding_window)), s_aux
            )
        return compressed_attention(q, latents, memory, blocks, Scoring(scaling, sliding_window), s_aux)


def _as_part(spec: LayerSpec) -> LayerSpec:
    return replace(spec, is_part=True, on_gpu=spec.on_gpu and replace(spec.on_gpu, is_part=True))
