"""What the engine runs exactly. Everything else is refused with its cause."""

from collections.abc import Mapping
from typing import Any, NoReturn

from peft import PeftModel
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

from longstraw.errors import UnsupportedModelError

# The tests compare each of these with plain autograd and stock `generate`.
FAMILIES = (
    "cohere",
    "gemma",
    "gpt2",
    "granite",
    "llama",
    "mistral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
)
ADAPTER_TYPES = ("LORA", "IA3", "LOHA", "LOKR")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")

# Arguments that reach the attention function and say nothing about what it computes.
_INERT_ARGUMENTS = frozenset({"position_ids", "cache_position", "use_cache", "output_attentions", "return_dict"})
_NEUTRAL_VALUES = {"dropout": 0.0, "is_causal": True}


def refuse(cause: str) -> NoReturn:
    raise UnsupportedModelError(f"longstraw cannot run this model exactly: {cause}.")


def check_config(config: Any) -> None:
    """Refuse what a model's config alone rules out, which needs no weights."""
    if config.model_type not in FAMILIES:
        refuse(f"its family, '{config.model_type}', is not one of {', '.join(FAMILIES)}")
    layer_types = getattr(config, "layer_types", None)
    if other_layers := set(layer_types or ()) - {"full_attention"}:
        refuse(f"it has {' and '.join(sorted(other_layers))} layers, and only full attention is implemented")
    if not layer_types and getattr(config, "sliding_window", None):
        refuse(f"it has a sliding window of {config.sliding_window}, and only full attention is implemented")
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    if rope_type not in ROPE_TYPES:
        refuse(f"its RoPE type is '{rope_type}'; only {', '.join(ROPE_TYPES)} are the same for every chunk")
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        refuse("its attention is bidirectional")
    if getattr(config, "add_cross_attention", False):
        refuse("it has cross-attention")
    if getattr(config, "quantization_config", None):
        refuse("its weights are quantized")


def causal_lm(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside `model`, once everything about it is known to be supported."""
    lm: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    if not isinstance(lm, PreTrainedModel):
        refuse(f"{type(model).__name__} is not a transformers or PEFT model; pass the model that it wraps")
    check_config(lm.config)
    stock_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(lm.config), None)
    if stock_class is None or type(lm).forward is not stock_class.forward:
        refuse(f"{type(lm).__name__} is not a stock causal LM; load it with AutoModelForCausalLM")
    _check_adapters(model)
    devices = {str(parameter.device) for parameter in lm.parameters()}
    if len(devices) > 1 or "meta" in devices:
        refuse(f"its weights must all be on one real device, and are on {', '.join(sorted(devices))}")
    return lm


def check_attention_arguments(arguments: Mapping[str, Any]) -> None:
    """Refuse any argument that would change attention (a mask, a window, a soft-cap, sinks, dropout)."""
    for name, value in arguments.items():
        if value is None or name in _INERT_ARGUMENTS:
            continue
        if name not in _NEUTRAL_VALUES or value != _NEUTRAL_VALUES[name]:
            refuse(f"its attention takes '{name}', which is not implemented")


def _check_adapters(model: nn.Module) -> None:
    for name, config in getattr(model, "peft_config", {}).items():
        kind = "activated LoRA" if getattr(config, "alora_invocation_tokens", None) else config.peft_type.value
        if kind not in ADAPTER_TYPES:
            refuse(f"its adapter '{name}' is {kind}, which is not one of {', '.join(ADAPTER_TYPES)}")
        if getattr(config, "layer_replication", None):
            refuse(f"its adapter '{name}' replicates layers")
