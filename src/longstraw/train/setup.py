"""The settings that are derived from the model and the machine, and their description."""

from typing import Any

from peft import PeftModel

from longstraw.config.settings import LongStrawConfig
from longstraw.models.devices import device_name, free_bytes
from longstraw.models.quantization import is_4_bit, is_widened, stored_format
from longstraw.models.reference import Reference
from longstraw.models.source import ModelSource
from longstraw.models.targets import adapted
from longstraw.plan.layers import LayerPlan
from longstraw.plan.sizes import choose_chunk_size, state_bytes
from longstraw.train.inputs import Inputs
from longstraw.train.optimizer import Optimizer
from longstraw.train.terminal import size


def derive_chunk_size(config: LongStrawConfig, model: Any, plan: LayerPlan, longest_prompt: int) -> int:
    """Sets aside first what only later steps allocate: the optimizer's state, and the longest prompt's."""
    if config.chunk_size != "auto":
        return config.chunk_size
    item_bytes, exact = model.dtype.itemsize, config.gradient == "exact"
    # Beside the pages lie their fp32 gradient or, before that, the reference's pages.
    beside = 4 if exact else item_bytes if config.beta else 0
    pages = longest_prompt * plan.state_bytes_per_token(item_bytes + beside)
    reference = Reference.extra_bytes(model) if config.beta else 0
    spare = free_bytes(model.device) - Optimizer.bytes_needed(model) - reference - pages
    return choose_chunk_size(plan, item_bytes, spare, longest_prompt if exact else 0, model.device.type == "cuda")


def describe(config: LongStrawConfig, model: Any, inputs: Inputs) -> dict[str, str]:
    """The settings that were derived, and those that most decide the result."""
    assert isinstance(config.chunk_size, int)
    source, exact = inputs.source, config.gradient == "exact"
    state = state_bytes(source.plan, model.dtype.itemsize, inputs.longest_prompt, config.chunk_size, exact)
    data = {"train_data": inputs.train, "eval_data": inputs.eval}
    extension = f" (the model's own {source.own_length:,}, extended with YaRN)" if source.is_extended else ""
    return {
        "model_name": f"{config.model_name} ({model.config.model_type})",
        "layers": str(source.plan),
        **_what_is_trained(config, model),
        "device": f"{config.device} ({device_name(model.device)})",
        "dtype": config.dtype + _how_weights_are_held(model, source),
        **{name: f"{len(rows):,} rows, of up to {rows.longest:,} tokens" for name, rows in data.items() if rows},
        "max_context_length": f"{config.max_context_length:,}{extension}",
        "reward": ", ".join(reward.name for reward in inputs.scorer.rewards),
        "num_steps": f"{config.num_steps:,}, each of {config.prompts_per_step} x {config.num_generations} responses",
        "gradient": config.gradient,
        "chunk_size": f"{config.chunk_size:,} (the longest prompt's state takes {size(state)})",
        "output_dir": str(config.output_dir),
    }


def _what_is_trained(config: LongStrawConfig, model: Any) -> dict[str, str]:
    if not isinstance(model, PeftModel):
        trained, total = (sum(p.numel() for p in model.parameters() if p.requires_grad or every) for every in (0, 1))
        return {"trains": f"{trained:,} weights, {trained / total:.1%} of all (no adapter)"}
    trained, total = model.get_nb_trainable_parameters()
    is_lora = model.active_peft_config.peft_type == "LORA"
    method = f"LoRA, rank {config.lora_rank}, alpha {config.lora_alpha:g}" if is_lora else "its adapter"
    return {
        "trains": f"{trained:,} weights, {trained / total:.1%} of all ({method})",
        "adapts": ", ".join(f"{count} {name}" for name, count in adapted(model).items()),
    }


def _how_weights_are_held(model: Any, source: ModelSource) -> str:
    if is_widened(source.config):
        return f", widened from the checkpoint's {stored_format(source.config)}"
    if not is_4_bit(model):
        return ""
    fused = any(weight.ndim == 3 and "experts" in name for name, weight in model.named_parameters())
    return ", with linear layers in 4 bits" + (" (but not the routed experts)" if fused else "")
