"""The model of a TRL trainer: by name wherever longstraw can load it, so that it is loaded within the budget."""

import os
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoTokenizer

from longstraw.models.devices import choose_device, dtype_name
from longstraw.models.load.loading import auto_class
from longstraw.trl.fields import Fields
from longstraw.trl.translation import Settings

_CHOSEN_HERE = ("attn_implementation", "device_map", "use_cache", "low_cpu_mem_usage")
_OF_THE_REPOSITORY = ("revision", "token", "subfolder", "cache_dir", "local_files_only")


class Opened(NamedTuple):
    model: Any  # None if `model_name` names it
    tokenizer: Any  # None for the model's own
    settings: Settings  # with all that loading the model decides


def open_if_needed(model: Any, tokenizer: Any, fields: Fields, settings: Settings, quantization_config: Any) -> Opened:
    """Load a model that is given by name only if that takes options which are no settings."""
    if not isinstance(model, str | os.PathLike):
        return Opened(model, tokenizer, settings | {"dtype": dtype_name(model.dtype)})
    options = {"quantization_config": quantization_config} if quantization_config else {}
    for name, value in (fields["model_init_kwargs"] or {}).items():
        if value is not None and name not in _CHOSEN_HERE and (name, value) != ("revision", "main"):
            options[name] = value
    stored_in = options.pop("dtype", None) or options.pop("torch_dtype", None) or "float32"
    trusts_code = options.pop("trust_remote_code", False) or settings["trust_remote_code"]
    settings = {"dtype": str(stored_in).removeprefix("torch."), **settings, "trust_remote_code": trusts_code}
    if not options:
        return Opened(None, tokenizer, settings | {"model_name": model})

    where = {name: options[name] for name in _OF_THE_REPOSITORY if name in options}
    if tokenizer is None:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trusts_code, **where)
    options |= {"dtype": getattr(torch, settings["dtype"], settings["dtype"]), "trust_remote_code": trusts_code}
    kind = auto_class(AutoConfig.from_pretrained(model, trust_remote_code=trusts_code, **where))
    loaded = kind.from_pretrained(model, device_map=choose_device(settings.get("device", "auto")), **options)
    return Opened(loaded, tokenizer, settings | {"dtype": dtype_name(loaded.dtype)})
