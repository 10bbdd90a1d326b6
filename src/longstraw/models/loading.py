"""Loading a model's config, tokenizer and weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from longstraw.config.settings import MODEL_ALIASES
from longstraw.errors import UserError
from longstraw.models.devices import is_out_of_memory


def locate(model_name: str) -> str:
    """A folder's absolute path, or else a hub id."""
    path = Path(model_name).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            holds = "only an adapter" if (path / "adapter_config.json").is_file() else "no config.json"
            raise UserError(f"model_name {path} holds {holds}. Give the folder of a whole transformers model.")
        return str(path.resolve())
    if path.exists() or path.is_absolute() or model_name.startswith(".") or model_name.count("/") > 1:
        raise UserError(f"model_name {path} is not a folder. Give a model's folder or its hub id.")
    return MODEL_ALIASES.get(model_name, model_name)


def load_config(name: str, trust_remote_code: bool) -> Any:
    with _explained(f"Cannot find or read the model {name}. Check its name, the network, and HF_TOKEN if it is gated"):
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    with _explained(f"Cannot load the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # with no files, transformers makes an empty one
        raise UserError(f"{name} has no tokenizer files. Save the model's tokenizer beside it.")
    return tokenizer


def load_weights(name: str, config: Any, device: torch.device, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    """Always as transformers' own class: remote model code is never one that the engine supports."""
    with _explained(f"Cannot load the weights of {name}"), without_progress_bars():
        model, report = AutoModelForCausalLM.from_pretrained(
            name,
            config=copy.deepcopy(config),
            dtype=dtype,
            device_map=device,
            output_loading_info=True,
            trust_remote_code=False,
            weights_only=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}; they would be random.")
    return model


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """transformers' own bars would tear through ours."""
    enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            transformers_logging.enable_progress_bar()


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, tokenizers and safetensors each raise classes of their own
        if is_out_of_memory(error):
            raise
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise UserError(f"{problem}: {cause}") from error
