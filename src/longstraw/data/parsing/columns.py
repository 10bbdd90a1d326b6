"""Finding the columns that the layouts know among a record's own columns, however they are spelled."""

import re
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.tables.table import BadRow, Values
from longstraw.errors import brief

# For each part of a supplied response, the names that its column may have.
ROLLOUT_COLUMNS = {
    "responses": ("completion_ids", "responses", "completions"),
    "rewards": ("rewards",),
    "logprobs": ("logprobs", "rollout_log_probs"),
    "masks": ("response_mask", "completion_mask", "tool_mask", "env_mask"),
    "truncated": ("truncated",),
}
# The columns that may hold a list or a mapping.
STRUCTURED_COLUMNS = frozenset(
    "prompt answers outputs instructions conversations messages reward_model extra_info".split()
).union(*ROLLOUT_COLUMNS.values())
_KNOWN_COLUMNS = STRUCTURED_COLUMNS.union(
    "context context_file question answer input dataset evaluation answer_prefix task data_source text "
    "choice_a choice_b choice_c choice_d".split()
)
_MAPPABLE_COLUMNS = ("prompt", "context", "question", "answer")  # each has a setting such as `prompt_column`
_TEMPLATE_FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}")
_MOST_NAMES_SHOWN = 20


@lru_cache(maxsize=1024)
def plain_name(name: Any) -> str:
    """Normalize a column's name, so that " Answer-Prefix" becomes "answer_prefix"."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def mappings(config: LongStrawConfig) -> dict[str, str]:
    """Return the user's own name for each known column that the settings rename."""
    mapped = {}
    for known in _MAPPABLE_COLUMNS:
        if user_name := getattr(config, f"{known}_column"):
            mapped[known] = user_name
    return mapped


def known_columns(values: Values, mapped: Mapping[str, str]) -> Values:
    """Return the known columns that have a value, by their known names: `Answer` is returned as `answer`."""
    columns: Values = {}
    spellings: dict[str, str] = {}
    for key, value in values.items():
        name = plain_name(key)
        if name not in _KNOWN_COLUMNS or value is None:
            continue
        if key != name and values.get(name) is not None:  # the exact spelling wins
            continue
        if spellings.setdefault(name, key) != key:
            raise BadRow(f"both {spellings[name]!r} and {key!r} could be the {name}; rename one")
        columns[name] = value
    for known, user_name in mapped.items():
        value = look_up(values, user_name)
        if value is not None:
            columns[known] = value
        elif _key_like(values, user_name) is not None:  # another column must not stand in for an empty cell
            if known != "answer":
                raise BadRow(f"{brief(user_name)}, which is the {known}_column, is empty")
            columns.pop(known, None)
    return columns


def look_up(values: Any, name: str) -> Any:
    """Return the column `name`, in any letter case, or None. `a.b` is the field `b` of the column `a`."""
    if not isinstance(values, Mapping):
        return None
    key = name if name in values else _key_like(values, name)
    if key is not None:
        return values[key]
    outer, dot, inner = name.partition(".")
    if not dot:
        return None
    return look_up(look_up(values, outer), inner)


def has_column(values: Values, name: str) -> bool:
    """Return whether the record has the column `name`, in any letter case, even if it is empty."""
    return _key_like(values, name) is not None


def as_text(name: str, value: Any) -> str:
    """Return the value of the column `name` as a string. A number is written as it would be typed: 4.0 as "4"."""
    if isinstance(value, str):
        return value
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    if not is_number or value != value:  # only NaN differs from itself
        raise BadRow(f"'{name}' must be a string, not {brief(value)}")
    return f"{Decimal(str(value)):f}".removesuffix(".0")


def template_fields(template: str) -> list[str]:
    """Return the names of the columns that a `prompt_template` uses."""
    return [match[1] for match in _TEMPLATE_FIELD.finditer(template) if match[1]]


def fill_template(template: str, values: Values) -> str:
    """Fill in a `prompt_template`. Only `{column}` and doubled braces are special, and only in the template itself."""

    def replacement(match: re.Match[str]) -> str:
        name = match[1]
        if not name:  # a doubled brace stands for one
            return match[0][0]
        value = look_up(values, name)
        if value is None:
            raise BadRow(f"prompt_template needs {brief(name)}. The columns are {names_of(values)}")
        return as_text(name, value)

    return _TEMPLATE_FIELD.sub(replacement, template)


def names_of(values: Values) -> str:
    """List the columns that have a value, for a message."""
    names = [brief(name, 30) for name, value in values.items() if value is not None]
    return ", ".join(names[:_MOST_NAMES_SHOWN]) or "none"


def _key_like(values: Mapping[Any, Any], name: str) -> Any:
    """Return the first key that normalizes to the same as `name`, or None."""
    wanted = plain_name(name)
    for key in values:
        if plain_name(key) == wanted:
            return key
    return None
