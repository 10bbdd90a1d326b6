"""A model's config with the fields that the settings change, and a model with random weights."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING

from longstraw.compat.pretrained import NAME_OR_PATH_KEY
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError, brief, did_you_mean
from longstraw.models.load.loading import explained, load_config
from longstraw.models.load.locating import Location, pinned

_OF_THE_WEIGHTS = ("dtype", "quantization_config", "architectures", NAME_OR_PATH_KEY)
_ONE_FOR_EACH_LAYER = ("layer_types", "mlp_layer_types", "indexer_types", "no_rope_layers")


def config_alone(config: LongStrawConfig) -> tuple[str | None, Location | None, Any]:
    """For `init` random: the name as resolved, where a tokenizer may be, and the config."""
    overrides = config.config_overrides or {}
    if config.model_name is None:
        if (family := overrides.get("model_type")) is None:
            raise UserError(
                "init is random, which needs a config. Give model_name, or a model_type in config_overrides."
            )
        if not isinstance(family, str) or family not in CONFIG_MAPPING:
            hint = did_you_mean(str(family), CONFIG_MAPPING.keys())
            raise UserError(f"transformers has no model_type {brief(family)}.{hint}")
        return None, None, _built(CONFIG_MAPPING[family], {}, overrides)
    name = pinned(config.model_name)
    own = load_config(name, config.trust_remote_code).get_text_config()
    fields = {key: value for key, value in own.to_dict().items() if key not in _OF_THE_WEIGHTS}
    return (
        name,
        Location(str(Path(name).parent) if Path(name).is_file() else name),
        _built(type(own), fields, overrides),
    )


def overridden(model_config: Any, config: LongStrawConfig) -> Any:
    if not config.config_overrides:
        return model_config
    text = model_config.get_text_config()
    changed = _built(type(text), text.to_dict(), config.config_overrides)
    if text is model_config:
        return changed
    model_config.text_config = changed
    return model_config


def require_fields(overrides: Mapping[str, Any], known: Collection[str], family: str) -> None:
    if unknown := next((name for name in overrides if name not in known), None):
        raise UserError(f"config_overrides has {brief(unknown)}, which {family} lacks.{did_you_mean(unknown, known)}")


def seeded(build: Callable[[], Any], config: LongStrawConfig) -> Any:
    """On the host, so that the weights are the same on every device and rank."""
    with torch.random.fork_rng([]), explained("Cannot build the model from its config"):
        torch.default_generator.manual_seed(config.seed)
        return build()


def _built(kind: Any, fields: dict[str, Any], overrides: Mapping[str, Any]) -> Any:
    known = {*kind().to_dict(), *fields, *kind.attribute_map, "tie_word_embeddings"}
    known |= {"rope_theta", "head_dim"} if "rope_parameters" in known else set()
    require_fields(overrides, {*known, "bos_token_id", "eos_token_id", "pad_token_id"}, kind.model_type)
    if overrides.get("model_type", kind.model_type) != kind.model_type:
        raise UserError(f"config_overrides has another model_type than {kind.model_type}. Leave model_name unset.")
    changes = {kind.attribute_map.get(name, name): value for name, value in overrides.items()}
    if "num_hidden_layers" in changes:
        fields = {name: value for name, value in fields.items() if name not in _ONE_FOR_EACH_LAYER}
    fields = {name: value for name, value in (fields | changes).items() if name != "model_type"}
    if "rope_theta" in changes and "rope_theta" in (fields.get("rope_parameters") or ()):
        fields["rope_parameters"] = {**fields["rope_parameters"], "rope_theta": fields.pop("rope_theta")}
    with explained("config_overrides does not give a valid config"):
        return kind(**fields)
