"""Applying `config_overrides` to a model's config, and building a model with random weights."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING

from longstraw.compat.pretrained import NAME_OR_PATH_KEY
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError, brief, did_you_mean
from longstraw.models.load.loading import explained, load_config
from longstraw.models.load.locating import Location, locate_model

# These describe a checkpoint, so they do not hold for random weights.
_CHECKPOINT_FIELDS = ("dtype", "quantization_config", "architectures", NAME_OR_PATH_KEY)
_PER_LAYER_FIELDS = ("layer_types", "mlp_layer_types", "indexer_types", "no_rope_layers")
_UNIVERSAL_FIELDS = ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")


def config_for_random_weights(config: LongStrawConfig) -> tuple[str | None, Location | None, Any]:
    """Return the resolved `model_name`, the place where a tokenizer may be, and the model's config."""
    overrides = config.config_overrides or {}
    if config.model_name is None:
        family = overrides.get("model_type")
        if family is None:
            raise UserError(
                "init is random, which needs a config. Give model_name, or a model_type in config_overrides."
            )
        if not isinstance(family, str) or family not in CONFIG_MAPPING:
            hint = did_you_mean(str(family), CONFIG_MAPPING.keys())
            raise UserError(f"transformers has no model_type {brief(family)}.{hint}")
        return None, None, _build_config(CONFIG_MAPPING[family], {}, overrides)
    name = locate_model(config.model_name)
    text = load_config(name, config.trust_remote_code).get_text_config()
    fields = {key: value for key, value in text.to_dict().items() if key not in _CHECKPOINT_FIELDS}
    location = Location(str(Path(name).parent) if Path(name).is_file() else name)
    return name, location, _build_config(type(text), fields, overrides)


def with_overrides(model_config: Any, config: LongStrawConfig) -> Any:
    """Return the model's config with `config_overrides` applied to its text model."""
    if not config.config_overrides:
        return model_config
    text = model_config.get_text_config()
    changed = _build_config(type(text), text.to_dict(), config.config_overrides)
    if text is model_config:
        return changed
    model_config.text_config = changed
    return model_config


def require_fields(overrides: Mapping[str, Any], known: Collection[str], family: str) -> None:
    """Raise `UserError` if `config_overrides` has a field that is not among the `known` ones of this family."""
    if unknown := next((name for name in overrides if name not in known), None):
        raise UserError(f"config_overrides has {brief(unknown)}, which {family} lacks.{did_you_mean(unknown, known)}")


def build_seeded(build: Callable[[], Any], config: LongStrawConfig) -> Any:
    """Call `build` with the host's generator seeded, so that random weights are the same on every device and rank."""
    with torch.random.fork_rng([]), explained("Cannot build the model from its config"):
        torch.default_generator.manual_seed(config.seed)
        return build()


def _build_config(config_class: Any, fields: dict[str, Any], overrides: Mapping[str, Any]) -> Any:
    family = config_class.model_type
    known = {*config_class().to_dict(), *fields, *config_class.attribute_map, *_UNIVERSAL_FIELDS}
    if "rope_parameters" in known:
        known |= {"rope_theta", "head_dim"}
    require_fields(overrides, known, family)
    if overrides.get("model_type", family) != family:
        raise UserError(f"config_overrides has another model_type than {family}. Leave model_name unset.")
    changes = {config_class.attribute_map.get(name, name): value for name, value in overrides.items()}
    if "num_hidden_layers" in changes:
        fields = {name: value for name, value in fields.items() if name not in _PER_LAYER_FIELDS}
    fields = fields | changes
    fields.pop("model_type", None)
    if "rope_theta" in changes and "rope_theta" in (fields.get("rope_parameters") or ()):
        fields["rope_parameters"] = {**fields["rope_parameters"], "rope_theta": fields.pop("rope_theta")}
    with explained("config_overrides does not give a valid config"):
        return config_class(**fields)
