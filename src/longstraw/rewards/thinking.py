"""Decoding a response with or without the model's thinking."""

from collections.abc import Sequence
from typing import Any

_OPEN_TAG = "<think>"
_CLOSE_TAG = "</think>"


def without_thinking(ids: Sequence[int], tokenizer: Any, opens_thought: bool) -> str:
    """Decode what follows the last thinking block. A block that is never closed is left out too.

    `opens_thought` says that the prompt ended inside a thinking block.
    """
    text = tokenizer.decode(ids)  # special tokens are kept, since some tokenizers count the tags among them
    if not (opens_thought or _OPEN_TAG in text or _CLOSE_TAG in text):
        return tokenizer.decode(ids, skip_special_tokens=True)
    if opens_thought and _CLOSE_TAG not in text:
        return ""
    after_thinking = text.rpartition(_CLOSE_TAG)[2]
    answer = after_thinking.partition(_OPEN_TAG)[0]
    return _without_special_tokens(answer, tokenizer).strip()


def with_think_tags(ids: Sequence[int], tokenizer: Any) -> str:
    """Decode the whole response, and keep its thinking tags even if they are special tokens."""
    return _without_special_tokens(tokenizer.decode(ids), tokenizer)


def _without_special_tokens(text: str, tokenizer: Any) -> str:
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and token.content not in (_OPEN_TAG, _CLOSE_TAG):
            text = text.replace(token.content, "")
    return text
