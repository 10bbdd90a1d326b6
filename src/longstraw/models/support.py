"""Refusing the models that their config, class or adapters rule out."""

from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

from longstraw.models.load.quantization import stored_format
from longstraw.models.refusal import refuse
from longstraw.models.rope import check_rope

# The tests compare each of these families with plain autograd and stock `generate`, and only these can be sharded.
FAMILIES = (
    "cohere",
    "deepseek_v3",
    "deepseek_v4",
    "gemma",
    "gemma2",
    "gemma3_text",
    "glm_moe_dsa",
    "gpt2",
    "gpt_oss",
    "granite",
    "granitemoehybrid",
    "kimi_linear",
    "lfm2",
    "llama",
    "llama4_text",
    "mistral",
    "nemotron_h",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_moe",
    "qwen4_text",
    "smollm3",
)
ADAPTER_TYPES = ("LORA", "IA3", "LOHA", "LOKR")


def check_config(config: Any) -> None:
    """Refuse what a model's config alone rules out, which needs no weights."""
    if config.model_type.startswith("musicgen"):
        refuse("it writes audio, not text")
    if config.model_type.endswith("_assistant"):
        refuse("it is a draft model, which reads another model's state")
    if config.model_type == "blt":
        refuse("it groups bytes into patches")
    text = config.get_text_config()
    # Gemma's "vision" makes only the tokens of images see each other.
    if not getattr(text, "is_causal", True) or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        refuse("its attention is bidirectional")
    if getattr(text, "add_cross_attention", False) or getattr(text, "cross_attention_layers", None):
        refuse("it has cross-attention")
    check_rope(text)
    _check_quantization(config)


def causal_lm(model: nn.Module) -> PreTrainedModel:
    """Return the transformers model inside `model`, unless its class, config or adapters rule it out."""
    lm: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    if not isinstance(lm, PreTrainedModel):
        refuse(f"{type(model).__name__} is not a transformers or PEFT model; pass the model that it wraps")
    if not type(lm).forward.__module__.startswith("transformers.models.") or not lm.can_generate():
        refuse(f"{type(lm).__name__} is not a stock causal LM; load it with AutoModelForCausalLM")
    if getattr(lm.config, "is_encoder_decoder", False):
        refuse("it is an encoder-decoder")
    check_config(lm.config)
    _check_adapters(model)
    return lm


def require_real_weights(lm: nn.Module) -> None:
    """Refuse a model whose weights the engine cannot compute a gradient with."""
    weights = list(lm.parameters())
    devices = {str(weight.device) for weight in weights}
    if len(devices) > 1 or "meta" in devices:
        refuse(f"its weights must all be on one real device, and are on {', '.join(sorted(devices))}")
    quantization_states = [getattr(weight, "quant_state", None) for weight in weights]
    if any(getattr(state, "packing_format_for_cpu", False) for state in quantization_states):
        refuse(
            "bitsandbytes repacked its weights, for a kernel with no gradient, when it ran on this CPU in "
            "evaluation mode; load it again"
        )


def _check_quantization(config: Any) -> None:
    quantization = getattr(config, "quantization_config", None)
    if not quantization:
        return
    settings = quantization if isinstance(quantization, dict) else quantization.to_dict()
    if not settings.get("load_in_4bit"):
        refuse(
            f"its weights are quantized by {stored_format(config)}, and only bitsandbytes' 4 bits are implemented; "
            "use a 16-bit copy, with quantization=nf4 if it must be small"
        )


def _check_adapters(model: nn.Module) -> None:
    for name, config in getattr(model, "peft_config", {}).items():
        kind = config.peft_type.value
        if getattr(config, "alora_invocation_tokens", None):
            kind = "activated LoRA"
        if kind not in ADAPTER_TYPES:
            refuse(f"its adapter '{name}' is {kind}, which is not one of {', '.join(ADAPTER_TYPES)}")
        if getattr(config, "layer_replication", None):
            refuse(f"its adapter '{name}' replicates layers")
    for name, module in model.named_modules():
        base = module.get_base_layer() if isinstance(module, BaseTunerLayer) else None
        if isinstance(base, nn.Linear) and (hasattr(base, "n_groups") or hasattr(base, "top_k")):
            part = name.rpartition(".")[2]
            refuse(f"it has an adapter on {part}, which is more than a linear layer; add that to exclude_modules")
