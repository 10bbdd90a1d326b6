"""sft's examples: a row's "ids", and which of them are "trained"."""

import json
from array import array
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstraw.config.settings import LongStrawConfig
from longstraw.data.digests import digest
from longstraw.data.parsing.messages import Messages, has_template, rendered, text_or_messages
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.records import Needs, Progress, Records
from longstraw.data.supervised.turns import find_turns
from longstraw.data.tables.table import BadRow, Place, Spool, Values
from longstraw.data.tables.text import is_text
from longstraw.data.tokens import Ids, has_bos, special_tokens, tokenize_with_ends
from longstraw.errors import UserError, brief

_NEEDS = Needs((("prompt", "completion"), ("messages",), ("conversations",)), {})
_DOCUMENT_TOKENS = 512
_KEPT_AT_A_CUT = 32  # tokens at each end of what is cut, where the template and a question are


class Dialogues(ArraySet):
    """Tokenized once, into a nameless file. A trained token is stored as its complement."""

    def __init__(self, data: Any, setting: str, config: LongStrawConfig, tokenizer: Any, progress: Progress) -> None:
        assert config.max_context_length is not None
        self._records, self._spool = Records(data, setting, config, _NEEDS), Spool()
        self._rows, self._offsets, self._prompts = array("q"), array("q", [0]), array("q")
        limit, digests, overlong, self.largest_id = config.max_context_length, array("q"), list[tuple[int, int]](), 0
        self._encoder = _Encoder(tokenizer, config)
        for row, (ids, trained, length) in enumerate(self._records.scan(self._encoder, progress)):
            overlong += [(row, length)] * (length > limit)
            if len(ids) <= limit:
                stored = np.where(trained, ~ids, ids).astype("<i4").tobytes()
                self._offsets.append(self._spool.add(row, stored).offset + len(stored))
                self._rows.append(row)
                self._prompts.append(digest(_asked(ids, trained).astype("<i4")))
                digests.append(digest(stored))
                self.largest_id = max(self.largest_id, int(ids.max()))
        location = self._records.location
        warnings = [*self._records.bad.warnings(location), *self._told_of(overlong, config)]
        super().__init__(location, (np.diff(self._offsets) // 4).tolist(), digests, warnings)

    @property
    def layout(self) -> str:
        return ", ".join(self._records.layouts)

    @property
    def is_plain_text(self) -> bool:
        return not self._encoder.has_seen_messages

    def prompt_ids(self, text: str) -> Ids:
        """As one of these rows would begin."""
        shown = text if self.is_plain_text else self._encoder.render([{"role": "user", "content": text}], True)
        return self._encoder.tokens(shown, [], self.is_plain_text)[0]

    def documents(self) -> NDArray[np.int64]:
        return np.array(self._prompts)[self.indices]

    def __str__(self) -> str:
        return f"{len(self):,} rows ({self.layout}), of up to {self.longest:,} tokens"

    def _load(self, index: int) -> Arrays:
        start, stop = self._offsets[index : index + 2]
        stored = np.frombuffer(self._spool.read(Place(0, start, stop - start)), "<i4")
        return {"ids": np.maximum(stored, ~stored), "trained": stored < 0}

    def _source(self, index: int) -> str:
        return self._records.source(self._rows[index])

    def _told_of(self, overlong: list[tuple[int, int]], config: LongStrawConfig) -> list[str]:
        if not overlong:
            return []
        problem = f"{len(overlong):,} rows of {self._records.location} are over {config.max_context_length:,} tokens"
        if config.overlong == "error" or not self._rows:
            raise UserError(
                f"{problem} (max_context_length). The first is {self._records.source(overlong[0][0])}; the longest has "
                f"{max(length for _, length in overlong):,}. Raise that length, or set overlong to "
                f"{'skip or ' * bool(self._rows)}truncate_middle."
            )
        return [f"{problem}, and are {'skipped' if config.overlong == 'skip' else 'cut in the middle'}."]


class _Encoder:
    def __init__(self, tokenizer: Any, config: LongStrawConfig) -> None:
        if not tokenizer.is_fast:
            raise UserError("sft needs a tokenizer that tells where each token lies. Use one with a tokenizer.json.")
        self._tokenizer, self._config, self._start = tokenizer, config, special_tokens(tokenizer)[0]
        self._specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.has_seen_messages = False

    def __call__(self, columns: Values, _folder: Path | None) -> tuple[Ids, NDArray[np.bool_], int]:
        """The last is the length before any cut."""
        parts = [text_or_messages(value, name) for name, value in columns.items() if name != "tools"]
        if len(parts) == 1 and isinstance(parts[0], str):
            raise BadRow(f"'{next(iter(columns))}' must be a list of messages, not {brief(parts[0])}")
        if isinstance(parts[0], str) and isinstance(parts[1], str):
            ids, trained = self._of_strings(parts[0], parts[1])
        else:
            ids, trained = self._of_messages(parts, _tools(columns["tools"]))
        trained[:1] = False  # nothing comes before it
        if not trained.any():
            raise BadRow("it has no token to learn from, as the assistant says nothing in it")
        excess = len(ids) - (self._config.max_context_length or 0)
        kept = _cut(trained, excess) if excess > 0 and self._config.overlong == "truncate_middle" else slice(None)
        return ids[kept], trained[kept], len(ids)

    def render(self, messages: Messages, opens_turn: bool, tools: Any = None) -> str:
        options = {**({"tools": tools} if tools else {}), **(self._config.chat_template_kwargs or {})}
        return rendered(self._tokenizer, messages, {**options, "add_generation_prompt": opens_turn})

    def tokens(self, text: str, turns: list[range], is_bare: bool) -> tuple[Ids, NDArray[np.bool_]]:
        """A token is trained if any of it lies in a turn."""
        if not is_text(text):
            raise BadRow("it holds half of a surrogate pair, which is not text")
        ids, ends = tokenize_with_ends(self._tokenizer, text)
        trained = np.zeros(len(ids), bool)
        for turn in turns:
            first, last = ends.searchsorted([turn.start, turn.stop], "right")
            trained[first : last + (not last or ends[last - 1] < turn.stop)] = True
        start = np.array(self._start if is_bare and not has_bos(self._tokenizer, text) else [], np.int32)
        return np.concatenate([start, ids]), np.concatenate([np.zeros(len(start), bool), trained])

    def _of_strings(self, prompt: str, completion: str) -> tuple[Ids, NDArray[np.bool_]]:
        if (end := self._tokenizer.eos_token_id) is None:
            raise UserError("The tokenizer has no end token to put after each completion. Give tokenizer_name.")
        ids, trained = self.tokens(prompt + completion, [range(len(prompt), len(prompt) + len(completion))], True)
        return (ids, trained) if end in ids[-1:] else (np.append(ids, np.int32(end)), np.append(trained, True))

    def _of_messages(self, parts: list[str | Messages], tools: Any) -> tuple[Ids, NDArray[np.bool_]]:
        if not has_template(self._tokenizer, self._config.chat_template_kwargs):
            raise UserError(
                "The rows hold messages, but the tokenizer has no chat template. Use a chat model, give one in "
                "chat_template_kwargs, or give each row a 'prompt' and a 'completion' string."
            )
        roles = zip(("user", "assistant"), parts, strict=False)
        lists = [[{"role": role, "content": part}] if isinstance(part, str) else part for role, part in roles]
        messages, first = [one for own in lists for one in own], len(lists[0]) * (len(lists) > 1)
        text, turns = find_turns(lambda own, opens: self.render(own, opens, tools), messages, first, self._specials)
        if tools and text == self.render(messages, False):
            raise BadRow("it has 'tools', which the chat template does not write")
        self.has_seen_messages = True
        return self.tokens(text, turns, False)


def _asked(ids: Ids, trained: NDArray[np.bool_]) -> Ids:
    """What rows must share to be held out together: a long first prompt, or else all before the last answer."""
    starts = np.flatnonzero(trained[1:] & ~trained[:-1]) + 1
    return ids[: starts[0] if starts[0] >= _DOCUMENT_TOKENS else starts[-1]]


def _tools(value: Any) -> Any:
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) and value else value
    if value and not isinstance(value, list):
        raise BadRow(f"'tools' must be a list, not {brief(value)}")
    return value


def _cut(trained: NDArray[np.bool_], excess: int) -> NDArray[np.bool_]:
    """Which tokens stay, when the middle of the longest untrained run goes."""
    places = np.concatenate([[-1], np.flatnonzero(trained), [len(trained)]])
    longest = int(np.diff(places).argmax())
    start, stop = int(places[longest]) + 1, int(places[longest + 1])
    if stop - start - excess < 2 * _KEPT_AT_A_CUT:
        raise BadRow(f"it is {excess:,} tokens too long, and cannot be cut so far without loss of what it teaches")
    kept, first = np.ones(len(trained), bool), start + (stop - start - excess) // 2
    kept[first : first + excess] = False
    return kept
