"""Tokenizing long text a piece at a time. In one call, a tokenizer takes hundreds of bytes for each token."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]

PIECE_CHARACTERS = 2**17
_OVERLAP_TOKENS = 256
_AGREEING_TOKENS = 64


def tokenize(tokenizer: Any, text: str, add_special_tokens: bool, most: int | None = None) -> Ids:
    """The ids that one call would give. It may stop early once it has more than `most`."""
    if len(text) <= PIECE_CHARACTERS or not _is_local(tokenizer):
        return np.array(_encode(tokenizer, text, add_special_tokens).input_ids, np.int32)
    before, after = special_tokens(tokenizer) if add_special_tokens else ([], [])
    pieces, count = [np.array(before, np.int32)], len(before)
    for piece in _pieces(tokenizer, text):
        pieces.append(piece[:, 0].astype(np.int32))
        count += len(piece)
        if most is not None and count > most:
            break
    return np.concatenate([*pieces, np.array(after, np.int32)])


def tokenize_each(tokenizer: Any, texts: list[str]) -> list[Ids]:
    """With no special tokens. The short ones go in one call, which uses every core."""
    short = [text for text in texts if len(text) <= PIECE_CHARACTERS]
    found = iter(_encode(tokenizer, short, False).input_ids if short else ())
    return [
        np.array(next(found), np.int32) if len(text) <= PIECE_CHARACTERS else tokenize(tokenizer, text, False)
        for text in texts
    ]


def tokenize_with_ends(tokenizer: Any, text: str) -> tuple[Ids, Ids]:
    """With no special tokens: the ids, and the character at which each ends."""
    pieces = _pieces(tokenizer, text) if _is_local(tokenizer) else [_tokens(tokenizer, text, 0, len(text))]
    found = np.concatenate([piece[:, ::2].astype(np.int32) for piece in pieces])
    return found[:, 0], found[:, 1]


def has_bos(tokenizer: Any, text: str) -> bool:
    return bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)


def _is_local(tokenizer: Any) -> bool:
    """Whether a token depends only on its neighbours. Unigram settles ties by a score summed from the word's start."""
    return tokenizer.is_fast and type(tokenizer.backend_tokenizer.model).__name__ in ("BPE", "WordPiece")


def _pieces(tokenizer: Any, text: str) -> Iterator[NDArray[np.int64]]:
    """A cut disturbs the tokens near it. So pieces overlap, and are joined only where both have the same run of
    tokens at the same characters. Where they have none, the earlier piece is made longer."""
    start, stop, given = 0, PIECE_CHARACTERS, 0
    tokens = _tokens(tokenizer, text, start, stop)
    while stop < len(text):
        overlap = max(0, len(tokens) - _OVERLAP_TOKENS)
        joint = None
        if overlap > given:
            next_start = int(tokens[overlap, 1])
            following = _tokens(tokenizer, text, next_start, stop + PIECE_CHARACTERS)
            joint = _joint(tokens[overlap:], following)
        if joint is None:
            stop += stop - start
            tokens = _tokens(tokenizer, text, start, stop)
            continue
        yield tokens[given : overlap + joint[0]]
        start, stop, given, tokens = next_start, stop + PIECE_CHARACTERS, joint[1], following
    yield tokens[given:]


def _joint(earlier: NDArray[np.int64], later: NDArray[np.int64]) -> tuple[int, int] | None:
    """One token's index in each, in the middle of a run that they share."""
    first, half = (len(earlier) - _AGREEING_TOKENS) // 2, _AGREEING_TOKENS // 2
    run = earlier[first : first + _AGREEING_TOKENS]
    matches = [at for at in np.flatnonzero(later[:, 1] == run[0, 1]) if np.array_equal(later[at : at + len(run)], run)]
    return (first + half, int(matches[0]) + half) if len(matches) == 1 else None


def _tokens(tokenizer: Any, text: str, start: int, stop: int) -> NDArray[np.int64]:
    """A row for each token of that part of `text`: its id, its first character and its end."""
    found = _encode(tokenizer, text[start:stop], False, return_offsets_mapping=True)
    offsets = np.array(found.offset_mapping, np.int64).reshape(-1, 2) + start
    return np.column_stack([np.array(found.input_ids, np.int64), offsets])


def special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Those that the tokenizer puts before a text, and after it."""
    found = _encode(tokenizer, "a", True, return_special_tokens_mask=True)
    own = [index for index, is_added in enumerate(found.special_tokens_mask) if not is_added]
    return found.input_ids[: own[0]], found.input_ids[own[-1] + 1 :]


def _encode(tokenizer: Any, text: str | list[str], add_special_tokens: bool, **options: bool) -> Any:
    return tokenizer(text, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False, **options)
