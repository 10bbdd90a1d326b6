"""Finding out all that can be known of a causal LM before its weights load."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    PreTrainedConfig,
)

from longstraw.config.fields import MAX_CONTEXT_LENGTH
from longstraw.config.runs import read_json
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.models.layers.find import find_layers, plan_of
from longstraw.models.load.foreign import ForeignCheckpoint, adapter_vocabulary, fit_checkpoint
from longstraw.models.load.loading import auto_class, is_image_text_only, load_config, load_tokenizer
from longstraw.models.load.locating import (
    ADAPTER_CONFIG,
    QUANTIZATION,
    Location,
    find_location,
    has_tokenizer,
    locate,
    locate_model,
)
from longstraw.models.load.overrides import config_for_random_weights, with_overrides
from longstraw.models.load.quantization import is_4_bit, is_widened, require_bitsandbytes, stored_format
from longstraw.models.load.weight_files import STOCK_FILES, UnreadableWeights, find_weights
from longstraw.models.refusal import refuse, refusing_failures
from longstraw.models.rope import rope_settings, stretches_itself, with_longer_context
from longstraw.models.support import causal_lm, check_config
from longstraw.specs.layers import LayerPlan


@dataclass(frozen=True)
class ModelSource:
    """Where a causal LM comes from, and all that is known of it before its weights load."""

    name: str | None  # the hub id or absolute path that the user named
    location: Location | None  # None for a model that was passed in with no name
    foreign: ForeignCheckpoint | None
    config: Any  # transformers' config, with its positions extended if need be, and an adapter's vocabulary
    plan: LayerPlan
    own_length: int  # the model's context length before any extension
    context_length: int
    own_vocabulary: int  # the base model's, which an adapter may enlarge
    is_random: bool = False

    @property
    def facts(self) -> dict[str, Any]:
        """The fields of the text model's config."""
        return self.config.get_text_config().to_dict()

    @property
    def description(self) -> dict[str, str]:
        """The lines about the model that are printed before a run, by their labels."""
        return {
            "model_name": f"{self.name or 'none'} ({self.config.get_text_config().model_type})",
            "layers": str(self.plan),
        }

    @property
    def vocabulary(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def lacks_tokenizer(self) -> bool:
        """Whether the model is known to come with no tokenizer. One on the hub is assumed to have one."""
        if self.location is None:
            return True
        folder = Path(self.location.tokenizer)
        return folder.is_absolute() and not has_tokenizer(folder)

    @property
    def is_extended(self) -> bool:
        return self.context_length > self.own_length

    @property
    def is_resized(self) -> bool:
        return self.vocabulary != self.own_vocabulary

    @property
    def stored_config(self) -> Any:
        """The config of the weights under the adapter, as they are stored."""
        return _with_vocabulary(self.config, self.own_vocabulary) if self.is_resized else self.config

    @property
    def adapter(self) -> Path | None:
        return self.location.adapter if self.location else None

    def settled(self, config: LongStrawConfig) -> LongStrawConfig:
        """Return `config` with the names resolved, and with the settings that this model decides.

        An adapter brings its rank, and the quantization that it was trained with.
        """
        found: dict[str, Any] = {"model_name": self.name, "max_context_length": self.context_length}
        if config.init_from:
            found["init_from"] = locate_model(config.init_from, "init_from") if config.model_name else None
        if config.tokenizer_name:
            found["tokenizer_name"] = locate(config.tokenizer_name, "tokenizer_name")
        if self.adapter and (self.adapter / QUANTIZATION).is_file() and not stored_format(self.config):
            found["quantization"] = "nf4"
        if self.adapter and "lora_rank" not in config.model_fields_set:
            adapter_config = read_json(self.adapter / ADAPTER_CONFIG)
            if adapter_config.get("peft_type") == "LORA":
                found["lora_rank"] = adapter_config.get("r")
        return config.updated(found)

    def load_tokenizer(self, config: LongStrawConfig) -> Any:
        return tokenizer_of(config, self.location)

    def prompt_limit(self, config: LongStrawConfig) -> int:
        """Return the most tokens that a prompt may have, or raise `UserError` if there is no room for one."""
        if config.reserved_tokens >= self.context_length:
            raise UserError(
                f"max_completion_length {config.max_completion_length:,} leaves no room for a prompt in "
                f"max_context_length {self.context_length:,}. Lower it."
            )
        return self.context_length - config.reserved_tokens


def tokenizer_of(config: LongStrawConfig, location: Location | None) -> Any:
    """Load the tokenizer that `tokenizer_name` names, or else the model's own."""
    if config.tokenizer_name:
        return load_tokenizer(locate(config.tokenizer_name, "tokenizer_name"), config.trust_remote_code)
    if location is None:
        raise UserError("This model has no name to find its tokenizer by. Pass tokenizer= as well, or tokenizer_name.")
    return load_tokenizer(location.tokenizer, config.trust_remote_code)


def layer_plan(model: nn.Module | PreTrainedConfig | str | os.PathLike[str]) -> LayerPlan:
    """Return the layers that keep state in a model, without loading any weights.

    `model` is a model, which may be on the meta device, or a config, a hub id or a folder.
    """
    if isinstance(model, str | os.PathLike):
        model = load_config(find_location(os.fspath(model), None).config, trust_remote_code=False)
    with refusing_failures("reading its layers"):
        lm = causal_lm(skeleton(model) if isinstance(model, PreTrainedConfig) else model)
        return plan_of(lm, find_layers(lm))


def skeleton(model_config: Any) -> Any:
    """Build the causal LM on the meta device, unless its config rules it out."""
    has_masked_lm = type(model_config) in MODEL_FOR_MASKED_LM_MAPPING
    if type(model_config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not is_image_text_only(model_config):
        hint = "; for an encoder, set objective to mlm" if has_masked_lm else ""
        refuse(f"transformers has no causal LM of the family '{model_config.model_type}'{hint}")
    if has_masked_lm and not getattr(model_config, "is_decoder", True):
        refuse(f"it is a {model_config.model_type} encoder, whose attention is bidirectional; set objective to mlm")
    model_config = copy.deepcopy(model_config)
    if is_widened(model_config):
        del model_config.quantization_config
    check_config(model_config)
    with refusing_failures("building it from its config"), torch.device("meta"):
        return auto_class(model_config).from_config(model_config)


def find_source(config: LongStrawConfig, model: Any, with_weights: bool = True) -> ModelSource:
    """Locate and describe the model that the settings name. `model` is the caller's own, or None.

    With `with_weights`, the names and shapes of local weights are read too.
    """
    is_random = config.init == "random" and model is None
    foreign = None
    if model is not None:
        lm = causal_lm(model)
        _require_savable(model)
        name = config.model_name or lm.name_or_path or None
        location = Location(name) if name else None
        model_config = lm.config
    elif is_random:
        name, location, model_config = config_for_random_weights(config)
    else:
        location = find_location(config.model_name, config.init_from)
        name = locate_model(config.model_name or config.init_from or "")
        model_config = with_overrides(_load_config(location, config.trust_remote_code), config)
        if with_weights and (foreign := _foreign_checkpoint(location, model_config, config)):
            model_config = foreign.config

    own_vocabulary = getattr(model_config.get_text_config(), "vocab_size", 0)
    if with_weights and location and location.adapter and (rows := adapter_vocabulary(location.adapter)):
        stored = model_config if foreign else load_config(location.base, config.trust_remote_code)
        own_vocabulary = stored.get_text_config().vocab_size
        model_config = _with_vocabulary(model_config, rows)
    plan = layer_plan(model_config if model is None else model)

    own_length = getattr(model_config.get_text_config(), "max_position_embeddings", None) or MAX_CONTEXT_LENGTH
    length = config.max_context_length or min(own_length, MAX_CONTEXT_LENGTH)
    if stretches_itself(model_config.get_text_config()):
        own_length = max(own_length, length)
    if length > own_length:
        model_config = with_longer_context(model_config, length)
    source = ModelSource(name, location, foreign, model_config, plan, own_length, length, own_vocabulary, is_random)
    _check_quantization(source.settled(config) if source.adapter else config, model_config, model)
    return source


def _load_config(location: Location, trust_remote_code: bool) -> Any:
    """Load the config. One that was saved with an adapter has the positions, but only the base's has its storage."""
    model_config = load_config(location.config, trust_remote_code)
    if location.config != location.base:
        vars(model_config).pop("quantization_config", None)
        base_config = load_config(location.base, trust_remote_code)
        if stored_format(base_config):
            model_config.quantization_config = base_config.quantization_config
    return model_config


def _with_vocabulary(model_config: Any, size: int) -> Any:
    model_config = copy.deepcopy(model_config)
    model_config.get_text_config().vocab_size = size
    return model_config


def _foreign_checkpoint(location: Location, model_config: Any, config: LongStrawConfig) -> ForeignCheckpoint | None:
    """Return how to fit the weights to the model, or None if `from_pretrained` can load them as they are."""
    if location.weights is None:
        if Path(location.base).is_absolute():
            find_weights(Path(location.base))  # raises if the folder holds several sets of weights
        return None
    folder = location.weights.parent
    is_in_base = folder == Path(location.base)
    if stored_format(model_config) and is_in_base:  # its tensors are packed, and only transformers can read them
        return None
    if not is_in_base and (folder / "config.json").is_file():
        their_config = load_config(str(folder), config.trust_remote_code).get_text_config()
        if rope_settings(their_config) != rope_settings(model_config.get_text_config()):
            raise UserError(f"{folder} has other RoPE settings than {location.base}. Give it as model_name instead.")
    is_stock = is_in_base and location.weights.name in STOCK_FILES
    try:
        found = fit_checkpoint(location.weights, model_config, skeleton(model_config), config.allow_partial_load)
    except UnreadableWeights:
        if not is_stock:
            raise
        return None  # transformers will try, and say what is wrong
    return None if is_stock and not found.notes else found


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
    if config.quantization and config.init == "random":
        raise UserError("quantization is nf4, but init is random. Leave one of them out.")
    if config.quantization and is_widened(model_config):
        raise UserError(
            f"quantization is nf4, but this checkpoint is in {stored_format(model_config)}. Leave it unset, or use a "
            "16-bit copy."
        )
    if config.quantization or stored_format(model_config) == "bitsandbytes":
        require_bitsandbytes()
        if not config.lora_rank:
            raise UserError("4-bit weights cannot be trained. Set lora_rank above 0, or train a 16-bit model.")
