"""Rows as token ids, with overlong prompts refused, skipped or cut as the settings say."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import TemplateError

from longstraw.config.settings import MAX_CONTEXT_LENGTH, LongStrawConfig
from longstraw.data.rows import Row, Rows
from longstraw.data.tokens import PIECE_CHARACTERS, Ids, tokenize
from longstraw.errors import UserError

_MIN_KEPT_TOKENS = 4  # of a cut document, at each end: slack for a token that spans the document's edge


@dataclass(frozen=True)
class Example:
    row: Row
    prompt_ids: Ids


class Examples:
    """The rows that will be used. Each is tokenized at once to be measured, and again when it is needed."""

    def __init__(self, rows: Rows, tokenizer: Any, config: LongStrawConfig, progress: Callable[[int], None]) -> None:
        assert config.max_context_length is not None
        self._rows, self._tokenizer, self._config = rows, tokenizer, config
        self._limit = config.max_context_length - config.max_completion_length
        self._kept: list[int] = []
        self.longest = 0
        self.largest_id = 0
        self.overlong = 0
        first_overlong = ""
        for row in rows:
            text, ids = self._encode(row)
            progress(1)
            if len(ids) > self._limit:
                self.overlong += 1
                first_overlong = (
                    first_overlong or f"{row.source}, with {len(ids):,}{' or more' * (len(text) > PIECE_CHARACTERS)}"
                )
                if config.overlong != "truncate_middle":
                    continue
                ids = self._cut(row, text, ids)
            self._kept.append(row.index)
            self.longest, self.largest_id = max(self.longest, len(ids)), max(self.largest_id, int(ids.max()))
        if not self._kept or (self.overlong and config.overlong == "error"):
            choices = "truncate_middle" if self.overlong == len(rows) else "skip or truncate_middle"
            raise UserError(
                f"{self.overlong:,} of {len(rows):,} prompts are over {self._limit:,} tokens (max_context_length "
                f"{config.max_context_length:,} less max_completion_length {config.max_completion_length:,}). "
                f"The first is {first_overlong}. Change those lengths, or set overlong to {choices}."
            )

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> Example:
        row = self._rows[self._kept[index]]
        text, ids = self._encode(row)
        return Example(row, self._cut(row, text, ids) if len(ids) > self._limit else ids)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def _encode(self, row: Row) -> tuple[str, Ids]:
        text = row.prompt if isinstance(row.prompt, str) else self._render(row)
        ids = self._ids(row, text)
        if not len(ids):
            raise UserError(f"{row.source}: the prompt has no tokens.")
        if len(ids) > MAX_CONTEXT_LENGTH and self._config.overlong == "truncate_middle":
            raise UserError(f"{row.source}: the prompt is over {MAX_CONTEXT_LENGTH:,} tokens, the most that is read.")
        return text, ids

    def _ids(self, row: Row, text: str) -> Ids:
        # A chat template writes its own special tokens, and so has whoever began a string with BOS.
        bos = self._tokenizer.bos_token
        bare = isinstance(row.prompt, str) and not (bos and text.startswith(bos))
        most = MAX_CONTEXT_LENGTH if self._config.overlong == "truncate_middle" else self._limit
        return tokenize(self._tokenizer, text, bare, most)

    def _render(self, row: Row) -> str:
        arguments = {
            "add_generation_prompt": True,
            **(self._config.chat_template_kwargs or {}),
            "tokenize": False,
        }
        if not (self._tokenizer.chat_template or arguments.get("chat_template")):
            raise UserError(
                f"{row.source}: this row becomes a chat message, but the tokenizer has no chat template. "
                "Use a chat model, or give each row a 'prompt' string."
            )
        try:
            return self._tokenizer.apply_chat_template(row.prompt, **arguments)
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{row.source}: the chat template refuses these messages: {error}") from None

    def _cut(self, row: Row, text: str, ids: Ids) -> Ids:
        """Drop the middle of the document. All that is before and after it stays."""
        before, found, after = text.partition(row.document.strip() or "\0")
        head, tail = len(self._ids(row, before)), len(tokenize(self._tokenizer, after, False))
        room = self._limit - head - tail
        if not found or room < 2 * _MIN_KEPT_TOKENS:
            cause = f"its question and template alone take {head + tail:,}" if found else "its document was not found"
            raise UserError(
                f"{row.source}: cannot cut the prompt to {self._limit:,} tokens: {cause}. "
                "Raise max_context_length, or set overlong to skip."
            )
        # A prompt's question is often its last paragraph. One that cannot fit at all is more of the document.
        paragraph = len(tokenize(self._tokenizer, found.rpartition("\n\n")[2], False, room))
        back = max(room - room // 2, min(paragraph + _MIN_KEPT_TOKENS, room) if paragraph <= room else 0)
        return np.concatenate([ids[: head + room - back], ids[-(tail + back) :]])
