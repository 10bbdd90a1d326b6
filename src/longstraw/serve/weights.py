"""The served weights: one base model, which has at most one of the loaded adapters on it at a time."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor

from longstraw.errors import UserError
from longstraw.models.load.loading import explained, load_weights, plain_weight_name
from longstraw.models.load.quantization import is_4_bit
from longstraw.models.load.source import ModelSource
from longstraw.models.save.saving import ADAPTER_WEIGHTS


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter in host memory, so that its folder may go."""

    folder: Path
    config: Any
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, folder: Path) -> Self:
        with explained(f"Cannot read the adapter {folder}"):
            config = PeftConfig.from_pretrained(str(folder), local_files_only=True)
            tensors = {name: tensor.clone() for name, tensor in load_file(folder / ADAPTER_WEIGHTS).items()}
        changes_base = not isinstance(config, LoraConfig) or config.init_lora_weights not in (True, False, "gaussian")
        if changes_base or config.layer_replication or not all("lora_" in name for name in tensors):
            raise UserError(f"{folder} is not plain LoRA: it would change the base model, which other adapters share.")
        return cls(folder, config, tensors)


class ServedWeights:
    """Only the thread that decodes may use it, and no span may be open while the weights change."""

    def __init__(self, model: Any, source: ModelSource, swaps_adapters: bool) -> None:
        self.model = model
        self._source = source
        # The adapter of the run that is served. It is read again only if it will have to make way for others.
        self.own = Adapter.read(source.adapter) if source.adapter and swaps_adapters else None
        self.active = self.own

    def activate(self, adapter: Adapter | None) -> None:
        """Put this adapter on the base model, or with None no adapter. One that does not fit raises `UserError`."""
        if adapter is self.active:
            return
        # New modules would have the engine check the model again, so one of the same shape only lends its values.
        if not (adapter and self.active and adapter.config == self.active.config):
            self._remove_adapter()
        if adapter is None:
            return
        try:
            with explained(f"The adapter {adapter.folder} does not fit this model"):
                self._put_on(adapter)
        except UserError:
            self._remove_adapter()
            raise
        self.active = adapter

    @torch.no_grad()
    def reload(self, folder: Path) -> None:
        """Replace all weights by those in the folder. They pass through host memory."""
        if is_4_bit(self.model):
            raise UserError("A model in 4 bits cannot reload its weights.")
        loaded = load_weights(str(folder), self._source.config, torch.device("cpu"), self.model.dtype, {})
        if loaded.missing:
            raise UserError(f"{folder} lacks some of the model's weights, or has them in other shapes: {loaded}.")
        self._remove_adapter()
        self.own = None
        self.model.load_state_dict(loaded.model.state_dict())

    def _put_on(self, adapter: Adapter) -> None:
        if not isinstance(self.model, PeftModel):
            config = copy.deepcopy(adapter.config)
            config.base_model_name_or_path = None  # or PEFT would warn if the model has moved
            self.model = get_peft_model(self.model, config).requires_grad_(False).eval()
        given = {plain_weight_name(name): tensor for name, tensor in adapter.tensors.items()}
        wanted = get_peft_model_state_dict(self.model, save_embedding_layers=False)
        if differing := sorted(given.keys() ^ set(map(plain_weight_name, wanted))):
            raise ValueError(f"only one of them has {differing[0]}")
        set_peft_model_state_dict(self.model, {name: given[plain_weight_name(name)] for name in wanted})

    def _remove_adapter(self) -> None:
        if isinstance(self.model, PeftModel):
            self.model = self.model.unload()
        self.active = None
