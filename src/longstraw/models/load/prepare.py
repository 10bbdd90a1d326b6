"""Making a causal LM ready to train: loading it, adding LoRA, and sharding it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.models.devices import choose_device, dtype_name
from longstraw.models.layers.find import text_decoder
from longstraw.models.load.loading import is_image_text_only
from longstraw.models.load.opening import Say, merged, open_base, open_model, say_nothing, with_adapter
from longstraw.models.load.source import ModelSource, skeleton
from longstraw.models.rope import extend_in_place
from longstraw.models.sharding.weights import ShardedWeights, loading_shards, unsharded_stand_ins
from longstraw.models.support import causal_lm
from longstraw.models.targets import add_adapter, add_lora, is_in_experts, require_same_targets
from longstraw.parallel.shards import local_tensor
from longstraw.parallel.world import World

_OF_AN_ADAPTER = ("peft_type", "r", "lora_alpha", "use_dora", "use_rslora", "bias")


def prepare_model(
    config: LongStrawConfig, source: ModelSource, model: Any, say: Say = say_nothing, world: World | None = None
) -> tuple[Any, LongStrawConfig]:
    """Load the model unless it is given, and add LoRA unless it has an adapter.

    Returns the model, and the settings with the device, type and adapter that it really has.
    """
    device = choose_device(config.device)
    if model is None:
        with _loading_own_shards(source, world):
            lm = open_base(config, source, say)
        with unsharded_stand_ins(lm):
            model = with_adapter(lm, config, source, say)
        if source.adapter and not config.lora_rank:
            model = merged(model).requires_grad_()
            say("merged that adapter into the weights, as lora_rank is 0")
        if not source.adapter or not config.lora_rank:
            _freeze_encoders(model)
    else:
        _require_dtype(config, dtype_name(model.dtype))
        if model.device.type != device.type or (config.num_gpus > 1 and model.device != device):
            model.to(device)
        if source.is_extended:
            extend_in_place(causal_lm(model), source.config)

    came_with_adapter = isinstance(model, PeftModel)
    if came_with_adapter:
        lora = own_adapter_settings(config, model.active_peft_config)
        require_same_targets(causal_lm(model), config.lora_target_modules)
        _require_same_adapter(model.active_peft_config, config.peft_config or {})
    elif config.peft_config is not None:
        with unsharded_stand_ins(model):
            model = add_adapter(model, config.peft_config)
        lora = own_adapter_settings(config, model.active_peft_config)
    elif config.lora_rank:
        lora = {"lora_alpha": new_adapter_alpha(config)}
        with unsharded_stand_ins(model):
            model = add_lora(
                model, config.lora_rank, lora["lora_alpha"], config.lora_experts, config.lora_target_modules
            )
    else:
        lora = {}
        _require_valid_generation_config(model)
    is_open = "reference" in config.objective_spec.scopes and "reference_adapter" not in config.model_fields_set
    if is_open and config.lora_rank and not came_with_adapter:
        lora["reference_adapter"] = _changes_base(model.active_peft_config)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("The model has no weight to train. Load an adapter with is_trainable=True.")
    if world and world.layout.divides_weights:
        ShardedWeights(causal_lm(model), world)
    return model, config.updated({"device": device.type, "dtype": dtype_name(model.dtype), **lora})


def load_master_weights(config: LongStrawConfig, source: ModelSource, model: Any, world: World) -> dict[str, Tensor]:
    """Return the checkpoint's weights in fp32 and in host memory, if all weights are trained in 16 bits.

    The result is empty if the checkpoint cannot be more precise than the loaded model.
    """
    trains_16_bit_weights = not isinstance(model, PeftModel) and model.dtype.itemsize < 4
    may_be_float32 = source.config.dtype == torch.float32 or source.foreign or source.adapter
    if not trains_16_bit_weights or not may_be_float32 or source.is_random:
        return {}
    device = config.device if world.layout.divides_weights else "cpu"  # a shard must lie where its mesh does
    with _loading_own_shards(source, world):
        precise = open_model(config.updated({"device": device, "dtype": "float32"}), source)
    if source.adapter:
        precise = merged(precise)
    return {name: local_tensor(weight).detach().cpu() for name, weight in precise.named_parameters()}


def _loading_own_shards(source: ModelSource, world: World | None) -> AbstractContextManager[None]:
    """Return a context in which this rank loads only its own shards, if the layout divides the weights."""
    if world and world.layout.divides_weights:
        return loading_shards(type(skeleton(source.config)), world)
    return nullcontext()


def _freeze_encoders(lm: Any) -> None:
    """Freeze the parts that only images pass through. They get no gradient, but weight decay would shrink them."""
    if is_image_text_only(lm.config):
        of_text = {*text_decoder(lm).parameters(), *lm.get_output_embeddings().parameters()}
        for weight in set(lm.parameters()) - of_text:
            weight.requires_grad_(False)


def _changes_base(adapter: Any) -> bool:
    """Return whether switching a new adapter off would not give back the model that it began as, as with PiSSA."""
    has_plain_start = getattr(adapter, "init_lora_weights", True) in (True, "gaussian")
    return not has_plain_start or getattr(adapter, "bias", "none") != "none"


def _require_same_adapter(adapter: Any, fields: Mapping[str, Any]) -> None:
    for name in _OF_AN_ADAPTER:
        if name in fields and getattr(adapter, name, None) != fields[name]:
            raise UserError(
                f"peft_config has {name} {fields[name]}, but the model's own adapter differs. Leave it out."
            )


def _require_valid_generation_config(model: Any) -> None:
    try:
        model.generation_config.validate(strict=True)
    except ValueError as error:
        detail = " ".join(str(error).split())
        raise UserError(f"transformers would refuse to save this model. Mend its generation_config: {detail}") from None


def _require_dtype(config: LongStrawConfig, model_dtype: str) -> None:
    if model_dtype not in ("float32", "bfloat16", "float16"):
        raise UserError(f"The model is in {model_dtype}. Load it in float32, bfloat16 or float16.")
    if config.dtype not in ("auto", model_dtype):
        raise UserError(f"dtype is {config.dtype}, but the model is in {model_dtype}. Load it in that type.")


def new_adapter_alpha(config: LongStrawConfig) -> float:
    """Return `lora_alpha`, which is twice the rank unless it is set."""
    return config.lora_alpha or 2 * config.lora_rank


def own_adapter_settings(config: LongStrawConfig, adapter: Any) -> dict[str, Any]:
    """Return the LoRA settings that a PEFT config implies. Raise `UserError` if the user has set others."""
    settings = {}
    if adapter.peft_type == "LORA":
        settings = {"lora_rank": adapter.r, "lora_alpha": adapter.lora_alpha}
    target_parameters = getattr(adapter, "target_parameters", None) or ()
    settings["lora_experts"] = any(map(is_in_experts, [*target_parameters, *(adapter.target_modules or ())]))
    for name in {"lora_rank", "lora_alpha", "lora_experts"} & config.model_fields_set:
        if getattr(config, name) not in (None, settings.get(name)):
            raise UserError(f"{name} is {getattr(config, name)}, but the model's own adapter differs. Leave it unset.")
    return settings
