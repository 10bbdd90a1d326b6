"""Loading a model's config, tokenizer and weights."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import logging as transformers_logging

from longstraw.errors import UserError
from longstraw.models.devices import is_out_of_memory
from longstraw.models.load.quantization import is_widened
from longstraw.models.load.weight_files import SUFFIXES


@dataclass(frozen=True)
class LoadReport:
    """A model that was just loaded, and the weights in which it and its checkpoint differ."""

    model: Any
    missing: list[str]  # the model's weights that the checkpoint lacks, or has in another shape
    unexpected: list[str]  # the checkpoint's weights that the model lacks

    def __str__(self) -> str:
        return f"{_summary(self.missing, 'missing')}, {_summary(self.unexpected, 'unexpected')}"


def _summary(names: list[str], kind: str) -> str:
    if not names:
        return f"none {kind}"
    return f"{len(names):,} {kind} ({', '.join(names[:3])})"


def load_config(name: str, trust_remote_code: bool) -> Any:
    """Return the transformers config of a hub id or a folder."""
    with explained(f"Cannot find or read the model {name}. Check its name, the network, and HF_TOKEN if it is gated"):
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def is_image_text_only(config: Any) -> bool:
    """Return whether the family's only class with an LM head also takes images, as that of Kimi K2.5 does."""
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
        return False
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(config: Any) -> Any:
    """Return the auto class that loads a checkpoint with this config as a language model."""
    return AutoModelForImageTextToText if is_image_text_only(config) else AutoModelForCausalLM


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    """Return the tokenizer of a hub id or a folder."""
    with explained(f"Cannot load the tokenizer of {name}. tokenizer_name can name another"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # with no files, transformers makes an empty one
        raise UserError(f"{name} has no tokenizer files. Save the model's tokenizer beside it, or give tokenizer_name.")
    return tokenizer


def load_weights(
    name: str,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    options: dict[str, Any],
    kind: Any = None,
) -> LoadReport:
    """Load the model of that name with the auto class `kind`, or else as a language model.

    `options` go to `from_pretrained`. The class is always transformers' own, as the engine runs no remote model code.
    """
    options = {"trust_remote_code": False, "weights_only": True, **options}
    problem = f"Cannot load the weights of {name}"
    if Path(name).is_absolute() and not any(path.suffix in SUFFIXES for path in Path(name).glob("*")):
        problem += ". For random ones, set init to random"
    with explained(problem):
        return _from_pretrained(kind or auto_class(config), name, config, device, dtype, options)


def load_state(
    skeleton: Any, base: str, device: torch.device, dtype: torch.dtype, options: dict[str, Any]
) -> LoadReport:
    """Load the `state_dict` in `options` into the skeleton's class, with the name and generation config of `base`."""
    with explained(f"Cannot load those weights into {base}"):
        loaded = _from_pretrained(type(skeleton), None, skeleton.config, device, dtype, options)
    with suppress(OSError):  # it may have none
        loaded.model.generation_config = GenerationConfig.from_pretrained(base)
    loaded.model.name_or_path = loaded.model.config.name_or_path = base
    return loaded


def load_adapter(lm: Any, folder: Path) -> LoadReport:
    """Load the adapter in `folder` onto `lm`, ready to train."""
    with explained(f"Cannot load the adapter {folder}"), without_key_warnings():
        model = PeftModel.from_pretrained(lm, str(folder), is_trainable=True)
        report = model.load_adapter(str(folder), "default", is_trainable=True)  # only this call tells what it found
    model.active_peft_config.base_model_name_or_path = lm.name_or_path
    # An adapter for a multimodal checkpoint holds each weight under two names.
    known = {plain_weight_name(name) for name, _ in model.named_parameters()}
    unexpected = [name for name in report.unexpected_keys if plain_weight_name(name) not in known]
    return LoadReport(model, sorted(report.missing_keys), sorted(unexpected))


def plain_weight_name(name: str) -> str:
    """Return an adapter weight's name without the adapter's own, and as a text-only model would have it."""
    return name.replace(".language_model.", ".").replace(".default", "")


def _from_pretrained(
    kind: Any, name: str | None, config: Any, device: torch.device, dtype: torch.dtype, options: dict[str, Any]
) -> LoadReport:
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # its own table of missing weights says that they are random
    try:
        with without_progress_bars():
            model, report = kind.from_pretrained(
                name,
                config=copy.deepcopy(config),
                dtype=dtype,
                device_map=device,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,  # or transformers would fetch code from the Hub
                **options,
            )
    finally:
        transformers_logging.set_verbosity(verbosity)
    if is_widened(config):  # transformers 5.17 widens MXFP4 to bfloat16, whatever `dtype` is
        for weight in model.parameters():
            if weight.dtype == torch.bfloat16:
                weight.data = weight.data.to(dtype)
    misshapen = [entry[0] for entry in report["mismatched_keys"]]
    return LoadReport(model, sorted([*report["missing_keys"], *misshapen]), sorted(report["unexpected_keys"]))


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Turn transformers' progress bars off, since they would tear through longstraw's."""
    enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            transformers_logging.enable_progress_bar()


@contextmanager
def without_key_warnings() -> Iterator[None]:
    """Silence PEFT's warnings about an adapter's names. The caller checks the load itself.

    PEFT would list every second name in an adapter for a multimodal checkpoint.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Found (missing|unexpected) adapter keys")
        yield


@contextmanager
def explained(problem: str) -> Iterator[None]:
    """Turn a library's exception into a `UserError` that states the `problem`, and then the cause in one line."""
    try:
        yield
    except Exception as error:  # the hub, tokenizers and safetensors each raise classes of their own
        if is_out_of_memory(error):
            raise
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        first, *rest = lines or [type(error).__name__]
        cause = f"{first} {rest[0]}" if first.endswith(":") and rest else first
        raise UserError(f"{problem}: {cause}") from error
