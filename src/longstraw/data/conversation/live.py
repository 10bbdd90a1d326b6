"""Conversations while the model takes part in them: the tokens between its turns, and its turns as messages."""

import re
import threading
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.columns import Conversation
from longstraw.data.conversation.dialect import ARGUMENT, SAMPLE_QUESTION
from longstraw.data.conversation.encoder import ConversationEncoder
from longstraw.data.conversation.messages import Message, Messages
from longstraw.data.conversation.quoting import token_pattern
from longstraw.data.conversation.responses import ResponseParser
from longstraw.data.conversation.template import has_template
from longstraw.data.tables.table import BadRow
from longstraw.data.tokens import Ids, tokenize

_HEADER_CHARACTERS = 8  # so much of a prompt's end must come before a turn's text, for that to be taken for the turn
_LONG_TEXT = 10_000  # characters, from which a text's messages are tokenized one by one
_CACHED_CONTEXTS = 4  # the cache holds the tokens of so many whole contexts


class LiveChat:
    """Renders, tokenizes and parses for episodes. Any thread may use it. A fault in a message raises `BadRow`."""

    def __init__(self, tokenizer: Any, config: LongStrawConfig) -> None:
        assert config.max_context_length is not None
        self.tokenizer = tokenizer
        self.parser = ResponseParser(tokenizer, config)
        self._config = config
        self._most_tokens = config.max_context_length
        self._encoder = ConversationEncoder(tokenizer, config)
        self._added_tokens = tokenizer.added_tokens_decoder
        self._cache: OrderedDict[tuple[bytes, bool], Ids] = OrderedDict()  # the least recently used first
        self._cached_tokens = 0
        self._lock = threading.Lock()

    def require_tools(self, options: dict[str, Any]) -> None:
        """Raise unless the chat template writes tool calls, in a form that can be parsed."""
        self._require_template()
        if not self._encoder.writes_calls(Conversation([], options)):
            raise BadRow("the chat template does not write tool calls. Give one that does in chat_template_kwargs")
        if not self.parser.parses_calls:
            raise BadRow(
                "the form of this chat template's tool calls is unknown. Set the tokenizer's response_template"
            )

    def prompt(self, conversation: Conversation) -> str:
        self._require_template()
        return self._encoder.prompt(conversation)

    def as_written(self, message: Message, options: dict[str, Any]) -> str:
        """Return the text that the template writes for one of the model's turns, through the token that ends it."""
        return self._encoder.turn(Conversation([SAMPLE_QUESTION], options), message).drawn

    def after_calls(self, results: Messages, options: dict[str, Any], has_ended: bool = True) -> str:
        """Return the text between a turn that called tools and the next, with the end token unless the turn has one."""
        calls = [{"name": result["name"], "arguments": {"key": ARGUMENT}} for result in results]
        calling = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": c} for c in calls],
        }
        end_of_turn = self.as_written(calling, options).rpartition(ARGUMENT)[2]
        whole = self.prompt(Conversation([SAMPLE_QUESTION, calling, *results], options))
        _, found, rest = whole.rpartition(ARGUMENT + end_of_turn)
        if not found:
            raise BadRow("the chat template ends a tool call otherwise once its result follows")
        return rest if has_ended else self.tokenizer.decode(self.end_token_of(end_of_turn)) + rest

    def tokenize_start(self, text: str, add_special_tokens: bool) -> Ids:
        """Tokenize the start of a text. What other calls have sent too, such as a document, is tokenized once."""
        if len(text) < _LONG_TEXT or add_special_tokens:
            return self._tokenize(text, add_special_tokens)
        starts = sorted({0, *(match.start() for match in self._special_token.finditer(text))})
        parts = [text[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
        return np.concatenate([self._tokenize(part, False) for part in parts])

    def tokenize_rest(self, text: str) -> Ids:
        """Tokenize text that follows other tokens, to which a tokenizer must add no leading space."""
        anchor = self.tokenizer.eos_token or ""
        return self.tokenize_start(anchor + text, False)[len(self._tokenize(anchor, False)) :]

    def end_token_of(self, written_turn: str) -> list[int]:
        """Return the control token that ends a turn as a list of one, or of none."""
        return [token for token in self.tokenize_rest(written_turn)[-1:].tolist() if token in self._added_tokens]

    @cached_property
    def _special_token(self) -> re.Pattern[str]:
        """A tokenizer first splits its text at these, so tokenizing can begin anew at one."""
        tokens = self._added_tokens.values()
        return token_pattern([each.content for each in tokens if each.special and not (each.lstrip or each.normalized)])

    def _require_template(self) -> None:
        if not has_template(self.tokenizer, self._config):
            raise BadRow("the tokenizer has no chat template. Use a chat model, or give one in chat_template_kwargs")

    def _tokenize(self, text: str, add_special_tokens: bool) -> Ids:
        data = text.encode(errors="replace")  # half of a surrogate pair is no text to a tokenizer
        key = (xxhash.xxh128_digest(data), add_special_tokens)
        with self._lock:
            if key not in self._cache:
                tokenizer = self._encoder.tokenizer_for(text)
                self._cache[key] = tokenize(tokenizer, data.decode(), add_special_tokens, self._most_tokens)
                self._cached_tokens += len(self._cache[key]) + 1
            self._cache.move_to_end(key)
            while self._cached_tokens > _CACHED_CONTEXTS * self._most_tokens and len(self._cache) > 1:
                self._cached_tokens -= len(self._cache.popitem(last=False)[1]) + 1
            return self._cache[key]


@dataclass(frozen=True)
class _DrawnTurn:
    header: str  # the end of its prompt
    text: str
    ids: Ids


class DrawnTurns:
    """The turns that the model drew in one episode. Their text may tokenize otherwise than it was drawn."""

    def __init__(self, chat: LiveChat) -> None:
        self._chat = chat
        self._by_start: dict[int, list[_DrawnTurn]] = {}  # keyed by their prompts' lengths
        self._movable: dict[str, list[_DrawnTurn]] = {}  # keyed by their headers

    def add(self, prompt: str, text: str, ids: list[int], may_move: bool) -> None:
        """Note that `text` stands for `ids` after `prompt`, or with `may_move` wherever a turn begins like it."""
        if text:
            turn = _DrawnTurn(prompt[-_HEADER_CHARACTERS:], text, np.array(ids, np.int32))
            self._by_start.setdefault(len(prompt), []).append(turn)
            if may_move:
                self._movable.setdefault(turn.header, []).append(turn)

    def tokenize(self, text: str, add_special_tokens: bool) -> Ids:
        """Tokenize a prompt, with the drawn ids in place of each turn that it holds."""
        starts = set(self._by_start)
        for header in self._movable:
            starts.update(match.end() for match in re.finditer(re.escape(header), text))
        parts: list[Ids] = []
        done = 0
        for start in sorted(starts):
            header = text[max(0, start - _HEADER_CHARACTERS) : start]
            latest_last = [*self._movable.get(header, ()), *self._by_start.get(start, ())]
            found = (
                turn for turn in reversed(latest_last) if turn.header == header and text.startswith(turn.text, start)
            )
            if start >= done and (turn := next(found, None)):
                parts += [self._between(text, done, start, add_special_tokens), turn.ids]
                done = start + len(turn.text)
        return np.concatenate([*parts, self._between(text, done, len(text), add_special_tokens)])

    def _between(self, text: str, start: int, stop: int, add_special_tokens: bool) -> Ids:
        if start:
            return self._chat.tokenize_rest(text[start:stop])
        return self._chat.tokenize_start(text[:stop], add_special_tokens)
