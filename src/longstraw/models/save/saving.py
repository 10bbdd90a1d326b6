"""Saves trained weights so that stock transformers and PEFT load the model that was trained."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, GenerationConfig

from longstraw.compat.registries import child_slots
from longstraw.errors import UserError
from longstraw.models.load.foreign import adapter_vocabulary
from longstraw.models.load.loading import load_config, without_progress_bars
from longstraw.models.load.locating import BASE_CONFIG, QUANTIZATION
from longstraw.models.load.quantization import is_4_bit
from longstraw.models.load.source import ModelSource
from longstraw.models.patching import replaced

ADAPTER_WEIGHTS = "adapter_model.safetensors"
# How the name of an adapter's weight begins in a checkpoint's text-only class, and in its multimodal class.
_TEXT_PREFIX = "base_model.model.model."
_MULTIMODAL_PREFIX = "base_model.model.model.language_model."


class SavesModel(Protocol):
    """Writes one kind of model in the format that its own library loads."""

    tokenizer_folder: ClassVar[str]  # relative to the model's folder

    def save(self, folder: Path, model: Any, state: Mapping[str, Tensor]) -> None:
        """Write `model` to `folder`, with the weights of the state dict `state`."""
        ...


@dataclass(frozen=True)
class Saver:
    """Saves a transformers or PEFT model.

    Its fields record how the model in memory differs from its checkpoint, which an adapter alone cannot say.
    """

    tokenizer_folder: ClassVar[str] = ""
    extended_config: Any = None  # the base model's config, if its context was extended
    has_two_classes: bool = False  # the checkpoint loads as a multimodal model, and as its text part alone
    has_embeddings: bool = False  # the adapter that was loaded brought embeddings of its own

    def after_loading(self, source: ModelSource) -> Self:
        """Return a saver that also records what loading from `source` has changed."""
        came_extended = source.location is not None and source.location.config != source.location.base
        return type(self)(
            extended_config=source.config if source.is_extended or came_extended else self.extended_config,
            has_two_classes=self.has_two_classes or _has_two_classes(source),
            has_embeddings=self.has_embeddings or bool(source.adapter and adapter_vocabulary(source.adapter)),
        )

    def save(self, folder: Path, model: Any, state: Mapping[str, Tensor]) -> None:
        if not isinstance(model, PeftModel):
            # transformers writes to the config as it saves, and the model may be the caller's own.
            with without_progress_bars(), replaced(vars(model), "config", copy.deepcopy(model.config)):
                model.save_pretrained(folder, state_dict=dict(state))
            _declare_float32(folder)
            return
        options = {"save_embedding_layers": True} if self.has_embeddings else {}
        with without_progress_bars():
            model.save_pretrained(folder, state_dict=dict(state), **options)
        if self.extended_config:
            self.extended_config.save_pretrained(folder / BASE_CONFIG)
        if is_4_bit(model):
            (folder / QUANTIZATION).write_text(model.config.quantization_config.to_json_string(use_diff=False))
        if self.has_two_classes:
            _add_other_names(folder / ADAPTER_WEIGHTS)


def save_base(folder: Path, model: PeftModel) -> None:
    """Save the model under an adapter, for when no checkpoint that stock transformers loads is that model."""
    lm = model.get_base_model()
    with without_progress_bars(), ExitStack() as undo:
        for parent in list(lm.modules()):
            for name, child in list(parent.named_children()):
                if isinstance(child, BaseTunerLayer):
                    undo.enter_context(replaced(child_slots(parent), name, child.get_base_layer()))
                elif isinstance(child, AuxiliaryTrainingWrapper):
                    undo.enter_context(replaced(child_slots(parent), name, child.original_module))
        save_whole(folder, lm)


def save_whole(folder: Path, lm: Any) -> None:
    """Save a model that has no adapter, with the weights as they are in memory."""
    # Unpacking a quantized checkpoint has no inverse, so such a model cannot go back to its original format.
    was_packed = getattr(getattr(lm, "hf_quantizer", None), "pre_quantized", False)
    # transformers loads a generation config with flags that it then ignores, but refuses to save one.
    with replaced(vars(lm), "generation_config", GenerationConfig()):
        lm.save_pretrained(folder, save_original_format=not was_packed)
    if lm.can_generate():
        lm.generation_config.to_json_file(folder / "generation_config.json")


def _has_two_classes(source: ModelSource) -> bool:
    """Return whether the checkpoint is multimodal, and its causal LM is its text part alone."""
    config = source.config
    if config.model_type.endswith("_text") and source.location:  # a model that was passed in may be such a part
        with suppress(UserError):
            config = load_config(source.location.base, trust_remote_code=False)
    causal_lm = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return "text_config" in config.sub_configs and causal_lm is not None and causal_lm.config_class is not type(config)


def _declare_float32(folder: Path) -> None:
    """Make the saved config say float32, in which the trained weights are saved.

    If they were loaded in the dtype that they were run in, small updates would round away.
    """
    config = AutoConfig.from_pretrained(folder)
    config.dtype = "float32"
    config.save_pretrained(folder)


def _add_other_names(path: Path) -> None:
    """Store each of an adapter's weights under its names in both classes, since each class skips the other's names."""
    weights = {}
    for name, weight in load_file(path).items():
        as_text = name.replace(_MULTIMODAL_PREFIX, _TEXT_PREFIX, 1)
        as_multimodal = as_text.replace(f"{_TEXT_PREFIX}layers.", f"{_MULTIMODAL_PREFIX}layers.", 1)
        for spelling in {name, as_text, as_multimodal}:
            weights[spelling] = weight.clone()
    save_file(weights, path, metadata={"format": "pt"})
