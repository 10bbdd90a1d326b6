"""Tokenizing one `sft` record, and marking the tokens that the assistant wrote."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstraw.config.settings import LongStrawConfig
from longstraw.data.parsing.messages import Messages, has_template, render_chat, text_or_messages
from longstraw.data.supervised.turns import find_turns
from longstraw.data.tables.table import BadRow, Values
from longstraw.data.tables.text import is_text
from longstraw.data.tokens import Ids, has_bos, special_tokens, tokenize_with_ends
from longstraw.errors import UserError, brief

_KEPT_BESIDE_A_CUT = 32  # tokens at each end of the run that is cut, where the template and a question are


class DialogueEncoder:
    """Turns a record into token ids and a mask of the trained tokens."""

    def __init__(self, tokenizer: Any, config: LongStrawConfig) -> None:
        if not tokenizer.is_fast:
            raise UserError("sft needs a tokenizer that tells where each token lies. Use one with a tokenizer.json.")
        self.has_seen_messages = False
        self._tokenizer = tokenizer
        self._config = config
        self._start_ids, _ = special_tokens(tokenizer)
        self._special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def encode(self, columns: Values, _folder: Path | None) -> tuple[Ids, NDArray[np.bool_], int]:
        """Return a record's ids, the mask of its trained tokens, and its length before any cut."""
        # One part is a whole conversation. Two are a prompt and a completion.
        parts = [text_or_messages(value, name) for name, value in columns.items() if name != "tools"]
        if len(parts) == 1 and isinstance(parts[0], str):
            raise BadRow(f"'{next(iter(columns))}' must be a list of messages, not {brief(parts[0])}")
        if isinstance(parts[0], str) and isinstance(parts[1], str):
            ids, trained = self._encode_strings(parts[0], parts[1])
        else:
            ids, trained = self._encode_messages(parts, _parse_tools(columns["tools"]))
        trained[:1] = False  # there is nothing to predict the first token from
        if not trained.any():
            raise BadRow("it has no token to learn from, as the assistant says nothing in it")
        excess = len(ids) - (self._config.max_context_length or 0)
        if excess > 0 and self._config.overlong == "truncate_middle":
            kept = _kept_after_cut(trained, excess)
            return ids[kept], trained[kept], len(ids)
        return ids, trained, len(ids)

    def render(self, messages: Messages, add_generation_prompt: bool, tools: Any = None) -> str:
        """Apply the chat template, with `chat_template_kwargs`."""
        options = {"tools": tools} if tools else {}
        options |= self._config.chat_template_kwargs or {}
        return render_chat(self._tokenizer, messages, {**options, "add_generation_prompt": add_generation_prompt})

    def tokenize(self, text: str, turns: list[range], add_start: bool) -> tuple[Ids, NDArray[np.bool_]]:
        """Return the ids, and a mask of the tokens that overlap `turns`, which are ranges of characters.

        With `add_start`, the tokenizer's start tokens come first, unless the text begins with BOS.
        """
        if not is_text(text):
            raise BadRow("it holds half of a surrogate pair, which is not text")
        ids, ends = tokenize_with_ends(self._tokenizer, text)
        trained = np.zeros(len(ids), bool)
        for turn in turns:
            first, stop = ends.searchsorted([turn.start, turn.stop], "right")
            if stop == 0 or ends[stop - 1] < turn.stop:  # the turn ends inside a token
                stop += 1
            trained[first:stop] = True
        needs_start = add_start and not has_bos(self._tokenizer, text)
        start = np.array(self._start_ids if needs_start else [], np.int32)
        return np.concatenate([start, ids]), np.concatenate([np.zeros(len(start), bool), trained])

    def _encode_strings(self, prompt: str, completion: str) -> tuple[Ids, NDArray[np.bool_]]:
        end_token = self._tokenizer.eos_token_id
        if end_token is None:
            raise UserError("The tokenizer has no end token to put after each completion. Give tokenizer_name.")
        text = prompt + completion
        ids, trained = self.tokenize(text, [range(len(prompt), len(text))], add_start=True)
        if end_token in ids[-1:]:
            return ids, trained
        return np.append(ids, np.int32(end_token)), np.append(trained, True)

    def _encode_messages(self, parts: list[str | Messages], tools: Any) -> tuple[Ids, NDArray[np.bool_]]:
        if not has_template(self._tokenizer, self._config.chat_template_kwargs):
            raise UserError(
                "The rows hold messages, but the tokenizer has no chat template. Use a chat model, give one in "
                "chat_template_kwargs, or give each row a 'prompt' and a 'completion' string."
            )
        messages = _as_messages(parts[0], "user")
        first_trained = 0
        if len(parts) > 1:  # the assistant's turns inside a prompt are not trained
            first_trained = len(messages)
            messages = messages + _as_messages(parts[1], "assistant")
        text, turns = find_turns(partial(self.render, tools=tools), messages, first_trained, self._special_tokens)
        if tools and text == self.render(messages, add_generation_prompt=False):
            raise BadRow("it has 'tools', which the chat template does not write")
        self.has_seen_messages = True
        return self.tokenize(text, turns, add_start=False)


def _as_messages(part: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": part}] if isinstance(part, str) else part


def _parse_tools(value: Any) -> Any:
    """Validate the "tools" column, which may hold its list as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if value and not isinstance(value, list):
        raise BadRow(f"'tools' must be a list, not {brief(value)}")
    return value


def _kept_after_cut(trained: NDArray[np.bool_], excess: int) -> NDArray[np.bool_]:
    """Return a mask of the tokens that stay when `excess` are cut from the middle of the longest untrained run."""
    boundaries = np.concatenate([[-1], np.flatnonzero(trained), [len(trained)]])
    longest = int(np.diff(boundaries).argmax())
    run_start = int(boundaries[longest]) + 1
    left_in_run = int(boundaries[longest + 1]) - run_start - excess
    if left_in_run < 2 * _KEPT_BESIDE_A_CUT:
        raise BadRow(f"it is {excess:,} tokens too long, and cannot be cut so far without loss of what it teaches")
    cut_start = run_start + left_in_run // 2
    kept = np.ones(len(trained), bool)
    kept[cut_start : cut_start + excess] = False
    return kept
