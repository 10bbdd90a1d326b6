"""A sequence-classification model as a reward. It is shown what TRL would show it, and its first logit is the score."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoModelForSequenceClassification

from longstraw.config.fields import MAX_CONTEXT_LENGTH
from longstraw.config.settings import LongStrawConfig
from longstraw.data.digests import digest
from longstraw.data.row import Row
from longstraw.data.tables.table import BadRow
from longstraw.errors import UserError
from longstraw.models.devices import choose_device, choose_dtype
from longstraw.models.load.loading import load_config, load_tokenizer, load_weights
from longstraw.rewards.conventions import Reward, RewardCall
from longstraw.rewards.user_code import FROM_PYTHON

_SAMPLED_VALUES = 256
_KIND = "ForSequenceClassification"


@dataclass
class RewardModel(Reward):
    scores_each = True  # so that no row needs padding, for which many such models have no token
    is_thread_safe = False  # it shares the device with the engine

    model: Any
    tokenizer: Any

    @classmethod
    def open(cls, entry: Any, tokenizer: Any, config: LongStrawConfig) -> Self:
        """Take a model, or load the one of that name. Without a `tokenizer`, it gets its own."""
        if isinstance(entry, str):
            folder = Path(entry).expanduser()
            location = setting = str(folder.absolute()) if folder.is_dir() else entry
            model = _load(location, config)
        else:
            model, location = entry, getattr(entry, "name_or_path", "")
            if not type(model.get_base_model() if hasattr(model, "peft_config") else model).__name__.endswith(_KIND):
                raise UserError(f"A reward model must be a model {_KIND}, not a {type(model).__name__}.")
            setting = FROM_PYTHON + (Path(location).name or type(model).__name__)
        if tokenizer is None and not location:
            raise UserError("A reward model that was not loaded by name needs its reward_processing_classes.")
        if tokenizer is None:
            tokenizer = load_tokenizer(location, config.trust_remote_code)
        # A few values of each weight tell a resumed run that the model has been trained on or replaced.
        samples = [weight.detach().flatten()[:_SAMPLED_VALUES].bfloat16().tolist() for weight in model.parameters()]
        name = Path(setting.removeprefix(FROM_PYTHON)).name
        return cls(name, setting, model.eval(), tokenizer, code={"weights": str(digest(samples))})

    @torch.inference_mode()
    def __call__(self, call: RewardCall) -> list[float | None]:
        (response,) = call.responses
        prompt = call.row.prompt
        if isinstance(prompt, str):
            text = prompt + response.text
        elif self.tokenizer.chat_template:
            messages = [*prompt, *(response.messages or [response.message])]
            text = self.tokenizer.apply_chat_template(messages, tokenize=False)
        else:
            text = "\n".join([*call.row.texts, response.text])
        ids = self.tokenizer(text, add_special_tokens=False, return_tensors="pt", verbose=False).input_ids
        is_too_long = ids.size(1) > self._limit
        call.scores.logged_metrics.append((f"rewards/{self.name}/too_long", float(is_too_long)))
        if is_too_long:
            return [None]
        return [self.model(input_ids=ids.to(self.model.device)).logits[0, 0].item()]

    def check_row(self, row: Row) -> None:
        text = "\n".join(row.texts)
        if len(text.encode(errors="replace")) < self._limit:  # a token has at least a byte
            return
        tokens = len(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
        if tokens >= self._limit:
            raise BadRow(f"its prompt has {tokens:,} tokens for the reward {self.name}, which reads {self._limit:,}")

    @property
    def _limit(self) -> int:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or MAX_CONTEXT_LENGTH

    def may_succeed_after(self, error: BaseException) -> bool:
        return False

    def warnings(self) -> list[str]:
        labels = self.model.config.id2label
        if len(labels) == 1:
            return []
        return [f"The reward {self.name} has {len(labels)} labels. As in TRL, the score is the logit of '{labels[0]}'."]


def _load(location: str, config: LongStrawConfig) -> Any:
    model_config = load_config(location, trust_remote_code=False)
    architectures = model_config.architectures or ["model of no named kind"]
    if not architectures[0].endswith(_KIND):
        raise UserError(f"The reward {location} is a {architectures[0]}. A reward model must be a model {_KIND}.")
    device = choose_device(config.device)
    dtype = choose_dtype(config.dtype, device)
    loaded = load_weights(location, model_config, device, dtype, {}, AutoModelForSequenceClassification)
    if loaded.missing:
        raise UserError(f"The reward model {location} lacks some of its weights: {loaded}.")
    return loaded.model
