"""Finding a model's layers that keep state, and the plan that they make."""

from typing import Any

from torch import nn

from longstraw.models.fused.gated import fused_mlp
from longstraw.models.fused.norm import fused_norm
from longstraw.models.layers.attention import Attention
from longstraw.models.layers.delta_net import GatedDeltaNet
from longstraw.models.layers.indexer import Indexer
from longstraw.models.layers.kind import Layer
from longstraw.models.layers.latent import LatentAttention
from longstraw.models.refusal import refuse
from longstraw.specs.layers import LayerPlan

KINDS: tuple[type[Layer], ...] = (GatedDeltaNet, Indexer, LatentAttention, Attention)  # the first match is taken

# Entries of a config's `layer_types` that these kinds can stand for, or that keep no state.
_LAYER_TYPES = frozenset(
    "attention full_attention sliding_attention linear_attention indexed_attention deepseek_sparse_attention "
    "mlp moe".split()
)


def text_decoder(lm: Any) -> nn.Module:
    """The model without its LM head and any encoders of images or sound."""
    decoder = lm.get_decoder()
    return decoder if any(isinstance(part, nn.ModuleList) for part in decoder.modules()) else lm.base_model


def find_layers(lm: Any) -> list[Layer]:
    """Refuses a model in which anything else can be seen to mix tokens."""
    config, decoder = lm.config.get_text_config(), text_decoder(lm)
    kinds = {module: next((kind for kind in KINDS if kind.matches(module)), None) for module in decoder.modules()}
    layers = [kind(module, config) for module, kind in kinds.items() if kind]
    for module, kind in kinds.items():
        if kind is not GatedDeltaNet and any(isinstance(child, nn.Conv1d) for child in module.children()):
            refuse(f"{type(module).__name__} is a convolution or state-space layer, which is not implemented")
        if "dynamic" in str(getattr(module, "rope_type", "")):
            refuse("its RoPE type, 'dynamic', changes with the length of the text, and so from chunk to chunk")
        if kind is None and "Indexer" in type(module).__name__ and next(module.children(), None):
            refuse(f"{type(module).__name__} selects keys in a way that is not implemented")
    types = set(getattr(config, "layer_types", None) or ())
    if unknown := types - (_LAYER_TYPES if GatedDeltaNet in kinds.values() else _LAYER_TYPES - {"linear_attention"}):
        refuse(f"its {' and '.join(sorted(unknown))} layers are of a kind that is not implemented")
    if not layers:
        refuse("none of its layers is of a known kind or uses transformers' attention interface")
    return layers


def plan_of(lm: Any, layers: list[Layer]) -> LayerPlan:
    config = layers[0].config

    def width(*names: str) -> int:
        found = next((value for name in names if (value := getattr(config, name, None))), 0)
        return max(found) if isinstance(found, list | tuple) else found

    hidden, dense = width("hidden_size", "d_model"), width("intermediate_size", "n_inner", "ffn_dim")
    visited, expert = width("num_experts_per_tok", "moe_topk"), width("moe_intermediate_size") or dense
    shared = width("shared_expert_intermediate_size") or width("n_shared_experts") * expert
    mlp = visited * expert + shared or dense or 4 * hidden
    specs = tuple(layer.spec() for layer in layers)
    blocks = width("num_hidden_layers") or len(layers)
    saved = 5 if getattr(config, "activation_function", None) == "gelu_new" else 4  # it is written out in small ops
    saved = 2 if not visited and any(map(fused_mlp, lm.modules())) else saved
    has_fused_norms = any(map(fused_norm, lm.modules()))
    return LayerPlan(specs, blocks, hidden, mlp, width("vocab_size"), visited, saved, has_fused_norms)
