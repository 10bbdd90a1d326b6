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
from longstraw.data.supervised.corpus import Corpus, Frame, Texts
from longstraw.data.tokens import special_tokens, tokenize
from longstraw.errors import UserError
from longstraw.objectives.supervised.batched import Batched
from longstraw.objectives.supervised.objective import SAMPLED_ROWS, Reading

_MASKED, _REPLACED = 0.8, 0.1  # of the chosen tokens. The rest stay as they are.
_SHOWN_TOKENS = 48
# Their heads act on each token alone, so they need see only the chosen ones.
_PLAIN_HEADS = ("albert", "bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")


class Mlm(Batched):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        tokenizer = context.tokenizer
        own = tokenizer and [
            tokenizer.mask_token_id,
            tokenizer.pad_token_id or 0,
            len(tokenizer),
            tokenizer.all_special_ids,
        ]
        self._mask, self._padding, self._vocabulary, self._specials = self.world.world_group.broadcast_json(own)
        self._lm: Any = context.model.get_base_model() if isinstance(context.model, PeftModel) else context.model

    @staticmethod
    def read(data: Any, setting: str, reading: Reading) -> ArraySet:
        config, tokenizer = reading.config, reading.tokenizer
        if tokenizer.mask_token_id is None:
            raise UserError("mlm needs a tokenizer with a mask token. Give tokenizer_name.")
        window = Frame(*special_tokens(tokenizer))
        document = Frame((), window.after[:1])
        return Corpus(Texts(data, setting, config), config, tokenizer, document, window, reading.progress)

    def masked(self, example: Arrays) -> tuple[Tensor, Tensor]:
        """The row as the model sees it, and which of its tokens are to be predicted. There is always one."""
        ids, generator = torch.tensor(example["ids"]).long(), self.generator(example)
        order, fate = torch.rand(2, len(ids), generator=generator)
        order += torch.isin(ids, torch.tensor(self._specials))
        chosen = (order < self.config.mlm_probability) | (order == order.min())
        others = torch.randint(self._vocabulary, ids.shape, generator=generator).where(fate < _MASKED + _REPLACED, ids)
        return ids.where(~chosen, others.masked_fill(fate < _MASKED, self._mask)), chosen

    def count(self, example: Arrays) -> int:
        return int(self.masked(example)[1].sum())

    def loss(self, examples: Sequence[Arrays]) -> Tensor:
        inputs, chosen = zip(*map(self.masked, examples), strict=True)
        targets = torch.cat([torch.tensor(one["ids"])[own] for one, own in zip(examples, chosen, strict=True)])
        logits = self._logits(inputs, chosen)
        return cross_entropy(logits.float(), targets.to(logits.device, torch.long), reduction="sum")

    def prompts(self, examples: ArraySet) -> list[Arrays]:
        tokenizer, self.step = self.context.tokenizer, 0
        given = [tokenize(tokenizer, text, True) for text in self.config.sample_prompts or ()]
        if not all(self._mask in ids and len(ids) <= (self.config.max_context_length or 0) for ids in given):
            raise UserError(f"Each of sample_prompts needs a {tokenizer.mask_token}, and must fit max_context_length.")
        rows = (self.masked(one)[0].numpy() for one in islice(examples, SAMPLED_ROWS))
        own = given or [np.concatenate([ids[:-1][:_SHOWN_TOKENS], ids[-1:]]) for ids in rows]
        return [{"ids": ids, "index": np.zeros(1, int)} for ids in own]

    @torch.no_grad()
    def draw(self, prompts: Sequence[Arrays]) -> list[list[int]]:
        """The likeliest token for each mask."""
        found = [torch.tensor(one["ids"]).long() for one in prompts]
        for ids in found:
            with self.running(()):
                ids[ids == self._mask] = self._logits([ids], [ids == self._mask]).argmax(-1).cpu()
        return [ids.tolist() for ids in found]

    def shown(self, prompts: Sequence[Arrays], drawn: list[list[int]]) -> list[dict[str, Any]]:
        decode = self.context.tokenizer.decode
        return [
            {"prompt": decode(one["ids"].tolist()), "completion": decode(ids, skip_special_tokens=True)}
            for one, ids in zip(prompts, drawn, strict=True)
        ]

    def _logits(self, rows: Sequence[Tensor], chosen: Sequence[Tensor]) -> Tensor:
        """Every row is padded to the same length, so that its dropout is the same in any batch."""

        def padded(parts: Sequence[Tensor], value: int) -> Tensor:
            length = self.config.max_context_length or 0
            return torch.stack([pad(own, (0, length - len(own)), value=value) for own in parts]).to(self._lm.device)

        def narrow(_module: Any, _inputs: Any, output: Any) -> None:
            output["last_hidden_state"] = output["last_hidden_state"][wanted]

        ids, wanted = padded(rows, self._padding), padded(chosen, 0)
        inputs = {"input_ids": ids, "attention_mask": padded([torch.ones_like(own) for own in rows], 0)}
        if self._lm.config.model_type not in _PLAIN_HEADS:
            return self._lm(**inputs, return_dict=True).logits[wanted]
        with self._lm.base_model.register_forward_hook(narrow):
            return self._lm(**inputs, return_dict=True).logits
