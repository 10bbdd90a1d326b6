"""Finding a model's layers that keep state, and describing their sizes as a `LayerPlan`."""

from collections.abc import Collection
from typing import Any

from torch import nn

from longstraw.models.fused.find import FusedForwards
from longstraw.models.fused.gated import fused_mlp
from longstraw.models.fused.norm import fused_norm
from longstraw.models.layers.attention import Attention
from longstraw.models.layers.block_attention import BlockSparseAttention, CompressedAttention
from longstraw.models.layers.block_indexers import CompressedIndexer, GatedBlockIndexer, MeanBlockIndexer
from longstraw.models.layers.convolution import ConvolvedProjection, NgramEmbedding, ShortConvolution
from longstraw.models.layers.delta_net import GatedDeltaNet, KimiDelta
from longstraw.models.layers.indexer import Indexer
from longstraw.models.layers.kind import Layer
from longstraw.models.layers.latent import LatentAttention
from longstraw.models.layers.mamba import Mamba2
from longstraw.models.refusal import refuse
from longstraw.specs.layers import LayerPlan

KINDS: tuple[type[Layer], ...] = (  # the first match is taken
    *(GatedDeltaNet, KimiDelta, Mamba2),
    *(ShortConvolution, ConvolvedProjection, NgramEmbedding),
    *(MeanBlockIndexer, GatedBlockIndexer, CompressedIndexer, Indexer),
    *(LatentAttention, BlockSparseAttention, CompressedAttention, Attention),
)

# Entries of a config's `layer_types` that any model may have: the forms of attention, and layers that keep no state.
_LAYER_TYPES = frozenset(
    "attention full_attention sliding_attention indexed_attention deepseek_sparse_attention mlp moe".split()
)
_SHARED_EXPERT_SIZES = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")


def text_decoder(lm: Any) -> nn.Module:
    """Return the model without its LM head and without any encoders of images or sound."""
    decoder = lm.get_decoder()
    if decoder is lm:  # Llama 4's names a part that only its multimodal class has
        decoder = getattr(lm, "model", lm)
    has_blocks = any(isinstance(part, nn.ModuleList) for part in decoder.modules())
    return decoder if has_blocks else lm.base_model


def text_modules(lm: Any) -> list[nn.Module]:
    """Return the text decoder's modules, without the part in which Phi-4-multimodal embeds sound and images."""
    decoder, audio_config = text_decoder(lm), getattr(lm.config, "audio_config", None)
    others: set[nn.Module] = set()
    for child in decoder.children():
        if audio_config and any(isinstance(vars(part).get("config"), type(audio_config)) for part in child.modules()):
            others.update(child.modules())
    return [module for module in decoder.modules() if module not in others]


def find_layers(lm: Any) -> list[Layer]:
    """Return the layers that keep state. Refuse a model in which anything else can be seen to mix tokens."""
    config = lm.config.get_text_config()
    kinds = {module: kind_of(module) for module in text_modules(lm)}
    layers = [kind(module, config) for module, kind in kinds.items() if kind]
    for module, kind in kinds.items():
        _refuse_unknown_mixing(module, kind)
    known_types = set(_LAYER_TYPES)
    for layer in layers:
        known_types.update(layer.layer_types)
    if unknown := set(getattr(config, "layer_types", None) or ()) - known_types:
        refuse(f"its {' and '.join(sorted(unknown))} layers are of a kind that is not implemented")
    if not layers:
        refuse("none of its layers is of a known kind or uses transformers' attention interface")
    return layers


def kind_of(module: nn.Module) -> type[Layer] | None:
    """Return the module's layer kind, or None if it keeps no state."""
    if type(module).__module__.startswith(("torch.", "peft.")):  # which most modules are
        return None
    for kind in KINDS:
        if kind.matches(module):
            return kind
    return None


def _refuse_unknown_mixing(module: nn.Module, kind: type[Layer] | None) -> None:
    name, children = type(module).__name__, list(module.children())
    has_convolution = any(isinstance(child, nn.Conv1d) for child in children)
    if has_convolution and not (kind and kind.has_convolution):
        if hasattr(module, "A_log"):
            refuse(f"{name} is a state-space layer other than Mamba-2, which is not implemented")
        if hasattr(module, "rg_lru"):
            refuse(f"{name} is a gated linear recurrence (RG-LRU), which is not implemented")
        refuse(f"{name} is a convolution of a form that is not implemented")
    if kind is None and name.endswith("Indexer") and children:
        refuse(f"{name} selects keys in a way that is not implemented")


def plan_of(lm: Any, layers: list[Layer], fused: Collection[nn.Module] | None = None) -> LayerPlan:
    """Return the sizes of the model's layers. `fused` are the modules with a fused forward, if they are known."""
    config = layers[0].config
    if fused is None:
        fused = FusedForwards().find(lm.modules())
    hidden = _first_size(config, "hidden_size", "d_model")
    experts_per_token = _first_size(config, "num_experts_per_tok", "moe_topk")
    has_no_gate = getattr(config, "mlp_hidden_act", None) == "relu2"
    if has_no_gate or (not experts_per_token and any(map(fused_mlp, fused))):
        mlp_tensors = 2
    elif getattr(config, "activation_function", None) == "gelu_new":  # it is written out in small ops
        mlp_tensors = 5
    else:
        mlp_tensors = 4
    return LayerPlan(
        layers=tuple(spec for layer in layers for spec in layer.specs()),
        blocks=_first_size(config, "num_hidden_layers") or len(layers),
        hidden=hidden,
        mlp=_mlp_width(config, experts_per_token) or 4 * hidden,
        vocabulary=_first_size(config, "vocab_size"),
        experts_per_token=experts_per_token,
        mlp_tensors=mlp_tensors,
        has_fused_norms=any(map(fused_norm, fused)),
        streams=_first_size(config, "hc_count", "hc_mult") or 1,
        mlp_blocks=sum(kind in ("mlp", "moe") for kind in getattr(config, "layer_types", None) or ()),
    )


def _mlp_width(config: Any, experts_per_token: int) -> int:
    """Return the summed width of the experts that a token visits, or the dense MLP's width, or 0 if neither is set."""
    dense = _first_size(config, "intermediate_size", "n_inner", "ffn_dim")
    expert = _first_size(config, "moe_intermediate_size") or dense
    shared = _first_size(config, *_SHARED_EXPERT_SIZES) or _first_size(config, "n_shared_experts") * expert
    return (experts_per_token * expert + shared) or dense


def _first_size(config: Any, *names: str) -> int:
    """Return the first of these settings that the config has, or 0. Of one that varies by layer, return the largest."""
    for name in names:
        if value := getattr(config, name, None):
            return max(value) if isinstance(value, list | tuple) else value
    return 0
