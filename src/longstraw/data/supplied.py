"""Responses that a row brings with it, because another system sampled them.

The names of the dataclass fields here go into the row digests that a run stores. Renaming one stops runs from resuming.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from longstraw.data.parsing.columns import ROLLOUT_COLUMNS
from longstraw.data.tables.table import BadRow, Values
from longstraw.errors import brief


@dataclass(frozen=True)
class SuppliedResponse:
    """One supplied response, as text or as token ids."""

    response: str | list[int]
    reward: float | None
    logprobs: list[float] | None  # the sampler's, one for each token
    mask: list[int] | None  # one for each token: 0 where the model did not write it
    truncated: bool

    def tokenized(self, encode: Callable[[str], list[int]], end_token: int | None) -> "SuppliedResponse":
        """Return this response as token ids.

        Text gets the end token, unless it was truncated, or its log-probabilities or its mask have no entry for one.
        """
        lengths = {len(values) for values in (self.logprobs, self.mask) if values is not None}
        ids = self.response
        if isinstance(ids, str):
            ids = encode(ids)
            is_whole = self.truncated or ids[-1:] == [end_token] or len(ids) in lengths
            if end_token is not None and not is_whole:
                ids = [*ids, end_token]
        if not ids:
            raise BadRow("a response has no tokens")
        if wrong := lengths - {len(ids)}:
            raise BadRow(f"a response has {len(ids)} tokens, but its log-probabilities or its mask have {min(wrong)}")
        return replace(self, response=ids)


@dataclass(frozen=True)
class SuppliedResponses:
    """The group of responses that one row brings."""

    each: list[SuppliedResponse]
    are_scored: bool  # the row brings their rewards too


def find_supplied(columns: Values) -> SuppliedResponses | None:
    """Validate and return the responses in a record's known columns, or None if it has none."""
    name = _column_name(columns, "responses")
    if name is None:
        return None
    if not isinstance(columns[name], list) or len(columns[name]) < 2:
        raise BadRow(
            f"'{name}' must be a list of at least 2 responses, not {brief(columns[name])}. If it does not "
            "hold responses to train on, rename it"
        )
    count = len(columns[name])

    def entries(column: str | None, is_valid: Callable[[Any], bool], form: str) -> list[Any]:
        """Return a column's entry for each response, or None for each if the record has no such column."""
        if column is None:
            return [None] * count
        values = columns[column]
        if not isinstance(values, list) or len(values) != count:
            raise BadRow(f"'{column}' must be a list with an entry for each of the {count} responses")
        for value in values:
            if not is_valid(value):
                raise BadRow(f"each entry of '{column}' must be {form}, not {brief(value)}")
        return values

    mask_names = [column for column in ROLLOUT_COLUMNS["masks"] if column in columns]
    mask_columns = [entries(column, _is_mask, "a list of 0 and 1") for column in mask_names]
    responses = entries(name, _is_response, "text or a list of token ids")
    rewards_name = _column_name(columns, "rewards")
    rewards = entries(rewards_name, _is_reward, "a finite number or null")
    logprobs = entries(_column_name(columns, "logprobs"), _are_logprobs, "a list of log-probabilities, none above 0")
    masks = [_combine_masks(mask_columns, index) for index in range(count)]
    truncated = entries(_column_name(columns, "truncated"), _is_bit, "true or false")
    each = [SuppliedResponse(responses[i], rewards[i], logprobs[i], masks[i], bool(truncated[i])) for i in range(count)]
    return SuppliedResponses(each, are_scored=rewards_name is not None)


def _column_name(columns: Values, part: str) -> str | None:
    """Return the first of the names for this part of a response that the record has."""
    for name in ROLLOUT_COLUMNS[part]:
        if name in columns:
            return name
    return None


def _combine_masks(mask_columns: list[list[list[int]]], index: int) -> list[int] | None:
    """Return one mask for response `index`, in which a token counts if every mask has 1.

    TRL has one mask for padding and another for a tool's output.
    """
    masks = [column[index] for column in mask_columns]
    if not masks:
        return None
    if len(set(map(len, masks))) > 1:
        raise BadRow("the masks of a response differ in length")
    return [int(all(bits)) for bits in zip(*masks, strict=True)]


def _is_response(value: Any) -> bool:
    return isinstance(value, str) or _is_list_of(value, _is_token_id)


def _is_reward(value: Any) -> bool:
    return value is None or _is_finite(value)


def _is_mask(values: Any) -> bool:
    return _is_list_of(values, _is_bit)


def _are_logprobs(values: Any) -> bool:
    return _is_list_of(values, _is_logprob)


def _is_list_of(values: Any, is_valid: Callable[[Any], bool]) -> bool:
    return isinstance(values, list) and all(map(is_valid, values))


def _is_bit(value: Any) -> bool:
    return value in (0, 1)


def _is_token_id(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def _is_logprob(value: Any) -> bool:
    return _is_finite(value) and value <= 1e-3  # a sampler in 16 bits may round just past 0
