"""Indexers that score whole blocks of tokens. Each keeps one key for a block, which has no gradient."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from longstraw.attention.decode.sparse import select_while_decoding
from longstraw.attention.selected.kernel import NO_KEY
from longstraw.attention.selected.topk import positions_of_keys, select_keys, select_positions
from longstraw.attention.sparse import SelectedPositions, Selection
from longstraw.models.layers.blocks import GatedPooling, keep_blocks, last_tokens_spec, rotary_function
from longstraw.models.layers.indexer import carrying, in_own_dtype, indexer_spec
from longstraw.models.layers.kind import Layer, has_parts
from longstraw.specs.layers import LayerSpec
from longstraw.state.memory import Memory


class _Sizes(NamedTuple):
    heads: int
    width: int
    blocks: int  # how many a query selects
    stride: int
    reach: int
    state_width: int


class _Scored(NamedTuple):
    """What a block's score is made of: the sum over heads of `weights * relu(q . key)`."""

    q: Tensor  # [batch, tokens, heads, width]
    weights: Tensor
    keys: Tensor  # this and `memory` are what `keep_blocks` returned
    memory: Memory


class _BlockIndexer(Layer):
    """The base of these kinds. A query selects the tokens of its best whole blocks, and those of its own so far."""

    decodes_from_tables = True
    selects_keys = True

    @abstractmethod
    def _sizes(self) -> _Sizes: ...

    @abstractmethod
    def _scored(self, *args: Any, **kwargs: Any) -> _Scored:
        """Take `next_memory` and the stock forward's arguments, and keep the new blocks' keys."""

    def spec(self) -> LayerSpec:
        sizes = self._sizes()
        return indexer_spec(sizes.heads, sizes.width, sizes.blocks, sizes.stride)

    def specs(self) -> list[LayerSpec]:
        sizes = self._sizes()
        return [last_tokens_spec(sizes.reach, sizes.state_width, has_gradient=False), self.spec()]

    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        return {"forward": partial(self._forward, next_memory)}

    @torch.no_grad()
    def _forward(self, next_memory: Callable[[], Memory], *args: Any, **kwargs: Any) -> Tensor:
        q, weights, keys, memory = self._scored(next_memory, *args, **kwargs)
        with torch.autocast(q.device.type, enabled=False):
            return carrying(self._select(_Scored(q.to(keys.dtype), weights, keys, memory)), q.device)

    def _select(self, scored: _Scored) -> Selection:
        (q, weights, _, memory), sizes = scored, self._sizes()
        if memory.decoding:
            found = select_while_decoding(q, weights, memory.decoding, memory.share, sizes.blocks, sizes.stride)
            assert found.priorities is not None
            ends = positions_of_keys(found.priorities).unsqueeze(1)
            queries = memory.decoding.tables.positions.view(-1, 1, 1)
        else:
            ends = self._best_blocks(select_positions, scored)
            [(_, past)] = memory.branches()
            queries = torch.arange(past.start, past.start + ends.size(1), dtype=ends.dtype, device=q.device)
            queries = queries.view(1, -1, 1)
        back = torch.arange(sizes.stride, dtype=ends.dtype, device=q.device)
        positions = (ends.unsqueeze(3) - back).clamp_(min=NO_KEY).flatten(2)
        if getattr(self.module, "index_kpool_always_select_tail", True):
            unfinished = (queries - back).masked_fill_(back >= (queries + 1) % sizes.stride, NO_KEY)
            positions = torch.cat([positions, unfinished[..., :-1].expand(len(q), -1, -1)], dim=2)
        return SelectedPositions(positions)

    def _best_blocks(self, select: Callable[..., Tensor], scored: _Scored) -> Tensor:
        (q, weights, keys, memory), sizes = scored, self._sizes()
        [(_, past)] = memory.branches()
        whole_blocks = (past.start + memory.share.total(q.size(1))) // sizes.stride
        count = max(1, min(sizes.blocks, whole_blocks))
        (selection,) = past.reuse(lambda: (select(q, weights, keys, past, count, sizes.stride),))
        return selection


class MeanBlockIndexer(_BlockIndexer):
    """The layer kind of Qwen4's indexer. A block's key is the mean of its tokens', rotated as its first token."""

    @staticmethod
    def matches(module: Any) -> bool:
        return has_parts(module, "index_qk_proj", "q_layernorm", "k_layernorm", "token_budget", "compress_ratio")

    @staticmethod
    def selecting_at_most(module: Any, keys: int) -> dict[str, int]:
        return {"token_budget": max(1, keys // module.compress_ratio) * module.compress_ratio}

    def _sizes(self) -> _Sizes:
        module, stride = self.module, self.module.compress_ratio
        rotary = int(self.config.head_dim * self.config.rope_parameters.get("partial_rotary_factor", 1))
        width = module.index_head_dim
        return _Sizes(module.index_n_heads, width, module.token_budget // stride, stride, stride, width + 2 * rotary)

    def _scored(
        self,
        next_memory: Callable[[], Memory],
        hidden_states: Tensor,
        position_embeddings: Any,
        *_args: Any,
        **_kwargs: Any,
    ) -> _Scored:
        module, rotate = self.module, rotary_function(self.module)
        width, stride = module.index_head_dim, module.compress_ratio
        cos, sin = (each.expand(len(hidden_states), -1, -1) for each in position_embeddings)
        q, k = module.index_qk_proj(hidden_states).tensor_split([module.index_n_heads * width], dim=2)
        q = rotate(module.q_layernorm(q.unflatten(2, (-1, width))), cos=cos, sin=sin, unsqueeze_dim=2)

        def summarize(windows: Tensor, _starts: Tensor) -> Tensor:
            keys = module.k_layernorm(windows[..., :width].float().mean(2).to(k.dtype))
            first_cos, first_sin = windows[:, :, 0, width:].chunk(2, dim=2)
            return rotate(keys.unsqueeze(2), cos=first_cos, sin=first_sin, unsqueeze_dim=2).squeeze(2)

        keys, memory = keep_blocks(next_memory, torch.cat([k, cos, sin], dim=2), stride, stride, summarize)
        return _Scored(q, q.new_ones(q.shape[:3]), keys, memory)


class GatedBlockIndexer(_BlockIndexer):
    """The layer kind of GLM-5-Next's indexer. A block's key is a softmax-weighted mean of its tokens'."""

    @staticmethod
    def matches(module: Any) -> bool:
        pooling = ("index_kpool", "index_kpool_compress_ape", "index_kpool_compress_gate")
        return has_parts(module, "wq_b", "wk", "k_norm", "weights_proj", "index_topk", *pooling)

    @staticmethod
    def selecting_at_most(module: Any, keys: int) -> dict[str, int]:
        return {"index_topk": max(1, keys // module.index_kpool) * module.index_kpool}

    def _sizes(self) -> _Sizes:
        module, stride = self.module, self.module.index_kpool
        return _Sizes(module.n_heads, module.head_dim, module.index_topk // stride, stride, stride, 2 * module.head_dim)

    def _scored(
        self, next_memory: Callable[[], Memory], hidden_states: Tensor, q_resid: Tensor, *_args: Any, **_kwargs: Any
    ) -> _Scored:
        module = self.module
        states = [module.k_norm(module.wk(hidden_states)), linear(hidden_states, module.index_kpool_compress_gate)]

        def summarize(windows: Tensor, _starts: Tensor) -> Tensor:
            keys, gates = windows.chunk(2, dim=3)
            return (keys * (gates.float() + module.index_kpool_compress_ape).softmax(2).to(keys.dtype)).sum(2)

        keys, memory = keep_blocks(next_memory, torch.cat(states, 2), module.index_kpool, module.index_kpool, summarize)
        q = module.wq_b(q_resid).unflatten(2, (-1, module.head_dim))
        return _Scored(q, in_own_dtype(module.weights_proj, hidden_states), keys, memory)


class CompressedIndexer(_BlockIndexer):
    """The layer kind of DeepSeek-V4's indexer. It selects the entries of its blocks, and not their tokens."""

    @staticmethod
    def matches(module: Any) -> bool:
        pooling = ("kv_proj", "gate_proj", "position_bias", "kv_norm", "rotary_emb")
        return has_parts(module, "q_b_proj", "scorer", "index_topk", "compress_rate", *pooling)

    @staticmethod
    def selecting_at_most(module: Any, keys: int) -> dict[str, int]:
        return {"index_topk": max(1, keys // module.compress_rate)}

    def _sizes(self) -> _Sizes:
        module, pooling = self.module, GatedPooling(self.module)
        return _Sizes(
            module.num_heads, module.head_dim, module.index_topk, pooling.stride, pooling.reach, pooling.state_width
        )

    def _scored(
        self, next_memory: Callable[[], Memory], hidden_states: Tensor, q_residual: Tensor, position_ids: Tensor
    ) -> _Scored:
        module, pooling = self.module, GatedPooling(self.module)
        keys, memory = pooling.keep(next_memory, hidden_states)
        q = pooling.rotated(module.q_b_proj(q_residual).unflatten(2, (-1, module.head_dim)), position_ids)
        return _Scored(q, in_own_dtype(module.scorer.weights_proj, hidden_states), keys, memory)

    def _select(self, scored: _Scored) -> Selection:
        """The entries have the stride of the keys, and so the same local indices."""
        (q, weights, _, memory), sizes = scored, self._sizes()
        if memory.decoding:
            return select_while_decoding(q, weights, memory.decoding, memory.share, sizes.blocks, sizes.stride)
        return self._best_blocks(select_keys, scored)
