"""Rows as token ids, with overlong prompts refused, skipped or cut as the settings say."""

import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstraw.config.fields import MAX_CONTEXT_LENGTH
from longstraw.config.settings import LongStrawConfig
from longstraw.data.digests import digest
from longstraw.data.parsing.messages import Messages, has_template, rendered
from longstraw.data.row import Row
from longstraw.data.rows import BadRows, Rows
from longstraw.data.selection import Selection
from longstraw.data.supplied import SuppliedResponses
from longstraw.data.tables.table import BadRow
from longstraw.data.tables.text import is_text
from longstraw.data.tokens import PIECE_CHARACTERS, Ids, has_bos, tokenize
from longstraw.errors import UserError

_MIN_KEPT_TOKENS = 4  # of a cut document, at each end: slack for a token that spans the document's edge
_OPEN_THOUGHT = re.compile(r"<think>\s*$")


@dataclass(frozen=True)
class Example:
    row: Row
    prompt_ids: Ids
    rollouts: SuppliedResponses | None = None  # with every response as ids
    opens_thought: bool = False  # the prompt ends inside a thinking block


class Examples(Selection[Example]):
    """The rows that will be used. Each is tokenized at once to be measured, and again when it is needed."""

    def __init__(
        self,
        rows: Rows,
        tokenizer: Any,
        config: LongStrawConfig,
        progress: Callable[[int], None],
        inspect: Callable[[Row], None] = lambda row: None,
        vocabulary: int | None = None,
    ) -> None:
        """`inspect` may raise `BadRow`. Call `require_room` before any example is used."""
        assert config.max_context_length is not None
        self.rows, self._tokenizer, self._config, self._vocabulary = rows, tokenizer, config, vocabulary
        self._limit = config.max_context_length - config.max_completion_length
        self.bad, self.largest_id, self.overlong, self._first_overlong = BadRows(rows.bad.skips), 0, 0, ""
        self._longest_overlong = 0
        kept, lengths, digests = array("i"), array("q"), array("q")
        for row in rows:
            try:
                inspect(row)
                text, ids = self._encode(row)
                rollouts = self._rollouts(row)
                if length := self._measure(row, text, ids):
                    digests.append(digest(row.index, ids.astype("<i4", copy=False), row.columns, rollouts))
                    kept.append(row.index)
                    lengths.append(length)
            except BadRow as error:
                self.bad.add(row.source, error)
            progress(1)
        super().__init__(kept, lengths, digests)

    def documents(self) -> NDArray[np.int64]:
        """For each example, a label that those of one document share."""
        return self.rows.fingerprints.documents()[self.indices]

    def source(self, place: int) -> str:
        return self.rows[int(self.indices[place])].source

    def __str__(self) -> str:
        rows = self.rows
        supplied = f"; {rows.rollouts:,} bring their responses" if rows.rollouts else ""
        return f"{len(self):,} rows ({', '.join(rows.layouts)} layout), of up to {self.longest:,} tokens{supplied}"

    def require_room(self) -> None:
        config, rows = self._config, len(self.rows)
        if self.overlong and (config.overlong == "error" or not len(self)):
            choices = "truncate_middle" if self.overlong == rows else "skip or truncate_middle"
            raise UserError(
                f"{self.overlong:,} of {rows:,} prompts are over {self._limit:,} tokens (max_context_length "
                f"{config.max_context_length:,} less max_completion_length {config.max_completion_length:,}). "
                f"The first is {self._first_overlong}; the longest has about {self._longest_overlong:,}. "
                f"Change those lengths, or set overlong to {choices}."
            )
        if not len(self):
            raise UserError(f"No row of {self.rows.location} can be used. The first is {self.bad.first}")

    def __getitem__(self, index: int) -> Example:
        row = self.rows[int(self.indices[index])]
        text, ids = self._encode(row)
        ids = self._cut(row, text, ids) if len(ids) > self._limit else ids
        return Example(row, ids, self._rollouts(row), bool(_OPEN_THOUGHT.search(text[-100:])))

    def _measure(self, row: Row, text: str, ids: Ids) -> int:
        """The prompt's length, or 0 if it is left out."""
        self.largest_id = max(self.largest_id, int(ids.max()))
        if len(ids) <= self._limit:
            return len(ids)
        self.overlong += 1
        length, is_partial = len(ids), len(text) > PIECE_CHARACTERS and self._config.overlong != "truncate_middle"
        if is_partial:  # counting stopped early, so the rest is taken to be like the start
            length = max(length, round(length * len(text) / max(1, len(self._tokenizer.decode(ids.tolist())))))
        self._first_overlong = self._first_overlong or f"{row.source}, with {'about ' * is_partial}{length:,}"
        self._longest_overlong = max(self._longest_overlong, length)
        if self._config.overlong == "truncate_middle":
            return len(self._cut(row, text, ids))
        return 0 if self._config.overlong == "skip" else length

    def _rollouts(self, row: Row) -> SuppliedResponses | None:
        if row.rollouts is None:
            return None
        tokenizer, most = self._tokenizer, self._config.max_completion_length
        each = [
            rollout.tokenized(lambda text: tokenize(tokenizer, text, False).tolist(), tokenizer.eos_token_id)
            for rollout in row.rollouts.each
        ]
        if (longest := max(len(rollout.response) for rollout in each)) > most:
            raise BadRow(f"a response has {longest:,} tokens, and max_completion_length is {most:,}")
        if self._vocabulary and (largest := max(int(np.max(one.response)) for one in each)) >= self._vocabulary:
            raise BadRow(f"a response has the token id {largest:,}, but the model has {self._vocabulary:,} tokens")
        return replace(row.rollouts, each=each)

    def _encode(self, row: Row) -> tuple[str, Ids]:
        text = row.prompt if isinstance(row.prompt, str) else self._render(row, row.prompt)
        if not is_text(text):
            raise BadRow("the prompt holds half of a surrogate pair, which is not text")
        ids = self._ids(row, text)
        if not len(ids):
            raise BadRow("the prompt has no tokens")
        if len(ids) > MAX_CONTEXT_LENGTH and self._config.overlong == "truncate_middle":
            raise BadRow(f"the prompt is over {MAX_CONTEXT_LENGTH:,} tokens, the most that is read")
        return text, ids

    def _ids(self, row: Row, text: str) -> Ids:
        bare = isinstance(row.prompt, str) and not has_bos(self._tokenizer, text)  # a chat template writes its own
        most = MAX_CONTEXT_LENGTH if self._config.overlong == "truncate_middle" else self._limit
        return tokenize(self._tokenizer, text, bare, most)

    def _render(self, row: Row, messages: Messages) -> str:
        options = self._config.chat_template_kwargs or {}
        if not has_template(self._tokenizer, options):
            raise UserError(
                f"{row.source}: this row becomes a chat message, but the tokenizer has no chat template. "
                "Use a chat model, give each row a 'prompt' string, or set use_chat_template to false."
            )
        return rendered(self._tokenizer, messages, {"add_generation_prompt": True, **options})

    def _cut(self, row: Row, text: str, ids: Ids) -> Ids:
        """Drop the middle of the document. All that is before and after it stays."""
        before, found, after = text.partition(row.document.strip() or "\0")
        head, tail = len(self._ids(row, before)), len(tokenize(self._tokenizer, after, False))
        room = self._limit - head - tail
        if not found or room < 2 * _MIN_KEPT_TOKENS:
            cause = f"its question and template alone take {head + tail:,}" if found else "its document was not found"
            raise BadRow(f"cannot cut the prompt to {self._limit:,} tokens: {cause}")
        # A prompt's question is often its last paragraph. One that cannot fit at all is more of the document.
        paragraph = len(tokenize(self._tokenizer, found.rpartition("\n\n")[2], False, room))
        back = max(room - room // 2, min(paragraph + _MIN_KEPT_TOKENS, room) if paragraph <= room else 0)
        return np.concatenate([ids[: head + room - back], ids[-(tail + back) :]])
