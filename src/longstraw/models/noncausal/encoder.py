"""Locating and loading a BERT-like encoder with its masked-LM head."""

from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForMaskedLM

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UnsupportedModelError, UserError
from longstraw.models.load.loading import explained, load_adapter, load_config, load_weights
from longstraw.models.load.locating import Location, find_location, locate, locate_model
from longstraw.models.load.opening import Say, merged, require_undamaged, require_whole
from longstraw.models.load.overrides import build_seeded, config_for_random_weights, with_overrides
from longstraw.models.load.prepare import new_adapter_alpha, own_adapter_settings
from longstraw.models.load.source import tokenizer_of
from longstraw.models.save.saving import Saver


@dataclass(frozen=True)
class EncoderSource:
    """Where an encoder comes from, and all that is known of it before its weights load."""

    name: str | None
    location: Location | None
    config: Any
    context_length: int
    is_random: bool

    @classmethod
    def find(cls, config: LongStrawConfig, model: Any) -> Self:
        """Locate and describe the encoder that the settings name. `model` is the caller's own, or None."""
        is_random = config.init == "random" and model is None
        if model is not None:
            lm = model.get_base_model() if isinstance(model, PeftModel) else model
            if type(lm) is not MODEL_FOR_MASKED_LM_MAPPING.get(type(getattr(lm, "config", None)), None):
                raise UnsupportedModelError(f"mlm needs a model from AutoModelForMaskedLM, not {type(lm).__name__}.")
            name = config.model_name or lm.name_or_path or None
            location = Location(name) if name else None
            model_config = lm.config
        elif is_random:
            name, location, model_config = config_for_random_weights(config)
        else:
            location = find_location(config.model_name, None)
            name = locate_model(config.model_name or "")
            model_config = with_overrides(load_config(location.base, config.trust_remote_code), config)
        is_decoder = getattr(model_config, "is_decoder", False) or getattr(model_config, "is_encoder_decoder", False)
        if is_decoder or type(model_config) not in MODEL_FOR_MASKED_LM_MAPPING:
            kind = "model with a decoder" if is_decoder else "model"
            raise UnsupportedModelError(
                f"mlm needs a BERT-like encoder, and {name or 'this'} is a {model_config.model_type} {kind}. "
                "For a causal LM, set objective to pretrain."
            )
        limit = _usable_positions(model_config)
        length = config.max_context_length or limit
        if length > limit:
            raise UserError(f"max_context_length is {length:,}, but this encoder has {limit:,} positions. Lower it.")
        return cls(name, location, model_config, length, is_random)

    @property
    def facts(self) -> dict[str, Any]:
        """The fields of the model's config."""
        return self.config.to_dict()

    @property
    def vocabulary(self) -> int:
        return self.config.vocab_size

    @property
    def adapter(self) -> Path | None:
        return self.location.adapter if self.location else None

    @property
    def saver(self) -> Saver:
        return Saver()

    @property
    def description(self) -> dict[str, str]:
        """The lines about the model that are printed before a run, by their labels."""
        return {"model_name": f"{self.name or 'none'} ({self.config.model_type})"}

    def settled(self, config: LongStrawConfig) -> LongStrawConfig:
        """Return `config` with the names resolved, and with the context length that this model decides."""
        tokenizer = config.tokenizer_name and locate(config.tokenizer_name, "tokenizer_name")
        found = {"model_name": self.name, "max_context_length": self.context_length, "tokenizer_name": tokenizer}
        return config.updated(found)

    def load_tokenizer(self, config: LongStrawConfig) -> Any:
        return tokenizer_of(config, self.location)

    def open(self, config: LongStrawConfig, device: torch.device, say: Say) -> Any:
        """Load the encoder in fp32 with any adapter that it has, or build it with random weights."""
        if self.is_random:
            return build_seeded(lambda: AutoModelForMaskedLM.from_config(deepcopy(self.config)), config).to(device)
        assert self.location is not None
        base = self.location.base
        adapter = self.location.adapter
        require_undamaged(adapter or Path(base))
        loaded = load_weights(base, self.config, device, torch.float32, {}, AutoModelForMaskedLM)
        require_whole(loaded, base, config, refuses_extra=False)
        if loaded.missing:
            say(f"loaded {base}: {loaded}; the missing ones are random")
        if adapter:
            loaded = load_adapter(loaded.model, adapter)
            require_whole(loaded, str(adapter), config)
        return loaded.model

    def adapted(self, model: Any, config: LongStrawConfig, say: Say) -> tuple[Any, dict[str, Any]]:
        """Return the model ready to train, and the settings that its adapter decides."""
        if isinstance(model, PeftModel) and (config.lora_rank or "lora_rank" not in config.model_fields_set):
            return model, own_adapter_settings(config, model.active_peft_config)
        if isinstance(model, PeftModel):
            say("merged that adapter into the weights, as lora_rank is 0")
            return merged(model).requires_grad_(), {}
        if not config.lora_rank:
            return model, {}
        if self.is_random:
            raise UserError("init is random, so an adapter would have no base to load on. Set lora_rank to 0.")
        inner = set(model.base_model.modules())
        targets = [name for name, part in model.named_modules() if isinstance(part, nn.Linear) and part in inner]
        alpha = new_adapter_alpha(config)
        lora = LoraConfig(r=config.lora_rank, lora_alpha=alpha, target_modules=targets)
        return get_peft_model(model, lora), {"lora_alpha": alpha}

    def probe(self, model: Any) -> Tensor:
        """Return the model's output for a fixed input."""
        ids = torch.arange(min(16, self.context_length)) % (self.vocabulary // 2) + self.vocabulary // 4
        return model.eval()(input_ids=ids[None]).logits


def _usable_positions(model_config: Any) -> int:
    """Return the most tokens that a row may have. RoBERTa and its kin count positions from after the padding id."""
    with explained("Cannot build the model from its config"), torch.device("meta"):
        lm = AutoModelForMaskedLM.from_config(deepcopy(model_config))
    offset = 0
    for name, module in lm.named_modules():
        padding_id = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and padding_id is not None:
            offset = max(offset, padding_id + 1)
    return getattr(model_config, "max_position_embeddings", 512) - offset
