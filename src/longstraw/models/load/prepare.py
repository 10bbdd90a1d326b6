"""From settings to a model that is ready to train."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.models.devices import choose_device, dtype_name
from longstraw.models.load.opening import Say, merged, open_base, open_model, say_nothing, with_adapter
from longstraw.models.load.source import ModelSource, skeleton
from longstraw.models.rope import extend_in_place
from longstraw.models.sharding.weights import ShardedWeights, loading_shards, unsharded_stand_ins
from longstraw.models.support import causal_lm
from longstraw.models.targets import add_lora
from longstraw.parallel.shards import local_tensor
from longstraw.parallel.world import World


def prepare_model(
    config: LongStrawConfig, source: ModelSource, model: Any, say: Say = say_nothing, world: World | None = None
) -> tuple[Any, LongStrawConfig]:
    """Load the model unless it is given, and add LoRA unless it has an adapter."""
    device = choose_device(config.device)
    if model is None:
        with _own_part(source, world):
            lm = open_base(config, source, say)
        with unsharded_stand_ins(lm):
            model = with_adapter(lm, config, source, say)
        if source.adapter and not config.lora_rank:
            model = merged(model).requires_grad_()
            say("merged that adapter into the weights, as lora_rank is 0")
    else:
        _require_dtype(config, dtype_name(model.dtype))
        if model.device.type != device.type or (config.num_gpus > 1 and model.device != device):
            model.to(device)
        if source.is_extended:
            extend_in_place(causal_lm(model), source.config)

    if isinstance(model, PeftModel):
        lora = own_adapter_settings(config, model.active_peft_config)
    elif config.lora_rank:
        lora = {"lora_alpha": config.lora_alpha or 2 * config.lora_rank}
        with unsharded_stand_ins(model):
            model = add_lora(model, config.lora_rank, lora["lora_alpha"], config.lora_experts)
    else:
        lora = {}
        _require_valid_generation_config(model)
    if not any(p.requires_grad for p in model.parameters()):
        raise UserError("The model has no weight to train. Load an adapter with is_trainable=True.")
    if world and world.layout.divides_weights:
        ShardedWeights(causal_lm(model), world)
    return model, config.updated({"device": device.type, "dtype": dtype_name(model.dtype), **lora})


def load_master_weights(config: LongStrawConfig, source: ModelSource, model: Any, world: World) -> dict[str, Tensor]:
    """The weights of a checkpoint that may be in fp32, and was loaded in 16 bits to train them all, in host memory."""
    is_narrow = source.config.dtype != torch.float32 and not source.foreign and not source.adapter
    if isinstance(model, PeftModel) or model.dtype.itemsize >= 4 or is_narrow or source.is_random:
        return {}
    device = config.device if world.layout.divides_weights else "cpu"  # a shard must lie where its mesh does
    with _own_part(source, world):
        master_weights = open_model(config.updated({"device": device, "dtype": "float32"}), source)
    if source.adapter:
        master_weights = merged(master_weights)
    return {name: local_tensor(weight).detach().cpu() for name, weight in master_weights.named_parameters()}


def _own_part(source: ModelSource, world: World | None) -> AbstractContextManager[None]:
    if world and world.layout.divides_weights:
        return loading_shards(type(skeleton(source.config)), world)
    return nullcontext()


def _require_valid_generation_config(model: Any) -> None:
    try:
        model.generation_config.validate(strict=True)
    except ValueError as error:
        detail = " ".join(str(error).split())
        raise UserError(f"transformers would refuse to save this model. Mend its generation_config: {detail}") from None


def _require_dtype(config: LongStrawConfig, own: str) -> None:
    if own not in ("float32", "bfloat16", "float16"):
        raise UserError(f"The model is in {own}. Load it in float32, bfloat16 or float16.")
    if config.dtype not in ("auto", own):
        raise UserError(f"dtype is {config.dtype}, but the model is in {own}. Load it in that type.")


def own_adapter_settings(config: LongStrawConfig, adapter: Any) -> dict[str, Any]:
    own = {"lora_rank": adapter.r, "lora_alpha": adapter.lora_alpha} if adapter.peft_type == "LORA" else {}
    targets = [*(getattr(adapter, "target_parameters", None) or ()), *(adapter.target_modules or ())]
    own["lora_experts"] = any("experts" in target.split(".") for target in targets)
    for name in {"lora_rank", "lora_alpha", "lora_experts"} & config.model_fields_set:
        if getattr(config, name) not in (None, own.get(name)):
            raise UserError(f"{name} is {getattr(config, name)}, but the model's own adapter differs. Leave it unset.")
    return own
