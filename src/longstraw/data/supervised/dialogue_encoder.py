"""Tokenizing one `sft` record, and marking the tokens that the assistant wrote."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation import version1
from longstraw.data.conversation.columns import (
    TEMPLATE_COLUMNS,
    Conversation,
    is_sharegpt,
    read_alpaca,
    read_messages,
    read_options,
    read_prompt,
)
from longstraw.data.conversation.encoder import NOTHING_TO_LEARN, ConversationEncoder
from longstraw.data.conversation.messages import Messages, Notices, as_messages, text_or_messages
from longstraw.data.conversation.template import has_template
from longstraw.data.conversation.token_tree import TokenTree, trained_mask
from longstraw.data.notices import ignored_columns
from longstraw.data.parsing.columns import look_up, plain_name
from longstraw.data.supervised.records import RECORD, Schema
from longstraw.data.tables.table import BadRow, Values
from longstraw.data.tables.text import require_text
from longstraw.data.tokens import Ids, has_bos, special_tokens, tokenize, tokenize_with_ends
from longstraw.errors import UserError

_LAYOUTS = (("prompt", "completion"), ("messages",), ("conversations",))
_ALPACA = ("instruction", "output")


class EncodedRecord(NamedTuple):
    tree: TokenTree
    uncut_length: int
    notices: Notices


class DialogueEncoder:
    """Turns a record into token ids, and marks the trained ones."""

    def __init__(self, tokenizer: Any, config: LongStrawConfig) -> None:
        if not tokenizer.is_fast:
            raise UserError(
                f"{config.objective} needs a tokenizer that tells where each token lies. Use one with a tokenizer.json."
            )
        self.first_conversation: Conversation | None = None  # None while every row has been plain text
        self._tokenizer = tokenizer
        self._config = config
        self._conversations = ConversationEncoder(tokenizer, config)
        self._start_ids, _ = special_tokens(tokenizer)

    @property
    def schema(self) -> Schema:
        layouts = _LAYOUTS if self._config.parser_version == 1 else (*_LAYOUTS, _ALPACA)
        return Schema(layouts, aliases={})

    def encode(self, columns: Values, _folder: Path | None) -> EncodedRecord:
        """Tokenize a record. Its tree has no trained token if `truncation_length` has left it none."""
        notices: Notices = set()
        tree, is_plain_text = self._tree(columns, notices)
        tree.trained[:1] = False  # there is nothing to predict the first token from
        if not tree.trained.any():
            raise BadRow(NOTHING_TO_LEARN)
        notices |= ignored_columns(columns[RECORD], self._used_columns(columns, is_plain_text), has_rewards=False)

        most = self._config.truncation_length
        if most and tree.longest > most:
            tree = tree.start(most)
            outcome = "its end is cut off" if tree.trained.any() else "it is skipped, as that leaves nothing to learn"
            notices.add(f"it is over {most:,} tokens (truncation_length, which is TRL's max_length), and {outcome}")
        length = tree.longest
        limit = self._config.max_context_length or 0
        if length > limit and self._config.overlong == "truncate_middle":
            tree = tree.cut_to(limit)
        return EncodedRecord(tree, length, notices)

    def prompt_ids(self, text: str) -> Ids:
        """Tokenize a user's prompt as one of the rows so far would begin: as plain text, or as a chat message."""
        if self.first_conversation is None:
            return np.concatenate([self._start_before(text), tokenize(self._tokenizer, text, False)])
        text = self._conversations.prompt(Conversation([{"role": "user", "content": text}]))
        return tokenize(self._conversations.tokenizer_for(text), text, add_special_tokens=False)

    def _tree(self, columns: Values, notices: Notices) -> tuple[TokenTree, bool]:
        """Return the record's tokens, and whether they are plain text."""
        prompt, completion = self._read(columns, notices)
        if isinstance(prompt, str) and isinstance(completion, str):
            return self._encode_strings(prompt, completion), True
        return self._encode_messages(prompt, completion, self._options(columns), notices), False

    def _read(self, columns: Values, notices: Notices) -> tuple[str | Messages, str | Messages]:
        """Return what is only read, and what holds the trained turns."""
        record = columns[RECORD]
        if "instruction" in columns:
            return [], read_alpaca(record, notices)
        if self._config.parser_version == 1:
            parts = [version1.read_column(value, name) for name, value in columns.items() if name != RECORD]
            return (parts[0], parts[1]) if "prompt" in columns else ([], parts[0])
        if "prompt" in columns:
            prompt = read_prompt(columns["prompt"], self._config.prompt_column, record, notices)
            return prompt, text_or_messages(columns["completion"], "completion", notices)
        name = next(iter(columns))
        return [], read_messages(columns[name], name, record, notices)

    def _options(self, columns: Values) -> dict[str, Any]:
        record = columns[RECORD]
        if self._config.parser_version == 1:
            return read_options({"tools": look_up(record, "tools")}, has_bare_tools=False)
        return read_options(record, "instruction" in columns or is_sharegpt(next(iter(columns.values()))))

    def _used_columns(self, columns: Values, is_plain_text: bool) -> set[str]:
        """Return the columns that are acted on, of those that `ignored_columns` would name."""
        config = self._config
        used = {*columns, plain_name(config.prompt_column), plain_name(config.completion_column)}
        if "instruction" in columns:
            used.update(("input", "history", "system"))
        if config.parser_version == 1:
            return used if is_plain_text else used | {"tools"}
        if not is_plain_text:
            used.update(TEMPLATE_COLUMNS)
        if "prompt" not in columns:
            used.add("system")
        elif "instruction" in used:
            used.add("input")
        return used

    def _start_before(self, text: str) -> Ids:
        """Return the tokenizer's start tokens, unless the text begins with BOS."""
        return np.array([] if has_bos(self._tokenizer, text) else self._start_ids, np.int32)

    def _encode_strings(self, prompt: str, completion: str) -> TokenTree:
        end_token = self._tokenizer.eos_token_id
        if end_token is None:
            raise UserError("The tokenizer has no end token to put after each completion. Give tokenizer_name.")
        text = prompt + completion
        require_text(text)
        ids, ends = tokenize_with_ends(self._tokenizer, text)
        start = self._start_before(text)
        end = np.array([] if end_token in ids[-1:] else [end_token], np.int32)
        trained = [
            np.zeros(len(start), bool),
            trained_mask(ends, [range(len(prompt), len(text))]),
            np.ones(len(end), bool),
        ]
        return TokenTree(np.concatenate([start, ids, end]), np.concatenate(trained))

    def _encode_messages(
        self, prompt: str | Messages, completion: str | Messages, options: dict[str, Any], notices: Notices
    ) -> TokenTree:
        self._require_template()
        only_read = as_messages(prompt, "user")  # the assistant's turns inside a prompt are not trained
        conversation = Conversation(only_read + as_messages(completion, "assistant"), options)
        tree = self._conversations.tree(conversation, len(only_read), notices)
        self.first_conversation = self.first_conversation or conversation
        return tree

    def _require_template(self) -> None:
        if not has_template(self._tokenizer, self._config):
            raise UserError(
                "The rows hold messages, but the tokenizer has no chat template. Use a chat model, give one in "
                "chat_template_kwargs, or give the rows as strings."
            )
