"""Saving trained weights so that stock transformers and PEFT load the model that was trained."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor

from longstraw.models.loading import without_progress_bars
from longstraw.models.source import ModelSource
from longstraw.models.support import causal_lm

BASE_CONFIG = "base_config"  # a folder: a config.json beside the adapter would make it look like a whole model

_TEXT_PREFIX, _MULTIMODAL_PREFIX = "base_model.model.model.", "base_model.model.model.language_model."


@dataclass(frozen=True)
class Saver:
    """Knows how the model in memory differs from its checkpoint, which an adapter alone cannot say."""

    extended_config: Any = None
    is_text_part: bool = False  # of a multimodal checkpoint

    def after_loading(self, source: ModelSource, model: Any) -> Self:
        return type(self)(
            source.config if source.is_extended else self.extended_config,
            self.is_text_part or source.config.model_type != causal_lm(model).config.model_type,
        )

    def save(self, folder: Path, model: Any, state: Mapping[str, Tensor], tokenizer: Any) -> None:
        with without_progress_bars():
            model.save_pretrained(folder, state_dict=dict(state))
        tokenizer.save_pretrained(folder)
        if isinstance(model, PeftModel) and self.extended_config:
            self.extended_config.save_pretrained(folder / BASE_CONFIG)
        if isinstance(model, PeftModel) and self.is_text_part:
            _add_multimodal_names(folder / "adapter_model.safetensors")


def _add_multimodal_names(path: Path) -> None:
    """Such a checkpoint loads as either of two classes, and each skips an adapter that has the other's names."""
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    renamed = {name.replace(_TEXT_PREFIX, _MULTIMODAL_PREFIX, 1): weight.clone() for name, weight in weights.items()}
    save_file({**weights, **renamed}, path, metadata={"format": "pt"})
