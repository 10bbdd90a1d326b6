"""All that is known of a model before its weights load."""

import copy
import os
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from longstraw.config.settings import MAX_CONTEXT_LENGTH, LongStrawConfig
from longstraw.errors import UserError
from longstraw.models.layers.find import find_layers, plan_of
from longstraw.models.loading import load_config, locate
from longstraw.models.quantization import is_4_bit, is_widened, require_bitsandbytes, stored_format
from longstraw.models.refusal import refuse, refusing_failures
from longstraw.models.rope import with_longer_context
from longstraw.models.support import causal_lm, check_config
from longstraw.plan.layers import LayerPlan


@dataclass(frozen=True)
class ModelSource:
    name: str | None  # a hub id or an absolute path
    config: Any  # transformers' config, with its positions extended if need be
    plan: LayerPlan
    own_length: int
    context_length: int

    @property
    def is_extended(self) -> bool:
        return self.context_length > self.own_length

    def prompt_limit(self, config: LongStrawConfig) -> int:
        """The most tokens that a prompt may have. Raises if that is none."""
        if config.max_completion_length >= self.context_length:
            raise UserError(
                f"max_completion_length {config.max_completion_length:,} leaves no room for a prompt in "
                f"max_context_length {self.context_length:,}. Lower it."
            )
        return self.context_length - config.max_completion_length


def layer_plan(model: nn.Module | PreTrainedConfig | str | os.PathLike[str]) -> LayerPlan:
    """The layers that keep state in a model, which may be on the meta device, or in the one that a config, a hub id
    or a folder describes. No weights are loaded."""
    if isinstance(model, str | os.PathLike):
        model = load_config(locate(os.fspath(model)), trust_remote_code=False)
    with refusing_failures("reading its layers"):
        return plan_of(find_layers(causal_lm(skeleton(model) if isinstance(model, PreTrainedConfig) else model)))


def skeleton(model_config: Any) -> Any:
    """The model on the meta device."""
    if type(model_config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        refuse(f"transformers has no causal LM of the family '{model_config.model_type}'")
    model_config = copy.deepcopy(model_config)
    if is_widened(model_config):
        del model_config.quantization_config
    check_config(model_config)
    with refusing_failures("building it from its config"), torch.device("meta"):
        return AutoModelForCausalLM.from_config(model_config)


def find_source(config: LongStrawConfig, model: Any) -> ModelSource:
    """`model` is the caller's own, or None."""
    if model is not None:
        lm = causal_lm(model)
        _require_savable(model)
        name, model_config = config.model_name or lm.name_or_path or None, lm.config
    elif config.model_name is None:
        raise UserError("model_name is not set. Give a hub id or a folder with --model_name.")
    else:
        name = locate(config.model_name)
        model_config = load_config(name, config.trust_remote_code)
    plan = layer_plan(model_config if model is None else model)
    _check_quantization(config, model_config, model)

    own = getattr(model_config.get_text_config(), "max_position_embeddings", None) or MAX_CONTEXT_LENGTH
    length = config.max_context_length or min(own, MAX_CONTEXT_LENGTH)
    return ModelSource(
        name, with_longer_context(model_config, length) if length > own else model_config, plan, own, length
    )


def _require_savable(model: Any) -> None:
    if isinstance(model, PeftModel):
        return
    if any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        raise UserError(
            "The model has adapter layers but is not a PeftModel, so it could not be saved. If an earlier trainer "
            "added them, pass its `trainer.model`. Load a saved adapter with PeftModel.from_pretrained."
        )


def _check_quantization(config: LongStrawConfig, model_config: Any, model: Any) -> None:
    if config.quantization and model is not None and not is_4_bit(model):
        raise UserError("quantization is nf4, but the model is loaded already and not in 4 bits. Give its model_name.")
    if config.quantization and is_widened(model_config):
        raise UserError(
            f"quantization is nf4, but this checkpoint is in {stored_format(model_config)}. Leave it unset, or use a "
            "16-bit copy."
        )
    if config.quantization or stored_format(model_config) == "bitsandbytes":
        require_bitsandbytes()
        if not config.lora_rank:
            raise UserError("4-bit weights cannot be trained. Set lora_rank above 0, or train a 16-bit model.")
