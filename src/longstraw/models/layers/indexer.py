"""The indexer of sparse attention (DSA, of DeepSeek-V3.2 and GLM), which picks each query's keys."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from longstraw.attention.topk import NO_KEY, select_keys
from longstraw.models.layers.kind import Layer, has_parts, names_in_forward
from longstraw.models.refusal import refuse
from longstraw.specs.layers import LayerSpec, Pairs
from longstraw.specs.tiles import INDEX_SCORES_PER_TILE
from longstraw.state.memory import Memory, by_branch

_SELECTION = "longstraw_selection"


class Indexer(Layer):
    def __init__(self, module: Any, config: Any) -> None:
        super().__init__(module, config)
        rotations = [name for name in names_in_forward(module) if name.startswith("apply_rotary_pos_emb")]
        if len(rotations) != 1:
            refuse(f"{type(module).__name__} rotates its keys in a way that was not recognised")
        self._rotate = getattr(sys.modules[type(module).__module__], rotations[0])

    @staticmethod
    def matches(module: Any) -> bool:
        return has_parts(module, "wq_b", "wk", "k_norm", "weights_proj", "index_topk", "qk_rope_head_dim", "head_dim")

    def spec(self) -> LayerSpec:
        module, heads = self.module, self.module.weights_proj.out_features
        tile = (INDEX_SCORES_PER_TILE[False], INDEX_SCORES_PER_TILE[True])
        return LayerSpec(
            "indexer",
            paged_per_token=module.head_dim,
            graph_fp32_per_token=module.index_topk,
            pairs=Pairs(2 * heads * (module.head_dim + 1), unfused=heads, tile=tile),
            operations=60,
            has_gradient=False,
        )

    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        return {"forward": partial(self._forward, next_memory)}

    @torch.no_grad()
    def _forward(
        self,
        next_memory: Callable[[], Memory],
        hidden_states: Tensor,
        q_resid: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        *_mask_and_cache: Any,
        **_named: Any,
    ) -> Tensor:
        """The model makes a dense mask of what this returns. So it is empty, and bears the real selection."""
        module, rotary = self.module, self.module.qk_rope_head_dim
        q = module.wq_b(q_resid).unflatten(2, (-1, module.head_dim))
        k = module.k_norm(module.wk(hidden_states)).unsqueeze(2)
        rotated = self._rotate(q[..., :rotary], k[..., :rotary], *position_embeddings, unsqueeze_dim=2)
        q, k = (torch.cat([head, whole[..., rotary:]], dim=3) for head, whole in zip(rotated, (q, k), strict=True))
        memory = next_memory()
        (keys,) = memory.keep(k.transpose(1, 2))

        selection = None  # while every key is selected
        if max(past.start for _, past in memory.branches()) + memory.share.total(q.size(1)) > module.index_topk:
            # The stock scores have two more constant factors, which change no order.
            weight = module.weights_proj.weight
            weights = module.weights_proj(
                hidden_states.to(weight.dtype) if weight.is_floating_point() else hidden_states
            )
            with torch.autocast(q.device.type, enabled=False):
                select = partial(select_keys, count=module.index_topk)
                selection = by_branch(memory, select, q, weights, keys, filler=NO_KEY)
        indices = torch.empty(1, 1, 0, dtype=torch.int32, device=q.device)
        setattr(indices, _SELECTION, selection)
        return indices


def selection_of(indices: Tensor) -> Tensor | None:
    """The selection behind an attention call's `indices`; None if it is every key."""
    if not hasattr(indices, _SELECTION):
        refuse("it selects keys in a way that is not implemented")
    return getattr(indices, _SELECTION)
