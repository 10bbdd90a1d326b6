"""Masked-language-model training for an encoder, as in BERT."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from longstraw.context import RunContext
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.corpus import Corpus, Frame, TextRecords
from longstraw.data.tokens import special_tokens, tokenize
from longstraw.errors import UserError
from longstraw.objectives.inputs import Inputs
from longstraw.objectives.supervised.batched import Batched
from longstraw.objectives.supervised.objective import SAMPLED_ROWS, ReadingContext
from longstraw.records.journal import RunJournal

# Shares of the chosen tokens. The rest stay as they are.
_MASKED = 0.8
_REPLACED = 0.1
_SHOWN_TOKENS = 48
# Their heads act on each token alone, so they need see only the chosen ones.
_PLAIN_HEADS = ("albert", "bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")


class Mlm(Batched):
    def __init__(self, context: RunContext, inputs: Inputs | None = None, journal: RunJournal | None = None) -> None:
        super().__init__(context, inputs)
        tokenizer = context.tokenizer
        tokens = None  # a worker has no tokenizer
        if tokenizer:
            tokens = [tokenizer.mask_token_id, tokenizer.pad_token_id or 0, len(tokenizer), tokenizer.all_special_ids]
        self._mask, self._padding, self._vocabulary, self._specials = self.world.world_group.broadcast_json(tokens)
        self._lm: Any = context.model.get_base_model() if isinstance(context.model, PeftModel) else context.model

    @staticmethod
    def read(data: Any, setting: str, reading: ReadingContext) -> ArraySet:
        config, tokenizer = reading.config, reading.tokenizer
        if tokenizer.mask_token_id is None:
            raise UserError("mlm needs a tokenizer with a mask token. Give tokenizer_name.")
        window = Frame(*special_tokens(tokenizer))
        document = Frame((), window.after[:1])
        return Corpus(TextRecords(data, setting, config), config, tokenizer, document, window, reading.progress)

    def masked(self, example: Arrays) -> tuple[Tensor, Tensor]:
        """Return the row as the model sees it, and which of its tokens to predict. At least one is chosen."""
        ids = torch.tensor(example["ids"]).long()
        generator = self.generator(example)
        choice_draws, change_draws = torch.rand(2, len(ids), generator=generator)
        choice_draws += torch.isin(ids, torch.tensor(self._specials))  # puts special tokens last
        chosen = (choice_draws < self.config.mlm_probability) | (choice_draws == choice_draws.min())

        random_ids = torch.randint(self._vocabulary, ids.shape, generator=generator)
        changed = random_ids.where(change_draws < _MASKED + _REPLACED, ids)
        changed = changed.masked_fill(change_draws < _MASKED, self._mask)
        return changed.where(chosen, ids), chosen

    def count_terms(self, example: Arrays) -> int:
        return int(self.masked(example)[1].sum())

    def batch_loss(self, examples: Sequence[Arrays]) -> Tensor:
        inputs, chosen = zip(*map(self.masked, examples), strict=True)
        targets = [torch.tensor(example["ids"])[mask] for example, mask in zip(examples, chosen, strict=True)]
        logits = self._logits(inputs, chosen)
        return cross_entropy(logits.float(), torch.cat(targets).to(logits.device, torch.long), reduction="sum")

    def sample_prompts(self, examples: ArraySet) -> list[Arrays]:
        tokenizer = self.context.tokenizer
        self.step = 0
        prompts = [tokenize(tokenizer, text, True) for text in self.config.sample_prompts or ()]
        if not all(self._mask in ids and len(ids) <= (self.config.max_context_length or 0) for ids in prompts):
            raise UserError(f"Each of sample_prompts needs a {tokenizer.mask_token}, and must fit max_context_length.")
        if not prompts:
            for example in islice(examples, SAMPLED_ROWS):
                ids = self.masked(example)[0].numpy()
                prompts.append(np.concatenate([ids[:-1][:_SHOWN_TOKENS], ids[-1:]]))
        return [{"ids": ids, "index": np.zeros(1, int)} for ids in prompts]

    @torch.no_grad()
    def sample(self, prompts: Sequence[Arrays]) -> list[list[int]]:
        """Fill each mask with its likeliest token."""
        rows = [torch.tensor(example["ids"]).long() for example in prompts]
        for ids in rows:
            with self.forward_mode(()):
                ids[ids == self._mask] = self._logits([ids], [ids == self._mask]).argmax(-1).cpu()
        return [ids.tolist() for ids in rows]

    def sample_lines(self, prompts: Sequence[Arrays], samples: list[list[int]]) -> list[dict[str, Any]]:
        decode = self.context.tokenizer.decode
        return [
            {"prompt": decode(example["ids"].tolist()), "completion": decode(ids, skip_special_tokens=True)}
            for example, ids in zip(prompts, samples, strict=True)
        ]

    def _logits(self, rows: Sequence[Tensor], chosen: Sequence[Tensor]) -> Tensor:
        """Return the chosen tokens' logits. Every row is padded alike, so that its dropout is the same in any batch."""

        def padded(parts: Sequence[Tensor], value: int) -> Tensor:
            length = self.config.max_context_length or 0
            return torch.stack([pad(row, (0, length - len(row)), value=value) for row in parts]).to(self._lm.device)

        def narrow(_module: Any, _inputs: Any, output: Any) -> None:
            output["last_hidden_state"] = output["last_hidden_state"][wanted]

        ids = padded(rows, self._padding)
        wanted = padded(chosen, 0)
        inputs = {"input_ids": ids, "attention_mask": padded([torch.ones_like(row) for row in rows], 0)}
        if self._lm.config.model_type not in _PLAIN_HEADS:
            return self._lm(**inputs, return_dict=True).logits[wanted]
        with self._lm.base_model.register_forward_hook(narrow):
            return self._lm(**inputs, return_dict=True).logits
