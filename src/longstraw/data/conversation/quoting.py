"""Keeping text as text: a control token that a message quotes must not be tokenized as that token.

A quoted token gets `QUOTE` after its first character. No template and no tokenizer then recognizes it. The text keeps
these marks until it is tokenized, by a tokenizer that deletes them only after it has looked for added tokens.
"""

import hashlib
import re
from collections.abc import Collection
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from longstraw.data.tables.table import BadRow


def unique_text(name: str) -> str:
    """Return letters and digits that no data holds, not even this file, and that a template writes unchanged."""
    return hashlib.sha256(f"longstraw {name}".encode()).hexdigest()[:20]


QUOTE = unique_text("quote")


class Quoting:
    """Marks some control tokens wherever text holds them."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._pattern = token_pattern([token for token in tokens if len(token) > 1])

    def __call__(self, value: Any) -> Any:
        """Return text, or a nest of lists and mappings, with each of the tokens marked."""
        if isinstance(value, str):
            return self._pattern.sub(self._marked, value)
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return value

    def _marked(self, token: re.Match[str]) -> str:
        return token[0][0] + QUOTE + self(token[0][1:])  # one token may hold another


def token_pattern(tokens: Collection[str]) -> re.Pattern[str]:
    """Return a pattern for any of the tokens. As in a tokenizer, the longest wins."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def control_tokens(tokenizer: Any, template: str) -> list[str]:
    """Return the special tokens, and the other added tokens that the chat template knows, such as `<think>`."""
    tokens = []
    for token in tokenizer.added_tokens_decoder.values():
        if token.content.strip() and (token.special or token.content in template):
            tokens.append(token.content)
    return tokens


class QuotingTokenizer:
    """Stands in for a tokenizer in `data/tokens.py`, for text that holds `QUOTE`."""

    is_fast = True

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def for_text(self, text: str) -> Any:
        """Return the tokenizer to use for `text`: this one, or the user's own if nothing is quoted."""
        return self if QUOTE in text else self._tokenizer

    @cached_property
    def backend_tokenizer(self) -> Tokenizer:
        """The user's pipeline, on the same vocabulary, with a normalizer that deletes the marks."""
        if not self._tokenizer.is_fast:
            raise BadRow(
                "it quotes a control token, which a tokenizer with no tokenizer.json cannot keep as text. Set "
                "split_special_tokens to false"
            )
        original = self._tokenizer.backend_tokenizer
        backend = Tokenizer(original.model)
        steps = [normalizers.Replace(QUOTE, "")]
        if original.normalizer is not None:
            steps.append(original.normalizer)
        backend.normalizer = normalizers.Sequence(steps)
        backend.pre_tokenizer = original.pre_tokenizer
        backend.post_processor = original.post_processor
        added = [token for _, token in sorted(original.get_added_tokens_decoder().items())]
        # A token that is matched after normalizing would be found again once its mark is gone.
        backend.add_tokens([_matched_before_normalizing(token) for token in added])
        return backend

    @cached_property
    def _original_ids(self) -> dict[int, int]:
        """The user's id of each added token that is numbered otherwise here, as it is after a gap in the ids."""
        original_ids = {}
        for original_id, token in self._tokenizer.backend_tokenizer.get_added_tokens_decoder().items():
            own_id = self.backend_tokenizer.token_to_id(token.content)
            if own_id is not None and own_id != original_id:
                original_ids[own_id] = original_id
        return original_ids

    def __call__(self, text: str, add_special_tokens: bool, **_options: Any) -> Any:
        encoding = self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens)
        ids = [self._original_ids.get(token_id, token_id) for token_id in encoding.ids]
        return SimpleNamespace(
            input_ids=ids, offset_mapping=encoding.offsets, special_tokens_mask=encoding.special_tokens_mask
        )


def _matched_before_normalizing(token: AddedToken) -> AddedToken:
    return AddedToken(
        token.content, single_word=token.single_word, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
    )
