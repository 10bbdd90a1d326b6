"""Latent attention (MLA, of DeepSeek and GLM), dense or over an indexer's selection. Only latents are kept.

The stock layer expands each latent c to a key Wk c and a value Wv c for every head. But q . (Wk c) is (q Wk) . c,
and a weighted sum of Wv c is Wv times that sum of c. So the queries and the outputs take the two matrices, and all
heads attend over the latents themselves. That takes several times the FLOPs for each pair, at a width that no flash
kernel has. So dense attention of a chunk does expand the latents, one tile at a time.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from longstraw.attention.decode.dense import decode_attention
from longstraw.attention.expansion import Expansion
from longstraw.attention.kernel import Scoring
from longstraw.attention.paged import expanded_attention, paged_attention
from longstraw.attention.sparse import selected_attention
from longstraw.compat.modules import forward_hook_slots
from longstraw.compat.registries import parameter_slots
from longstraw.models.layers.attention import ATTEND, Attention, require_plain
from longstraw.models.layers.indexer import selection_of
from longstraw.models.layers.kind import Layer, has_parts
from longstraw.models.layers.masks import is_chunked, window_of
from longstraw.models.refusal import refuse
from longstraw.specs.layers import LayerSpec, Pairs
from longstraw.specs.tiles import GATHERED_PER_TILE
from longstraw.state.memory import Memory


class LatentAttention(Layer):
    """The layer kind of latent attention. Keeps pages of latents and rotary keys."""

    decodes_from_tables = True

    def __init__(self, module: Any, config: Any) -> None:
        super().__init__(module, config)
        for part in module.kv_b_proj.modules():
            variants = {type(variant).__name__ for variant in getattr(part, "lora_variant", {}).values()}
            has_bias = parameter_slots(part).get("bias") is not None
            if has_bias or variants - {"DoraLinearVariant"} or any(forward_hook_slots(part)):
                refuse("its kv_b_proj is not one matrix: it has a bias, a hook, or a variant of LoRA other than DoRA")

    @staticmethod
    def matches(module: Any) -> bool:
        parts = ("expand_kv", "kv_b_proj", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        return Attention.matches(module) and has_parts(module, *parts)

    def spec(self) -> LayerSpec:
        module = self.module
        width = module.kv_lora_rank + module.qk_rope_head_dim
        expanded = module.qk_nope_head_dim + module.v_head_dim
        projection = next(part for part in module.kv_b_proj.modules() if isinstance(part, nn.Linear))
        heads = projection.out_features // expanded
        low_rank = (getattr(module, "q_lora_rank", None) or 0) + module.kv_lora_rank  # each passes through a norm
        head_width = self._expanded_width
        dense = LayerSpec(
            "latent",
            paged_per_token=width,
            graph_per_token=heads * 2 * head_width + low_rank + width,
            graph_fp32_per_token=low_rank,
            pairs=Pairs(4 * heads * head_width, head_width=head_width, expanded_per_key=heads * head_width),
            operations=110,
            decode_operations=32,
            norms=2,
        )
        selected = getattr(self.config, "index_topk", None)
        if not selected:
            return dense
        sparse = replace(dense, graph_per_token=heads * (2 * width + expanded) + low_rank + width, decode_operations=60)
        return sparse_spec(sparse, Pairs(4 * heads * width, selected, scattered=True), heads, width)

    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        return {"expand_kv": _unexpanded, ATTEND: partial(self._attend, next_memory, cache(self._expansion))}

    def _attend(
        self,
        next_memory: Callable[[], Memory],
        constant_expansion: Callable[[torch.dtype, torch.device], Tensor],
        q: Tensor,
        latents: Tensor,
        _values: Tensor,
        mask: Any,
        scaling: float,
        sliding_window: int | None = None,
        indices: Tensor | None = None,
        s_aux: Tensor | None = None,
        **arguments: Any,
    ) -> Tensor:
        """Keep the new latents and attend over all of them. `constant_expansion` is `_expansion`, cached."""
        require_plain(arguments)
        rank, plain_width = self.module.kv_lora_rank, self.module.qk_nope_head_dim
        selection = None
        if indices is not None:
            selection = selection_of(indices)
            mask = None  # it only repeats the selection
        scoring = Scoring(scaling, window_of(mask, sliding_window), is_chunked=is_chunked(mask))
        if indices is not None and s_aux is not None:
            refuse("its sparse attention has sinks")
        memory = next_memory()
        (latents,) = memory.keep(latents)

        if torch.is_grad_enabled():
            expansion = self._expansion(q.dtype, q.device)
        else:
            expansion = constant_expansion(q.dtype, q.device)
        expansion = expansion.unflatten(0, (q.size(1), -1))
        if selection is None and not memory.decoding and self._repays_expanding(q, memory):
            [(_, past)] = memory.branches()
            width = self._expanded_width
            q = pad(q, (0, width - q.size(3)))
            out = expanded_attention(q, latents, Expansion(expansion, plain_width, width), past, scoring, s_aux)
            return out[..., : self.module.v_head_dim].contiguous()

        to_keys, to_values = expansion.tensor_split([plain_width], dim=1)
        absorbed = torch.einsum("bhtd,hdc->bhtc", q[..., :plain_width], to_keys)
        q = torch.cat([absorbed, q[..., plain_width:]], dim=3)
        if selection is None and memory.decoding:
            out = decode_attention(q, memory.decoding, memory.share, scoring, s_aux, rank)
        elif selection is None:
            out = paged_attention(q, latents, latents, memory, scoring, s_aux)
        else:
            out = selected_attention(q, latents, selection, memory, scaling, rank)
        return torch.einsum("bthc,hdc->bthd", out[..., :rank], to_values).contiguous()

    @property
    def _expanded_width(self) -> int:
        return max(self.module.qk_nope_head_dim + self.module.qk_rope_head_dim, self.module.v_head_dim)

    def _repays_expanding(self, q: Tensor, memory: Memory) -> bool:
        """Return whether expanding a key costs less than it saves. On a GPU the fused kernel always repays it."""
        module = self.module
        queries = len(q) * memory.share.total(q.size(2))
        saved_per_query = 2 * (module.kv_lora_rank + module.qk_rope_head_dim - self._expanded_width)
        cost = module.kv_lora_rank * (module.qk_nope_head_dim + module.v_head_dim)
        return q.is_cuda or queries * saved_per_query > cost

    def _expansion(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return `kv_b_proj` as one matrix. Its image of the identity includes any adapter and undoes quantization."""
        projection = self.module.kv_b_proj
        if type(projection) is nn.Linear:
            return projection.weight.to(dtype)
        identity = torch.eye(self.module.kv_lora_rank, dtype=self.module.kv_a_layernorm.weight.dtype, device=device)
        return projection(identity).t().to(dtype)


def sparse_spec(spec: LayerSpec, pairs: Pairs, heads: int, width: int) -> LayerSpec:
    """Return `spec` with these `pairs`, as the sparse kernels compute them for latents of this width."""
    gathered = replace(pairs, unfused=width, tile=(GATHERED_PER_TILE[False], GATHERED_PER_TILE[True]), in_fp32=True)
    fused = replace(spec, pairs=replace(pairs, sums_per_query=2 * heads * width))
    return replace(spec, pairs=gathered, on_gpu=fused)


def _unexpanded(latents: Tensor, rotary_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Stand in for `expand_kv`, so that the attention call gets the latents themselves as its keys and values."""
    return torch.cat([latents, rotary_keys], dim=3), latents
