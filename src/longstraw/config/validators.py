"""Functions that pydantic calls to normalize or check the value of one setting.

A normalizer passes on a value that it does not recognize, so that the setting's type refuses it. A check raises a
`ValueError` whose text completes the message "NAME cannot be VALUE: ...".
"""

import os
import re
from datetime import date
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from longstraw.config.units import parse_duration, parse_size
from longstraw.errors import brief


def lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def lower_or_none(value: Any) -> Any:
    """Return text in lower case, or None for the word none."""
    lowered = lower_case(value)
    return None if lowered == "none" else lowered


def none_if_auto(value: Any) -> Any:
    return None if lower_case(value) == "auto" else value


def as_list(value: Any) -> Any:
    """Wrap a single value in a list."""
    if isinstance(value, str | int | float | os.PathLike):
        return [value]
    return value


def one_or_list(value: Any) -> Any:
    """Unwrap a list of one value."""
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def as_url(value: str) -> str:
    """Check a server's address, which is stored in the run's folder and so may hold no key."""
    parts = urlsplit(value.strip())
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("it should have no login and no query. Put a key in the environment")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it should be written as http://host:8000")
    return parts.geturl().rstrip("/")


def path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def number_as_text(value: Any) -> Any:
    """Turn a name that YAML has read as a number or a date back into text."""
    if isinstance(value, int | float | date) and not isinstance(value, bool):
        return str(value)
    return value


def as_size_text(value: Any) -> str | None:
    """Check a size such as 2GiB and return it as text, or return None for auto."""
    if none_if_auto(value) is None:
        return None
    parse_size(str(value))
    return str(value)


def as_duration_text(value: Any) -> str:
    """Check a length of time such as 15m and return it as text."""
    if not parse_duration(str(value)):
        raise ValueError("it should be above 0")
    return str(value)


def as_interval_text(value: Any) -> str:
    """Check a length of time, 0 or auto, and return it as text."""
    text = str(value).strip().lower()
    if text != "auto":
        parse_duration(text)
    return text


def as_date_text(value: Any) -> str:
    """Check a date and return it as text. YAML reads one that is not quoted as a `date`."""
    try:
        return date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError("it should be a date, written as 2026-03-31") from None


def as_tracker_names(value: Any) -> Any:
    """Return the trackers' names in lower case and without repeats, or None if there is no name but none."""
    given = as_list(value)
    if not isinstance(given, list | tuple):
        return given
    names = dict.fromkeys(str(name).lower() for name in given)
    names.pop("none", None)
    return list(names) or None


def check_not_boolean(value: Any) -> Any:
    """Refuse true and false, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def check_whole_or_share(value: float | str) -> float | str:
    """Refuse a number of steps such as 1.5, which is neither whole nor a share of the run."""
    if not isinstance(value, str) and value > 1 and value % 1:
        raise ValueError("it should be a whole number of steps, or a share under 1")
    return value


def check_paths(value: str | list[str] | None) -> str | list[str] | None:
    """Refuse a path that cannot even be looked up, such as one that is too long. It need not exist."""
    for text in as_list(value) or ():
        try:
            Path(text).expanduser().exists()
        except RuntimeError:
            raise ValueError("no such user has a home folder; for your own, write ~/") from None
        except OSError as error:
            raise ValueError(str(error.strerror).lower()) from None
    return value


def check_pattern(value: str | None) -> str | None:
    """Refuse text that is not a regular expression."""
    try:
        re.compile(value or "")
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    return value


def check_keyword_names(value: dict[str, Any] | None) -> dict[str, Any] | None:
    """Refuse a key that is not an identifier. YAML reads `{a:1}` as the one key `a:1`."""
    for key in value or ():
        if not key.isidentifier():
            raise ValueError(f"{brief(key)} is not a name; in YAML a space must follow the colon")
    return value
