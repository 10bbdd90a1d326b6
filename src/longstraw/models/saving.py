"""Saving trained weights so that stock transformers and PEFT load the model that was trained."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from longstraw.errors import UserError
from longstraw.models.loading import load_config, without_progress_bars
from longstraw.models.quantization import is_4_bit
from longstraw.models.source import ModelSource

BASE_CONFIG = "base_config"  # a folder: a config.json beside the adapter would make it look like a whole model

_TEXT_PREFIX, _MULTIMODAL_PREFIX = "base_model.model.model.", "base_model.model.model.language_model."


@dataclass(frozen=True)
class Saver:
    """Knows how the model in memory differs from its checkpoint, which an adapter alone cannot say."""

    extended_config: Any = None
    has_two_classes: bool = False

    def after_loading(self, source: ModelSource) -> Self:
        return type(self)(
            source.config if source.is_extended else self.extended_config,
            self.has_two_classes or _has_two_classes(source),
        )

    def save(self, folder: Path, model: Any, state: Mapping[str, Tensor], tokenizer: Any) -> None:
        with without_progress_bars():
            model.save_pretrained(folder, state_dict=dict(state))
        tokenizer.save_pretrained(folder)
        if not isinstance(model, PeftModel):
            _declare_float32(folder)
            return
        if self.extended_config:
            self.extended_config.save_pretrained(folder / BASE_CONFIG)
        if is_4_bit(model):
            (folder / "quantization.json").write_text(model.config.quantization_config.to_json_string(use_diff=False))
        if self.has_two_classes:
            _add_other_names(folder / "adapter_model.safetensors")


def _has_two_classes(source: ModelSource) -> bool:
    """Whether the checkpoint is multimodal, and its causal LM is its text part alone."""
    config = source.config
    if config.model_type.endswith("_text") and source.name:  # a model that was passed in may be such a part
        with suppress(UserError):
            config = load_config(source.name, trust_remote_code=False)
    causal_lm = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return "text_config" in config.sub_configs and causal_lm is not None and causal_lm.config_class is not type(config)


def _declare_float32(folder: Path) -> None:
    """The trained weights are saved in fp32. Loaded in the type they were run in, small updates would round away."""
    config = AutoConfig.from_pretrained(folder)
    config.dtype = "float32"
    config.save_pretrained(folder)


def _add_other_names(path: Path) -> None:
    """Each of the checkpoint's two classes skips an adapter that has only the other's names."""
    weights = {}
    for name, weight in load_file(path).items():
        as_text = name.replace(_MULTIMODAL_PREFIX, _TEXT_PREFIX, 1)
        for spelling in {name, as_text, as_text.replace(f"{_TEXT_PREFIX}layers.", f"{_MULTIMODAL_PREFIX}layers.", 1)}:
            weights[spelling] = weight.clone()
    save_file(weights, path, metadata={"format": "pt"})
