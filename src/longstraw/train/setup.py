"""Getting the model ready to train, and deriving the settings that depend on it and on the machine."""

from typing import Any

from peft import PeftModel

from longstraw.attention.select import select_kernel
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.models.devices import choose_device, choose_dtype, device_name, dtype_name, free_bytes
from longstraw.models.loading import add_lora, load_weights
from longstraw.models.reference import Reference
from longstraw.plan.sizes import ModelSpec, choose_chunk_size
from longstraw.train.inputs import Inputs
from longstraw.train.optimizer import Optimizer
from longstraw.train.terminal import size


def prepare_model(config: LongStrawConfig, model: Any) -> tuple[Any, LongStrawConfig]:
    """Load the model unless it is given, and add LoRA unless it has an adapter."""
    device = choose_device(config.device)
    if model is None:
        assert config.model_name is not None
        model = load_weights(config.model_name, device, choose_dtype(config.dtype, device))
    elif dtype_name(model.dtype) not in ("float32", "bfloat16", "float16"):
        raise UserError(f"The model is in {dtype_name(model.dtype)}. Load it in float32, bfloat16 or float16.")
    elif config.dtype not in ("auto", dtype_name(model.dtype)):
        raise UserError(
            f"dtype is {config.dtype}, but the model is in {dtype_name(model.dtype)}. Load it in that type."
        )
    elif model.device.type != device.type:
        model.to(device)

    if isinstance(model, PeftModel):
        lora = _own_adapter_settings(config, model.active_peft_config)
    elif config.lora_rank:
        lora = {"lora_alpha": config.lora_alpha or 2 * config.lora_rank}
        model = add_lora(model, config.lora_rank, lora["lora_alpha"])
    else:
        lora = {}
    if not any(p.requires_grad for p in model.parameters()):
        raise UserError("The model has no weight to train. Load an adapter with is_trainable=True.")
    return model, config.updated({"device": device.type, "dtype": dtype_name(model.dtype), **lora})


def derive_chunk_size(config: LongStrawConfig, model: Any, longest_prompt: int) -> int:
    """Sets aside first what only later steps allocate: the optimizer's state, and the longest prompt's."""
    if config.chunk_size != "auto":
        return config.chunk_size
    spec, item_bytes = ModelSpec.from_config(model.config), model.dtype.itemsize
    # Beside the pages lie their fp32 gradient or, before that, the reference's pages.
    beside = 4 if config.gradient == "exact" else item_bytes if config.beta else 0
    state = longest_prompt * spec.state_bytes_per_token(item_bytes + beside)
    reference = Reference.extra_bytes(model) if config.beta else 0
    spare = free_bytes(model.device) - Optimizer.bytes_needed(model) - reference - state
    return choose_chunk_size(spec, item_bytes, spare, on_gpu=model.device.type == "cuda")


def describe(config: LongStrawConfig, model: Any, inputs: Inputs) -> dict[str, str]:
    """The settings that were derived, and those that most decide the result."""
    spec = ModelSpec.from_config(model.config)
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    share = trained / sum(p.numel() for p in model.parameters())
    adapter = model.active_peft_config if isinstance(model, PeftModel) else None
    lora = adapter and adapter.peft_type == "LORA"
    method = (
        f"LoRA, rank {config.lora_rank}, alpha {config.lora_alpha:g}"
        if lora
        else "its adapter"
        if adapter
        else "no adapter"
    )
    kernel = select_kernel(model.device, model.dtype, spec.head_width, spec.head_width)
    state = inputs.longest_prompt * spec.state_bytes_per_token(model.dtype.itemsize)
    data = {"train_data": inputs.train, "eval_data": inputs.eval}
    return {
        "model_name": f"{config.model_name} ({model.config.model_type})",
        "trains": f"{trained:,} weights, {share:.1%} of all ({method})",
        "device": f"{config.device} ({device_name(model.device)})",
        "dtype": f"{config.dtype}, with {kernel.name} attention",
        **{name: f"{len(rows):,} rows, of up to {rows.longest:,} tokens" for name, rows in data.items() if rows},
        "max_context_length": f"{config.max_context_length:,}",
        "reward": ", ".join(reward.name for reward in inputs.scorer.rewards),
        "num_steps": f"{config.num_steps:,}, each of {config.prompts_per_step} x {config.num_generations} responses",
        "gradient": config.gradient,
        "chunk_size": f"{config.chunk_size:,} (the longest prompt's pages take {size(state)})",
        "output_dir": str(config.output_dir),
    }


def _own_adapter_settings(config: LongStrawConfig, adapter: Any) -> dict[str, Any]:
    own = {"lora_rank": adapter.r, "lora_alpha": adapter.lora_alpha} if adapter.peft_type == "LORA" else {}
    for name in {"lora_rank", "lora_alpha"} & config.model_fields_set:
        if getattr(config, name) not in (None, own.get(name)):
            raise UserError(f"{name} is {getattr(config, name)}, but the model's own adapter differs. Leave it unset.")
    return own
