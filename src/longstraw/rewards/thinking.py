"""Leaving a model's thinking out of its response."""

from collections.abc import Sequence
from typing import Any

_OPEN, _CLOSE = "<think>", "</think>"


def without_thinking(ids: Sequence[int], tokenizer: Any, opens_thought: bool) -> str:
    """What follows the last thinking block. One that was never closed, or that the prompt opened, is left out too."""
    text = tokenizer.decode(ids)  # some tokenizers count the marks as special tokens
    if not (opens_thought or _OPEN in text or _CLOSE in text):
        return tokenizer.decode(ids, skip_special_tokens=True)
    _, closed, rest = text.rpartition(_CLOSE)
    rest = "" if opens_thought and not closed else rest.partition(_OPEN)[0]
    return _without_special_tokens(rest, tokenizer).strip()


def with_marks(ids: Sequence[int], tokenizer: Any) -> str:
    """The whole response, with the marks of its thinking even where they are special tokens."""
    return _without_special_tokens(tokenizer.decode(ids), tokenizer)


def _without_special_tokens(text: str, tokenizer: Any) -> str:
    for token in tokenizer.added_tokens_decoder.values():
        text = text.replace(token.content, "") if token.special and token.content not in (_OPEN, _CLOSE) else text
    return text
