"""The error for names that are not settings. It names them all, each with what to write instead."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from longstraw.config.other_trainers import RENAMED, VERL_SECTIONS, advice_on, counterpart_of
from longstraw.config.table import SettingsTable
from longstraw.errors import MISSPELLING_CUTOFF, UserError, brief

_WHERE_TO_LOOK = "`longstraw train --help` lists all settings."
_MOST_PARTS = 8  # of a dotted name
_ONE_LETTER_CUTOFF = 0.95


def require_known_settings(settings: Mapping[str, Any], other_flags: Collection[str] = ()) -> None:
    """Raise a `UserError` unless every key is a setting. A key may also be a misspelling of one of `other_flags`."""
    names_by_advice = defaultdict(list)
    for key, value in settings.items():
        if key not in SettingsTable.model_fields:
            for name in _dotted_names(key, value):
                names_by_advice[_advice(name, other_flags)].append(brief(name))
    if not names_by_advice:
        return
    lines = [f"{', '.join(names)}. {advice}".rstrip() for advice, names in names_by_advice.items()]
    if sum(map(len, names_by_advice.values())) == 1:
        raise UserError(f"Unknown setting {lines[0]} {_WHERE_TO_LOOK}")
    raise UserError("\n  ".join(["Unknown settings:", *lines]) + f"\n{_WHERE_TO_LOOK}")


def _dotted_names(key: str, value: Any) -> Iterator[str]:
    """Yield the key, or the dotted name of each value under it if it is a section of verl's nested settings."""
    parts = key.split(".")
    if parts[0] in VERL_SECTIONS and isinstance(value, Mapping) and value and len(parts) < _MOST_PARTS:
        for inner_key, inner_value in value.items():
            yield from _dotted_names(f"{key}.{inner_key}", inner_value)
    else:
        yield key


def _advice(name: str, other_flags: Collection[str]) -> str:
    """Return what to do about an unknown name, or "" if nothing is known of it."""
    name = name.lower()
    advice = advice_on(name)
    # A wildcard in the table of advice also matches some misspellings, such as `logging_step`.
    cutoff = _ONE_LETTER_CUTOFF if advice else MISSPELLING_CUTOFF
    if meant := counterpart_of(name) or _misspelt(name, other_flags, cutoff):
        return f"Did you mean '{meant}'?"
    return advice


def _misspelt(name: str, other_flags: Collection[str], cutoff: float) -> str | None:
    """Return the setting or flag that `name` is nearly spelled as, under our name for it or another trainer's."""
    meanings = {known: known for known in (*SettingsTable.model_fields, *other_flags)}
    for setting, other_names in RENAMED.items():
        meanings |= dict.fromkeys(other_names.split(), setting)
    nearest = get_close_matches(name, meanings, n=1, cutoff=cutoff)
    return meanings[nearest[0]] if nearest else None
