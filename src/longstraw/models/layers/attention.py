"""Softmax attention through transformers' attention interface: full, windowed or chunked, with a soft-cap or sinks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from longstraw.attention.kernel import Scoring
from longstraw.attention.paged import paged_attention
from longstraw.models.code import family_namespaces
from longstraw.models.layers.kind import Layer, has_parts
from longstraw.models.layers.masks import describe_mask, is_chunked, window_of
from longstraw.models.refusal import refuse
from longstraw.specs.layers import LayerSpec, Pairs
from longstraw.specs.tiles import UNFUSED_SCORES_PER_TILE
from longstraw.state.memory import Memory, positions_of

IMPLEMENTATION = "longstraw"
ATTEND = "_longstraw_attend"  # the attribute that a module's attention calls are handed to

# Arguments that reach the attention function and say nothing about what it computes.
_INERT = frozenset(
    "input_ids position_ids cache_position use_cache return_dict output_attentions output_hidden_states "
    "output_router_logits".split()
)
_NEUTRAL = {"dropout": 0.0, "is_causal": True}  # the values at which these arguments change nothing


class Attention(Layer):
    """The layer kind of softmax attention.

    Keeps pages of keys and values. The module's own forward runs, and only its attention function is replaced.
    """

    layer_types = ("chunked_attention",)
    decodes_from_tables = True

    @staticmethod
    def matches(module: Any) -> bool:
        """Return whether the module is a layer of softmax attention.

        Go by the attributes that transformers' attention interface expects, since the model may have no weights.

        The forward passes that check a model on attaching confirm it. They refuse a module that calls the interface
        and was not matched, and one that was matched and attends in some other way.
        """
        attributes = vars(module)
        if "config" not in attributes:
            return False
        if "is_causal" in attributes and "scaling" in attributes:
            return True
        has_interface = any("ALL_ATTENTION_FUNCTIONS" in namespace for namespace in family_namespaces(module))
        return has_interface and ("is_causal" in attributes or "scaling" in attributes)

    def spec(self) -> LayerSpec:
        queries, keys, values = self._widths()
        kind, window = self._kind_and_window()
        pairs = Pairs(4 * queries, window, head_width=getattr(self.module, "head_dim", None) or Pairs.head_width)
        normed = queries + keys if has_parts(self.module, "q_norm") else 0
        # A query projection of twice the width holds a gate: its sigmoid and the gated output are saved too.
        gate = 2 * queries if self._outputs_of("q_proj") == 2 * queries else 0
        spec = LayerSpec(
            kind,
            paged_per_token=2 * max(keys, values),  # the narrower is padded
            graph_per_token=2 * queries + keys + values + gate,
            graph_fp32_per_token=normed,
            pairs=pairs,
            operations=90 if normed else 70,
            decode_operations=13,
            norms=2 if normed else 0,
        )
        if not getattr(self.config, "attn_logit_softcapping", None):
            return spec
        tile = (UNFUSED_SCORES_PER_TILE,) * 2
        tiled = replace(pairs, unfused=self.config.num_attention_heads, tile=tile, in_fp32=True)
        return replace(spec, pairs=tiled, on_gpu=spec)

    def _widths(self) -> tuple[int, int, int]:
        """Return the widths of the queries, keys and values of all heads together.

        Some families vary them by layer, so the module's own parts are asked before the config.
        """
        config = getattr(self.module, "config", self.config)
        head = getattr(self.module, "head_dim", None) or config.hidden_size // config.num_attention_heads
        queries = getattr(getattr(self.module, "o_proj", None), "in_features", 0) or config.num_attention_heads * head
        if keys := self._outputs_of("k_proj"):
            return queries, keys, self._outputs_of("v_proj") or keys
        if groups := getattr(self.module, "num_key_value_groups", None):
            keys = queries // groups
        elif key_heads := getattr(config, "num_key_value_heads", None):
            keys = key_heads * head
        else:
            keys = queries
        return queries, keys, keys

    def _outputs_of(self, part: str) -> int:
        """Return the output width of the projection of that name, or 0 if the module has none."""
        return getattr(getattr(self.module, part, None), "out_features", 0)

    def _kind_and_window(self) -> tuple[str, int | None]:
        """Return what the config says of this layer's window. It is for planning; attention obeys the mask."""
        config = getattr(self.module, "config", self.config)
        index = getattr(self.module, "layer_idx", None)
        types = getattr(config, "layer_types", None)
        if types and index is not None and index < len(types):
            if types[index] == "chunked_attention":
                return "chunked attention", config.attention_chunk_size
            slides = types[index] in ("sliding_attention", "hybrid_sliding")
        else:  # a config may have a window that its family never looks at
            slides = any("create_sliding_window_causal_mask" in names for names in family_namespaces(self.module))
        window = getattr(config, "sliding_window", None) if slides else None
        return "sliding attention" if window else "attention", window

    def patches(self, next_memory: Callable[[], Memory]) -> dict[str, Any]:
        if not getattr(self.module, "attn_temperature_tuning", False):
            return {ATTEND: partial(_attend, next_memory)}
        attend: Callable[..., Tensor] = _attend if self.module.use_rope else self._attend_scaled
        return {ATTEND: partial(attend, next_memory), "attn_temperature_tuning": False}

    def _attend_scaled(self, next_memory: Callable[[], Memory], q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Scale the queries by their positions, as Llama 4 does. The stock layer would count from its cache's end."""
        memory = next_memory()
        steps = (positions_of(memory, q.size(2), q.device) + 1) // self.module.floor_scale
        scales = steps.float().log1p() * self.module.attn_scale + 1
        return _attend(lambda: memory, (q * scales[:, None, :, None]).to(q.dtype), *args, **kwargs)


def require_plain(arguments: dict[str, Any]) -> None:
    """Refuse every argument that is left over and would change attention."""
    for name, value in arguments.items():
        if value is None or name in _INERT or (name in _NEUTRAL and value == _NEUTRAL[name]):
            continue
        if name == "is_causal":
            refuse("its attention is bidirectional")
        refuse(f"its attention takes '{name}'")


def _attend(
    next_memory: Callable[[], Memory],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **arguments: Any,
) -> Tensor:
    """Keep the new keys and values, and attend over them and all earlier pages. `s_aux` holds the sinks."""
    require_plain(arguments)
    scoring = Scoring(scaling, window_of(mask, sliding_window), softcap, is_chunked(mask))
    if k.size(2) != q.size(2):
        refuse("its attention has keys that are not those of its tokens")
    value_width = v.size(3)
    width = max(k.size(3), value_width)
    if k.size(3) != value_width:  # fused kernels want one width, and zeros change no product
        q, k, v = (pad(tensor, (0, width - tensor.size(3))) for tensor in (q, k, v))
    memory = next_memory()
    k, v = memory.keep(k, v)
    out = paged_attention(q, k, v, memory, scoring, s_aux)
    return out if width == value_width else out[..., :value_width].contiguous()


def _attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Hand a call of transformers' attention interface to the function that the module's layer kind patched in."""
    if ATTEND not in vars(module):
        refuse(f"{type(module).__name__} calls attention in a way that was not recognised")
    if scaling is None:
        scaling = query.size(-1) ** -0.5
    attend = partial(vars(module)[ATTEND], scaling=scaling, **arguments)
    device_type = query.device.type
    if not torch.is_autocast_enabled(device_type):
        return attend(query, key, value, attention_mask), None
    dtype = torch.get_autocast_dtype(device_type)  # under autocast, RoPE leaves queries and keys in fp32
    with torch.autocast(device_type, enabled=False):
        return attend(query.to(dtype), key.to(dtype), value.to(dtype), attention_mask), None


AttentionInterface.register(IMPLEMENTATION, _attention_function)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
