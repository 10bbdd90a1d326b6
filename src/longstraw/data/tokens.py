"""Tokenizing long text one piece at a time. In a single call, a tokenizer takes hundreds of bytes for each token."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]

PIECE_CHARACTERS = 2**17
_OVERLAP_TOKENS = 256
_AGREEING_TOKENS = 64
_ID, _START, _END = range(3)  # the columns of a token table. A token starts and ends at characters of the whole text.


def tokenize(tokenizer: Any, text: str, add_special_tokens: bool, most: int | None = None) -> Ids:
    """Return the ids that one call of the tokenizer would give. It may stop early once it has more than `most`."""
    if len(text) <= PIECE_CHARACTERS or not _is_local(tokenizer):
        return np.array(_encode(tokenizer, text, add_special_tokens).input_ids, np.int32)
    before, after = special_tokens(tokenizer) if add_special_tokens else ([], [])
    pieces = [np.array(before, np.int32)]
    count = len(before)
    for table in _tables_in_pieces(tokenizer, text):
        pieces.append(table[:, _ID].astype(np.int32))
        count += len(table)
        if most is not None and count > most:
            break
    return np.concatenate([*pieces, np.array(after, np.int32)])


def tokenize_each(tokenizer: Any, texts: list[str]) -> list[Ids]:
    """Tokenize several texts, with no special tokens. The short ones go in one call, which uses every core."""
    short_texts = [text for text in texts if len(text) <= PIECE_CHARACTERS]
    short_ids = iter(_encode(tokenizer, short_texts, add_special_tokens=False).input_ids if short_texts else ())
    results = []
    for text in texts:
        if len(text) <= PIECE_CHARACTERS:
            results.append(np.array(next(short_ids), np.int32))
        else:
            results.append(tokenize(tokenizer, text, add_special_tokens=False))
    return results


def tokenize_with_ends(tokenizer: Any, text: str) -> tuple[Ids, Ids]:
    """Return the ids, with no special tokens, and the character at which each token ends."""
    tables: Iterable[NDArray[np.int64]]
    if _is_local(tokenizer):
        tables = _tables_in_pieces(tokenizer, text)
    else:
        tables = [_token_table(tokenizer, text, 0, len(text))]
    ids, ends = np.concatenate([table[:, [_ID, _END]].astype(np.int32) for table in tables]).T
    return ids, ends


def common_length(a: Ids, b: Ids) -> int:
    """Count the tokens that both begin with."""
    differs = a[: len(b)] != b[: len(a)]
    return int(differs.argmax()) if differs.any() else len(differs)


def has_bos(tokenizer: Any, text: str) -> bool:
    """Return whether the text already starts with the tokenizer's BOS token."""
    return bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)


def special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer adds before a text, and those that it adds after it."""
    encoding = _encode(tokenizer, "a", add_special_tokens=True, return_special_tokens_mask=True)
    of_text = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
    return encoding.input_ids[: of_text[0]], encoding.input_ids[of_text[-1] + 1 :]


def _is_local(tokenizer: Any) -> bool:
    """Return whether a token depends only on its neighbours, so that text can be tokenized in pieces.

    Unigram does not qualify: it settles ties by a score that is summed from the start of the word.
    """
    return tokenizer.is_fast and type(tokenizer.backend_tokenizer.model).__name__ in ("BPE", "WordPiece")


def _tables_in_pieces(tokenizer: Any, text: str) -> Iterator[NDArray[np.int64]]:
    """Yield the token table of the whole text, in consecutive parts.

    A cut disturbs the tokens near it. So pieces overlap, and are joined only where both have the same run of tokens at
    the same characters. Where they have no such run, the earlier piece is made twice as long.
    """
    start, stop = 0, PIECE_CHARACTERS  # the characters of the current piece
    table = _token_table(tokenizer, text, start, stop)
    first_new = 0  # the tokens before this one were yielded with the previous piece
    while stop < len(text):
        overlap_start = max(0, len(table) - _OVERLAP_TOKENS)
        joint = None
        if overlap_start > first_new:
            next_start = int(table[overlap_start, _START])
            next_table = _token_table(tokenizer, text, next_start, stop + PIECE_CHARACTERS)
            joint = _find_joint(table[overlap_start:], next_table)
        if joint is None:
            stop += stop - start
            table = _token_table(tokenizer, text, start, stop)
            continue
        index_in_overlap, index_in_next = joint
        yield table[first_new : overlap_start + index_in_overlap]
        start, stop = next_start, stop + PIECE_CHARACTERS
        table = next_table
        first_new = index_in_next
    yield table[first_new:]


def _find_joint(earlier: NDArray[np.int64], later: NDArray[np.int64]) -> tuple[int, int] | None:
    """Find a token in the middle of a run that two tables share, and return its index in each."""
    run_start = (len(earlier) - _AGREEING_TOKENS) // 2
    run = earlier[run_start : run_start + _AGREEING_TOKENS]
    candidates = np.flatnonzero(later[:, _START] == run[0, _START])
    matches = [index for index in candidates if np.array_equal(later[index : index + len(run)], run)]
    if len(matches) != 1:
        return None
    half = _AGREEING_TOKENS // 2
    return run_start + half, int(matches[0]) + half


def _token_table(tokenizer: Any, text: str, start: int, stop: int) -> NDArray[np.int64]:
    """Tokenize `text[start:stop]`. The result is [tokens, 3], with the columns `_ID`, `_START` and `_END`."""
    encoding = _encode(tokenizer, text[start:stop], add_special_tokens=False, return_offsets_mapping=True)
    offsets = np.array(encoding.offset_mapping, np.int64).reshape(-1, 2) + start
    return np.column_stack([np.array(encoding.input_ids, np.int64), offsets])


def _encode(tokenizer: Any, text: str | list[str], add_special_tokens: bool, **options: bool) -> Any:
    return tokenizer(text, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False, **options)
