"""Tokenizing a record as TRL does: as one text, whose completion is all that follows its prompt's tokens."""

from typing import Any

import numpy as np

from longstraw.data.conversation.columns import Conversation
from longstraw.data.conversation.messages import Messages, Notices, as_messages, from_json
from longstraw.data.conversation.token_tree import TokenTree
from longstraw.data.parsing.columns import as_text, look_up
from longstraw.data.supervised.dialogue_encoder import DialogueEncoder
from longstraw.data.supervised.records import RECORD, Schema
from longstraw.data.tables.table import BadRow, Values
from longstraw.data.tables.text import require_text
from longstraw.data.tokens import Ids, common_length, has_bos, tokenize
from longstraw.errors import UserError

_NO_LABEL = -100
_MASKS = ("completion_mask", "assistant_masks")


class WholeEncoder(DialogueEncoder):
    """The encoder of `sft` where `loss_on` is completion or all. It also takes plain text, and token ids."""

    @property
    def schema(self) -> Schema:
        *chats, alpaca = super().schema.layouts
        return Schema((("input_ids",), *chats, ("text",), alpaca), aliases={})

    def _tree(self, columns: Values, notices: Notices) -> tuple[TokenTree, bool]:
        if "input_ids" in columns:
            return self._given_tokens(columns[RECORD]), True
        prompt: str | Messages
        completion: str | Messages
        if "text" in columns:
            prompt, completion = "", as_text("text", columns["text"])
        else:
            prompt, completion = self._read(columns, notices)
        (ids,), prompt_length = self._joined(prompt, [completion], columns, notices)
        trained = np.arange(len(ids)) >= (prompt_length if self._config.loss_on == "completion" else 0)
        return TokenTree(ids, trained), isinstance(prompt, str) and isinstance(completion, str)

    def _used_columns(self, columns: Values, is_plain_text: bool) -> set[str]:
        used = super()._used_columns(columns, is_plain_text)
        return used | {"labels", *_MASKS} if "input_ids" in columns else used

    def _joined(
        self, prompt: str | Messages, completions: list[str | Messages], columns: Values, notices: Notices
    ) -> tuple[list[Ids], int]:
        """Return the prompt's tokens with each completion's, and how many of them all share with the prompt alone."""
        strings = [each for each in completions if isinstance(each, str)]
        is_plain_text = isinstance(prompt, str) and len(strings) == len(completions)
        if isinstance(prompt, str) and is_plain_text:
            alone, texts = prompt, [prompt + self._with_end_token(each) for each in strings]
        else:
            self._require_template()
            before, options = as_messages(prompt, "user"), self._options(columns)
            alone = self._conversations.prompt(Conversation(before, options)) if before else ""
            conversations = [Conversation(before + as_messages(each, "assistant"), options) for each in completions]
            texts = [self._conversations.whole(each, notices) for each in conversations]
            self.first_conversation = self.first_conversation or conversations[0]
        prompt_ids, *whole_ids = (self._tokenize(text, is_plain_text) for text in (alone, *texts))
        return whole_ids, min(common_length(prompt_ids, ids) for ids in whole_ids)

    def _with_end_token(self, text: str) -> str:
        end = self._tokenizer.eos_token
        if end is None:
            raise UserError("The tokenizer has no end token to put after each completion. Give tokenizer_name.")
        return text if text.endswith(end) else text + end

    def _tokenize(self, text: str, is_plain_text: bool) -> Ids:
        require_text(text)
        if is_plain_text:
            return tokenize(self._tokenizer, text, add_special_tokens=not has_bos(self._tokenizer, text))
        return tokenize(self._conversations.tokenizer_for(text), text, add_special_tokens=False)

    def _given_tokens(self, record: Values) -> TokenTree:
        ids = _whole_numbers(record, "input_ids")
        if ids is None or not len(ids) or ids.min() < 0 or ids.max() > np.iinfo(np.int32).max:
            raise BadRow("'input_ids' must be a list of token ids")
        trained = np.ones(len(ids), bool)
        labels = _whole_numbers(record, "labels", len(ids))
        if labels is not None:
            trained = labels != _NO_LABEL
            if (labels != ids)[trained].any():
                raise BadRow(f"each of its 'labels' must be the token at that place in 'input_ids', or {_NO_LABEL}")
            return TokenTree(ids.astype(np.int32), trained)
        for name in _MASKS:
            mask = _whole_numbers(record, name, len(ids))
            if mask is not None and not (name == "completion_mask" and self._config.loss_on == "all"):
                trained &= mask != 0
        return TokenTree(ids.astype(np.int32), trained)


def _whole_numbers(record: Values, name: str, length: int | None = None) -> Any:
    values = from_json(look_up(record, name))
    if values is None:
        return None
    if not (isinstance(values, list) and all(isinstance(value, int) and abs(value) < 2**62 for value in values)):
        raise BadRow(f"'{name}' must be a list of whole numbers")
    if length not in (None, len(values)):
        raise BadRow(f"'{name}' has {len(values):,} values for {length:,} tokens")
    return np.array(values, np.int64)
