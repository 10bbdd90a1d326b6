"""Checking rotary positions, and extending them with YaRN (arXiv 2309.00071)."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from longstraw.errors import UserError
from longstraw.models.refusal import refuse

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional", "longrope", "dynamic")
_OF_SLIDING_LAYERS = ("sliding_attention", "main")  # the second is DeepSeek-V4's name for their settings


def rope_settings(config: Any) -> dict[str | None, dict[str, Any]]:
    """Return the RoPE settings by layer type, or under None if all layers share them. Without RoPE there are none."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_type: dict[str | None, Any] = {name: value for name, value in parameters.items() if isinstance(value, dict)}
    if not by_type and parameters.get("rope_theta"):
        return {None: parameters}
    return by_type


def position_limit(config: Any) -> int | None:
    """Return how many positions have a learned embedding, or None: rotary ones run on past the model's length."""
    if rope_settings(config) or _has_no_positions(config):
        return None
    return getattr(config, "max_position_embeddings", None)


def check_rope(config: Any) -> None:
    """Refuse a kind of RoPE that depends on the length of the text in a way that `LengthDependentRope` cannot pin."""
    for settings in rope_settings(config).values():
        kind = settings.get("rope_type", "default")
        if kind not in ROPE_TYPES:
            refuse(f"its RoPE type, '{kind}', is not implemented")
        if kind != "default" and settings.get("short_mscale") != settings.get("long_mscale"):
            refuse("the scale of its RoPE changes with the length of the text, and so from chunk to chunk")


def stretches_itself(config: Any) -> bool:
    """Return whether the model runs past its length as it is: with no positions, or with a `dynamic` RoPE."""
    if _has_no_positions(config):
        return True
    # Hunyuan's, which has an alpha, is fixed.
    return any(each.get("rope_type") == "dynamic" and not each.get("alpha") for each in rope_settings(config).values())


def _has_no_positions(config: Any) -> bool:
    """Return whether only its recurrent layers tell the order of the tokens, as in Nemotron-H and Kimi Linear."""
    return not rope_settings(config) and "linear_attention" in (getattr(config, "layer_types", None) or ())


def with_longer_context(config: Any, length: int) -> Any:
    """Return a copy of `config` for `length` positions."""
    text = config.get_text_config()
    cause = "only rotary positions can be extended"
    if rope_settings(text):
        for extend in (_as_yarn, _as_longrope):
            try:
                return _extended(config, extend, length)
            except (ValueError, KeyError, TypeError) as error:
                cause = f"its positions cannot be extended ({error})"
    raise UserError(
        f"max_context_length {length:,} is past this model's own {text.max_position_embeddings:,}, and {cause}. "
        "Lower it."
    )


def _extended(config: Any, extend: Callable[[Any, str | None, int], dict[str, Any]], length: int) -> Any:
    """Return a copy of `config` with the RoPE settings that `extend` gives, if transformers accepts them."""
    extended = copy.deepcopy(config)
    text = extended.get_text_config()
    for layer_type, settings in rope_settings(text).items():
        if layer_type in _OF_SLIDING_LAYERS:  # such a layer sees no longer distances than before
            continue
        settings.clear()
        settings.update(extend(config.get_text_config(), layer_type, length))
        if hasattr(text, "original_max_position_embeddings"):  # Phi-3's overrides the one in `settings`
            text.original_max_position_embeddings = settings["original_max_position_embeddings"]
    text.max_position_embeddings = length
    text.validate_rope()
    return extended


def extend_in_place(lm: Any, config: Any) -> None:
    """Give a loaded model the positions of `config`, as if it had been loaded with it."""
    own = lm.config.get_text_config()
    wanted = config.get_text_config()
    for name in ("rope_parameters", "max_position_embeddings", "original_max_position_embeddings"):
        if hasattr(wanted, name):
            setattr(own, name, copy.deepcopy(getattr(wanted, name)))
    for module in list(lm.modules()):
        if getattr(module, "config", None) is not own:
            continue
        if hasattr(module, "rope_type"):
            vars(module).update(vars(type(module)(own).to(lm.device)))
        elif hasattr(module, "kv_lora_rank"):  # latent attention folds YaRN's temperature into its scale
            with torch.device("meta"):
                module.scaling = type(module)(own, module.layer_idx).scaling


def _as_yarn(config: Any, layer_type: str | None, length: int) -> dict[str, Any]:
    """Return the RoPE settings of one layer type as YaRN for `length` positions, or raise `ValueError`."""
    settings = rope_settings(config)[layer_type]
    own_length = config.max_position_embeddings
    kind = settings.get("rope_type", "default")
    common = {name: value for name, value in settings.items() if name != "type"}
    if kind == "default":
        factor = length / own_length
        return {**common, "rope_type": "yarn", "factor": factor, "original_max_position_embeddings": own_length}
    if kind == "yarn":
        factor = length / settings["original_max_position_embeddings"]
        return {**common, "factor": max(factor, settings.get("factor") or 1.0)}
    raise ValueError(f"they are of the type '{kind}'")


def _as_longrope(config: Any, layer_type: str | None, length: int) -> dict[str, Any]:
    """Return YaRN for `length` positions as a divisor for each frequency, or raise `ValueError`.

    The divisors are the same at every length. Only in this form can transformers state YaRN on top of the scaling
    that a model was trained with, or for Phi-3 at all.
    """
    settings = rope_settings(config)[layer_type]
    own_length = config.max_position_embeddings
    kind = settings.get("rope_type", "default")
    if kind not in ("default", "linear", "llama3"):
        raise ValueError(f"they are of the type '{kind}'")

    def frequencies(rope: dict[str, Any]) -> tuple[torch.Tensor, float]:
        variant = copy.deepcopy(config)
        variant.rope_parameters = {**variant.rope_parameters, layer_type: rope} if layer_type else rope
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](variant, layer_type=layer_type)

    base = {name: value for name, value in settings.items() if name.startswith(("rope_theta", "partial_rotary"))}
    plain, _ = frequencies({**base, "rope_type": "linear", "factor": 1.0})
    trained = plain if kind == "default" else frequencies(dict(settings))[0]
    # YaRN stretches the frequencies that turn less than once in the model's length, as they are after its scaling.
    turning = {"original_max_position_embeddings": round(own_length / settings.get("factor", 1.0))}
    stretched, temperature = frequencies({**base, **turning, "rope_type": "yarn", "factor": length / own_length})
    divisors = (plain / trained * plain / stretched).tolist()
    return {
        **base,
        "rope_type": "longrope",
        "factor": length / own_length,
        "original_max_position_embeddings": own_length,
        "attention_factor": temperature,
        "short_factor": divisors,
        "long_factor": divisors,
    }
