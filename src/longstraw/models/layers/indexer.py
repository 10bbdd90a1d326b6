"""The indexer of sparse attention (DSA, of DeepSeek-V3.2 and GLM), which picks each query's keys."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from longstraw.attention.decode.sparse import DecodingSelection, select_while_decoding
from longstraw.attention.selected.topk import select_keys
from longstraw.attention.sparse import Selection
from longstraw.models.code import family_namespaces
from longstraw.models.fused.rotary import ROTARY_FUNCTION
from longstraw.models.layers.kind import Layer, has_parts
from longstraw.models.patching import replaced
from longstraw.models.refusal import refuse
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.layers import LayerSpec, Pairs
from longstraw.specs.tiles import FLOATS_PER_FUSED_SCORE, INDEX_SCORES_PER_TILE
from longstraw.state.memory import Memory

_SELECTION = "longstraw_selection"  # the attribute of the returned tensor that holds the selection


class _RotationFound(Exception):
    """Ends the stock forward at its call of the rotary function, which is the argument."""


class Indexer(Layer):
    """The layer kind of sparse attention's indexer.

    Keeps pages of index keys, which have no gradient, and selects each query's top-k among all of them.
    """

    decodes_from_tables = True
    selects_keys = True

    def __init__(self, module: Any, config: Any) -> None:
        super().__init__(module, config)
        self._rotate: Callable[..., Any] | None = None  # known after the first call

    @staticmethod
    def matches(module: Any) -> bool:
        return has_parts(module, "wq_b", "wk", "k_norm", "weights_proj", "index_topk", "qk_rope_head_dim", "head_dim")

    @staticmethod
    def selecting_at_most(module: Any, keys: int) -> dict[str, int]:
        return {"index_topk": keys}

    def spec(self) -> LayerSpec:
        return indexer_spec(self.module.weights_proj.out_features, self.module.head_dim, self.module.index_topk)

    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        return {"forward": partial(self._forward, next_memory)}

    @torch.no_grad()
    def _forward(
        self,
        next_memory: Callable[[], Memory],
        hidden_states: Tensor,
        q_resid: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        module, rotary = self.module, self.module.qk_rope_head_dim
        if self._rotate is None:
            self._rotate = self._find_rotation(hidden_states, q_resid, position_embeddings, *args, **kwargs)
        q = module.wq_b(q_resid).unflatten(2, (-1, module.head_dim))
        k = module.k_norm(module.wk(hidden_states)).unsqueeze(2)
        q_rotated, k_rotated = self._rotate(q[..., :rotary], k[..., :rotary], *position_embeddings, unsqueeze_dim=2)
        q = torch.cat([q_rotated, q[..., rotary:]], dim=3)
        k = torch.cat([k_rotated, k[..., rotary:]], dim=3)
        memory = next_memory()
        (keys,) = memory.keep(k.transpose(1, 2))

        selection = None  # while every key is selected
        if memory.decoding or self._has_more_keys_than_it_selects(memory, q.size(1)):
            selection = self._select(memory, hidden_states, q, keys)
        return carrying(selection, q.device)

    def _has_more_keys_than_it_selects(self, memory: Memory, new_tokens: int) -> bool:
        [(_, past)] = memory.branches()  # only decoding has several
        return past.start + memory.share.total(new_tokens) > self.module.index_topk

    def _select(self, memory: Memory, hidden_states: Tensor, q: Tensor, keys: Tensor) -> Tensor | DecodingSelection:
        """Return each query's selected keys. The stock scores have two more factors, which change no order."""
        head_weights = in_own_dtype(self.module.weights_proj, hidden_states)
        with torch.autocast(q.device.type, enabled=False):
            if memory.decoding:
                return select_while_decoding(q, head_weights, memory.decoding, memory.share, self.module.index_topk)
            [(_, past)] = memory.branches()
            count = self.module.index_topk
            (selection,) = past.reuse(lambda: (select_keys(q, head_weights, keys, past, count=count),))
            return selection

    def _find_rotation(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """Return the rotary function that the stock forward calls. Families differ, and some define several."""

        def report(function: Callable[..., Any], *_args: Any, **_kwargs: Any) -> None:
            raise _RotationFound(function)

        rotation = None
        with ExitStack() as undo:
            for namespace in family_namespaces(self.module):
                for name, function in list(namespace.items()):
                    if name.startswith(ROTARY_FUNCTION):
                        undo.enter_context(replaced(namespace, name, partial(report, function)))
            try:
                type(self.module).forward(self.module, *args, **kwargs)
            except _RotationFound as found:
                (rotation,) = found.args
        if rotation is None:
            refuse(f"{type(self.module).__name__} rotates its keys in a way that was not recognised")
        return rotation


def indexer_spec(heads: int, width: int, selected: int, stride: int = 1) -> LayerSpec:
    """Return the spec of an indexer that has a key for every `stride` tokens, and selects so many of them."""
    tile = (INDEX_SCORES_PER_TILE[False], INDEX_SCORES_PER_TILE[True])
    pairs = Pairs(2 * heads * (width + 1), unfused=FLOATS_PER_FUSED_SCORE, tile=tile, stride=stride)
    fused = LayerSpec(
        "indexer" if stride == 1 else "block indexer",
        paged_per_token=ceil_div(width, stride),
        graph_fp32_per_token=selected,
        pairs=pairs,
        operations=60,
        decode_operations=90,
        has_gradient=False,
    )
    return replace(fused, pairs=replace(pairs, unfused=heads, in_fp32=True), on_gpu=fused)


def in_own_dtype(projection: Any, x: Tensor) -> Tensor:
    """Apply a linear layer that a family keeps in fp32 beside 16-bit ones, unless it is quantized."""
    return projection(x.to(projection.weight.dtype) if projection.weight.is_floating_point() else x)


def carrying(selection: Selection | None, device: torch.device) -> Tensor:
    """Return an empty tensor that carries the selection, since the model makes a dense mask of an indexer's result."""
    indices = torch.empty(1, 1, 0, dtype=torch.int32, device=device)
    setattr(indices, _SELECTION, selection)
    return indices


def selection_of(indices: Tensor) -> Selection | None:
    """Return the selection that an attention call's `indices` carry, or None if every key is selected."""
    if not hasattr(indices, _SELECTION):
        refuse("it selects keys in a way that is not implemented")
    return getattr(indices, _SELECTION)
