"""Finding the columns that layouts know among a record's own, whatever they are called."""

import re
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.tables.table import BadRow, Values
from longstraw.errors import brief

ROLLOUT_COLUMNS = {
    "responses": ("completion_ids", "responses", "completions"),
    "rewards": ("rewards",),
    "logprobs": ("logprobs", "rollout_log_probs"),
    "masks": ("response_mask", "completion_mask", "tool_mask", "env_mask"),
    "truncated": ("truncated",),
}
STRUCTURED_COLUMNS = frozenset(
    "prompt answers outputs instructions conversations messages reward_model extra_info".split()
).union(*ROLLOUT_COLUMNS.values())
_KNOWN_COLUMNS = STRUCTURED_COLUMNS.union(
    "context context_file question answer input dataset evaluation answer_prefix task data_source text "
    "choice_a choice_b choice_c choice_d".split()
)
_MAPPED = ("prompt", "context", "question", "answer")
_FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}")


@lru_cache(maxsize=1024)
def plain_name(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def mappings(config: LongStrawConfig) -> dict[str, str]:
    """The user's own name for each known column that has one."""
    return {known: own for known in _MAPPED if (own := getattr(config, f"{known}_column"))}


def known_columns(values: Values, mapped: Mapping[str, str]) -> Values:
    """Those with a value, by their known names: `Answer` is found as `answer`."""
    found: Values = {}
    spelled: dict[str, str] = {}
    for key, value in values.items():
        name = plain_name(key)
        if name in _KNOWN_COLUMNS and value is not None and (key == name or values.get(name) is None):
            if spelled.setdefault(name, key) != key:
                raise BadRow(f"both {spelled[name]!r} and {key!r} could be the {name}; rename one")
            found[name] = value
    for known, own in mapped.items():
        if (value := look_up(values, own)) is not None:
            found[known] = value
        elif _key_like(values, own) is not None:  # another column must not stand in for an empty cell
            if known != "answer":
                raise BadRow(f"{brief(own)}, which is the {known}_column, is empty")
            found.pop(known, None)
    return found


def look_up(values: Any, name: str) -> Any:
    """In any letter case. `a.b` is the field b of the column a. None if there is none."""
    if not isinstance(values, Mapping):
        return None
    if (key := name if name in values else _key_like(values, name)) is not None:
        return values[key]
    outer, dot, inner = name.partition(".")
    return look_up(look_up(values, outer), inner) if dot else None


def as_text(name: str, value: Any) -> str:
    """A number reads as it would be typed."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal) or value != value:
        raise BadRow(f"'{name}' must be a string, not {brief(value)}")
    return f"{Decimal(str(value)):f}".removesuffix(".0")


def template_fields(template: str) -> list[str]:
    return [match[1] for match in _FIELD.finditer(template) if match[1]]


def fill(template: str, values: Values) -> str:
    """Only `{column}` and doubled braces mean anything. What a column holds is never looked at again."""

    def replacement(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0][0]
        if (value := look_up(values, match[1])) is None:
            raise BadRow(f"prompt_template needs {brief(match[1])}. The columns are {names_of(values)}")
        return as_text(match[1], value)

    return _FIELD.sub(replacement, template)


def names_of(values: Values) -> str:
    return ", ".join([brief(name, 30) for name, value in values.items() if value is not None][:20]) or "none"


def _key_like(values: Mapping[Any, Any], name: str) -> Any:
    return next((key for key in values if plain_name(key) == plain_name(name)), None)
