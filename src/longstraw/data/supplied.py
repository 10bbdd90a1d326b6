"""Responses that a row brings with it, because another system sampled them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from longstraw.data.parsing.columns import ROLLOUT_COLUMNS
from longstraw.data.tables.table import BadRow, Values
from longstraw.errors import brief


@dataclass(frozen=True)
class SuppliedResponse:
    response: str | list[int]
    reward: float | None
    logprobs: list[float] | None  # the sampler's, one a token, as is the next
    mask: list[int] | None  # 0 at a token that the model did not write
    truncated: bool

    def tokenized(self, encode: Callable[[str], list[int]], end_token: int | None) -> "SuppliedResponse":
        """Text gets the end token, unless it was truncated or its values for each token leave no place for one."""
        counts = {len(values) for values in (self.logprobs, self.mask) if values is not None}
        ids = self.response
        if isinstance(ids, str):
            ids = encode(ids)
            if not (end_token is None or self.truncated or ids[-1:] == [end_token] or len(ids) in counts):
                ids = [*ids, end_token]
        if not ids:
            raise BadRow("a response has no tokens")
        if wrong := counts - {len(ids)}:
            raise BadRow(f"a response has {len(ids)} tokens, but its log-probabilities or its mask have {min(wrong)}")
        return replace(self, response=ids)


@dataclass(frozen=True)
class SuppliedResponses:
    each: list[SuppliedResponse]
    are_scored: bool


def find_supplied(columns: Values) -> SuppliedResponses | None:
    names = {part: next((name for name in names if name in columns), None) for part, names in ROLLOUT_COLUMNS.items()}
    if names["responses"] is None:
        return None
    responses = columns[names["responses"]]
    if not isinstance(responses, list) or len(responses) < 2:
        raise BadRow(
            f"'{names['responses']}' must be a list of at least 2 responses, not {brief(responses)}. If it does not "
            "hold responses to train on, rename it"
        )

    def column(name: str | None, is_valid: Callable[[Any], bool], form: str) -> list[Any]:
        if name is None:
            return [None] * len(responses)
        if not isinstance(values := columns[name], list) or len(values) != len(responses):
            raise BadRow(f"'{name}' must be a list with an entry for each of the {len(responses)} responses")
        for value in values:
            if not is_valid(value):
                raise BadRow(f"each entry of '{name}' must be {form}, not {brief(value)}")
        return values

    masks = [column(name, _is_mask, "a list of 0 and 1") for name in ROLLOUT_COLUMNS["masks"] if name in columns]
    parts = (
        column(
            names["responses"], lambda one: isinstance(one, str) or _all(one, _is_id), "text or a list of token ids"
        ),
        column(names["rewards"], lambda one: one is None or _is_finite(one), "a finite number or null"),
        column(names["logprobs"], lambda one: _all(one, _is_logprob), "a list of log-probabilities, none above 0"),
        [_joined([mask[index] for mask in masks]) for index in range(len(responses))],
        map(bool, column(names["truncated"], lambda one: one in (0, 1), "true or false")),
    )
    return SuppliedResponses(
        [SuppliedResponse(*values) for values in zip(*parts, strict=True)], are_scored=names["rewards"] is not None
    )


def _joined(masks: list[list[int]]) -> list[int] | None:
    """TRL has one mask for padding and another for a tool's output. A token counts if none leaves it out."""
    if len(set(map(len, masks))) > 1:
        raise BadRow("the masks of a response differ in length")
    return [int(all(bits)) for bits in zip(*masks, strict=True)] if masks else None


def _is_mask(values: Any) -> bool:
    return _all(values, lambda bit: bit in (0, 1))


def _all(values: Any, is_valid: Callable[[Any], bool]) -> bool:
    return isinstance(values, list) and all(map(is_valid, values))


def _is_id(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def _is_logprob(value: Any) -> bool:
    return _is_finite(value) and value <= 1e-3  # a sampler in 16 bits may round just past 0
