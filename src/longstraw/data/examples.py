"""Rows as token ids. An overlong prompt is refused, skipped or cut, as the `overlong` setting says."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstraw.config.fields import MAX_CONTEXT_LENGTH
from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.columns import Conversation
from longstraw.data.conversation.encoder import QUOTES_A_TOKEN, ConversationEncoder
from longstraw.data.conversation.messages import Notices
from longstraw.data.conversation.quoting import QUOTE
from longstraw.data.conversation.responses import PROMPT_END_CHARACTERS
from longstraw.data.conversation.template import has_template
from longstraw.data.digests import digest
from longstraw.data.notices import NoticeCounts
from longstraw.data.row import Row
from longstraw.data.rows import BadRows, Rows
from longstraw.data.selection import Selection
from longstraw.data.supplied import SuppliedResponses
from longstraw.data.tables.table import BadRow
from longstraw.data.tables.text import require_text
from longstraw.data.tokens import PIECE_CHARACTERS, Ids, has_bos, tokenize
from longstraw.errors import UserError

# A cut document keeps at least this many tokens at each end, as slack for a token that spans its edge.
_MIN_KEPT_TOKENS = 4


@dataclass(frozen=True)
class Example:
    """A row with its prompt tokenized."""

    row: Row
    prompt_ids: Ids
    supplied: SuppliedResponses | None = None  # every response is held as token ids
    prompt_end: str = ""  # the end of the prompt's text, which says how to parse a response
    among: "Examples | None" = field(default=None, compare=False, repr=False)
    repeat: int = 0  # how often its row came earlier in the same batch
    tag: str = ""  # a streamed row's digest, since its place may hold another row when the run is resumed

    @property
    def key(self) -> int:
        """The number that seeds its draws, beside the run's seed and the step."""
        return self.row.index + (self.repeat << 48)

    def label(self, number: int) -> str:
        """Return its name in the journal, as the prompt of this number in its batch."""
        return f"{number}{self.tag}"

    def with_row(self, row: Row) -> "Example":
        """Return the example of a changed row, tokenized as this one was."""
        assert self.among is not None
        return replace(self.among.of_row(row), repeat=self.repeat, tag=self.tag)


class Examples(Selection[Example]):
    """The rows that will be used. Each is tokenized up front to be measured, and again when it is needed."""

    def __init__(
        self,
        rows: Rows,
        tokenizer: Any,
        config: LongStrawConfig,
        progress: Callable[[int], None],
        inspect: Callable[[Row], None] = lambda row: None,
        vocabulary: int | None = None,
        prepare: Callable[[Row], Row] | None = None,
    ) -> None:
        """Measure every row. Call `require_room` before any example is used.

        `inspect` sees each row and may raise `BadRow`. `vocabulary` is the model's size, which bounds supplied ids.
        `prepare` returns a row as the model meets it, such as with its tools.
        """
        assert config.max_context_length is not None
        self.rows = rows
        self.bad = BadRows(rows.bad.skips)
        self.notices = NoticeCounts()
        self.largest_id = 0
        self.overlong = 0  # how many prompts are over the limit
        self._tokenizer = tokenizer
        self._config = config
        self._encoder = ConversationEncoder(tokenizer, config)
        self._vocabulary = vocabulary
        self._limit = config.max_context_length - config.max_completion_length
        self._prepare = prepare or (lambda row: row)
        # An agent writes its own prompts, so a row's only stands for their size.
        self._only_measures = bool(config.agent)
        self._truncates = config.overlong == "truncate_middle"
        self._first_overlong = ""
        self._longest_overlong = 0
        indices, lengths, digests = array("i"), array("q"), array("q")
        for row in rows:
            try:
                inspect(row)
                row = self._prepare(row)
                notices: Notices = set()
                text, ids = self._encode(row, notices)
                self.notices.add(row.source, notices)
                supplied = self._tokenize_supplied(row)
                length = self._measure(row, text, ids)
                if length:
                    digests.append(digest(row.index, ids.astype("<i4", copy=False), row.columns, supplied))
                    indices.append(row.index)
                    lengths.append(length)
            except BadRow as error:
                self.bad.add(row.source, error)
            progress(1)
        super().__init__(indices, lengths, digests)

    def documents(self) -> NDArray[np.int64]:
        """Return a label for each example. Examples of one document have the same label."""
        return self.rows.fingerprints.documents()[self.indices]

    def sets(self) -> NDArray[np.intp]:
        """Return the number of each example's data set."""
        return np.searchsorted(self.rows.set_starts, self.indices, side="right") - 1

    def source(self, position: int) -> str:
        """Name an example's file and line, for a message."""
        return self.rows[int(self.indices[position])].source

    def __str__(self) -> str:
        summary = f"{len(self):,} rows ({', '.join(self.rows.layouts)} layout), of up to {self.longest:,} tokens"
        if self.rows.num_supplied:
            summary += f"; {self.rows.num_supplied:,} bring their responses"
        return summary

    def require_room(self, may_be_empty: bool = False) -> None:
        """Raise if a prompt is too long and `overlong` is "error", or if no row is left."""
        config = self._config
        lacks_rows = not (len(self) or may_be_empty)
        if self.overlong and (config.overlong == "error" or lacks_rows):
            total = len(self.rows)
            choices = "truncate_middle" if self.overlong == total else "skip or truncate_middle"
            raise UserError(
                f"{self.overlong:,} of {total:,} prompts are over {self._limit:,} tokens (max_context_length "
                f"{config.max_context_length:,} less max_completion_length {config.max_completion_length:,}). "
                f"The first is {self._first_overlong}; the longest has about {self._longest_overlong:,}. "
                f"Change those lengths, or set overlong to {choices}."
            )
        if lacks_rows:
            raise UserError(f"No row of {self.rows.location} can be used. The first is {self.bad.first}")

    def __getitem__(self, position: int) -> Example:
        return self.of_row(self._prepare(self.rows[int(self.indices[position])]))

    def of_row(self, row: Row) -> Example:
        text, ids = self._encode(row)
        if len(ids) > self._limit and self._truncates:
            ids = self._truncate_middle(row, text, ids)
        return Example(row, ids, self._tokenize_supplied(row), text[-PROMPT_END_CHARACTERS:], self)

    def _measure(self, row: Row, text: str, ids: Ids) -> int:
        """Update the statistics, and return the prompt's length as it will be used, or 0 if it is skipped."""
        self.largest_id = max(self.largest_id, int(ids.max()))
        length = len(ids)
        if length <= self._limit:
            return length
        description = f"{length:,}"
        if len(text) > PIECE_CHARACTERS and not self._truncates:
            # Tokenizing stopped early, so the rest of the text is taken to be like its start.
            characters_tokenized = max(1, len(self._tokenizer.decode(ids.tolist())))
            length = max(length, round(length * len(text) / characters_tokenized))
            description = f"about {length:,}"
        self.overlong += 1
        self._longest_overlong = max(self._longest_overlong, length)
        if not self._first_overlong:
            self._first_overlong = f"{row.source}, with {description}"
        if self._truncates:
            return len(self._truncate_middle(row, text, ids))
        return 0 if self._config.overlong == "skip" else length

    def _tokenize_supplied(self, row: Row) -> SuppliedResponses | None:
        if row.supplied is None:
            return None

        def encode(text: str) -> list[int]:
            return tokenize(self._tokenizer, text, add_special_tokens=False).tolist()

        each = [response.tokenized(encode, self._tokenizer.eos_token_id) for response in row.supplied.each]
        longest = max(len(supplied.response) for supplied in each)
        limit = self._config.max_completion_length
        if longest > limit:
            raise BadRow(f"a response has {longest:,} tokens, and max_completion_length is {limit:,}")
        if self._vocabulary:
            largest = max(int(np.max(supplied.response)) for supplied in each)
            if largest >= self._vocabulary:
                raise BadRow(f"a response has the token id {largest:,}, but the model has {self._vocabulary:,} tokens")
        return replace(row.supplied, each=each)

    def _encode(self, row: Row, notices: Notices | None = None) -> tuple[str, Ids]:
        """Return the prompt as text, and its ids before any cut. `notices` gets what the model will not see."""
        if self._only_measures:
            text = "\n".join(row.texts).encode(errors="replace").decode()
            return text, np.append(self._tokenize(text, False, self._limit)[: self._limit - 1], np.int32(0))
        text = self._render(row, notices)
        if notices is not None and QUOTE in text:
            notices.add(QUOTES_A_TOKEN)
        require_text(text, "the prompt")
        ids = self._tokenize_prompt(row, text)
        if not len(ids):
            raise BadRow("the prompt has no tokens")
        if len(ids) > MAX_CONTEXT_LENGTH and self._truncates:
            raise BadRow(f"the prompt is over {MAX_CONTEXT_LENGTH:,} tokens, the most that is read")
        return text, ids

    def _tokenize_prompt(self, row: Row, text: str) -> Ids:
        # A chat template writes its own special tokens.
        add_special_tokens = isinstance(row.prompt, str) and not has_bos(self._tokenizer, text)
        stop_after = MAX_CONTEXT_LENGTH if self._truncates else self._limit
        if self._config.environment_factory and not self._truncates:  # with an observation, a prompt may pass the limit
            stop_after += self._config.max_completion_length
        return self._tokenize(text, add_special_tokens, stop_after)

    def _tokenize(self, text: str, add_special_tokens: bool, most: int | None = None) -> Ids:
        return tokenize(self._encoder.tokenizer_for(text), text, add_special_tokens, most)

    def _render(self, row: Row, notices: Notices | None) -> str:
        if isinstance(row.prompt, str):
            text = row.prompt
            for inserted in row.inserted:
                quoted = self._encoder.quoted(inserted)
                if quoted != inserted:
                    text = text.replace(inserted, quoted)
            return text
        if not has_template(self._tokenizer, self._config):
            raise UserError(
                f"{row.source}: this row becomes a chat message, but the tokenizer has no chat template. "
                "Use a chat model, give each row a 'prompt' string, or set use_chat_template to false."
            )
        return self._encoder.prompt(Conversation(row.prompt, row.template_options), notices)

    def _truncate_middle(self, row: Row, text: str, ids: Ids) -> Ids:
        """Drop the middle of the prompt's document. Everything before and after the document stays."""
        wanted = row.document.strip() or "\0"
        before, document, after = text.partition(wanted if wanted in text else self._encoder.quoted(wanted))
        head = len(self._tokenize_prompt(row, before))
        tail = len(self._tokenize(after, add_special_tokens=False))
        room = self._limit - head - tail  # the tokens left for the document
        problem = f"cannot cut the prompt to {self._limit:,} tokens"
        if not document:
            raise BadRow(f"{problem}: its document was not found")
        if room < 2 * _MIN_KEPT_TOKENS:
            raise BadRow(f"{problem}: its question and template alone take {head + tail:,}")
        # A prompt's question is often its last paragraph. One that cannot fit at all is more of the document.
        last_paragraph = document.rpartition("\n\n")[2]
        paragraph_length = len(self._tokenize(last_paragraph, add_special_tokens=False, most=room))
        kept_at_end = room - room // 2
        if paragraph_length <= room:
            kept_at_end = max(kept_at_end, min(paragraph_length + _MIN_KEPT_TOKENS, room))
        kept_at_start = room - kept_at_end
        return np.concatenate([ids[: head + kept_at_start], ids[-(tail + kept_at_end) :]])
