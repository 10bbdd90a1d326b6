"""Parsing and formatting of sizes in bytes, lengths of time and tables of figures."""

import re
from fractions import Fraction

KIB, MIB, GIB = 2**10, 2**20, 2**30

# The groups are the number, the prefix, its i, its b, and a b that has no prefix.
_SIZE = re.compile(
    r"\s*((?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?)(b?)|(b))?\s*", re.IGNORECASE | re.ASCII
)

MINUTE, HOUR, DAY, YEAR = 60.0, 3600.0, 86400.0, 365.25 * 86400.0
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), MINUTE),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), HOUR),
    **dict.fromkeys(("d", "day", "days"), DAY),
    **dict.fromkeys(("w", "week", "weeks"), 7 * DAY),
    **dict.fromkeys(("y", "yr", "yrs", "year", "years"), YEAR),
}
_TIME_PART = r"(\d{1,12}(?:\.\d{0,12})?|\.\d{1,12})\s*([a-z]+)\s*"
_TIME = re.compile(f"(?:{_TIME_PART}){{1,6}}", re.ASCII)
_PREFIX_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(text: str) -> int:
    """Parse a size into bytes. `2GB` counts in thousands, and `2GiB` in 1,024s, as `2G` does in Slurm and Docker."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError("it should be a size such as 2GiB, 500MiB or 80GB")
    number, prefix, binary, suffix, plain_bytes = match.groups()
    unit = 1
    if prefix:
        base = 1000 if suffix and not binary else 1024
        unit = base ** _PREFIX_POWERS[prefix.lower()]
    count = int(Fraction(number) * unit)
    if not (prefix or plain_bytes) and 0 < count < MIB:
        raise ValueError(f"it needs a unit, as in {number}GiB")
    if count < 1:
        raise ValueError("it should be above 0")
    return count


def size(count: float) -> str:
    """Format a number of bytes for people to read, as in `1.50 GiB`."""
    if not count:
        return "0"
    if count < MIB:
        return f"{count / KIB:,.0f} KiB"
    if count >= GIB:
        return f"{count / GIB:,.2f} GiB"
    return f"{count / MIB:,.1f} MiB"


def size_setting(count: int) -> str:
    """Format a number of bytes as a value for `memory_budget`, rounded up to 10 MiB or to a tenth of a GiB."""
    if count < 4 * GIB:
        tens_of_mib = -(-count // (10 * MIB))
        return f"{tens_of_mib * 10}MiB"
    tenths_of_gib = -(-count * 10 // GIB)
    return f"{tenths_of_gib / 10:.1f}GiB"


def parse_duration(text: str) -> float:
    """Parse a length of time such as `90s`, `3.1h` or `1h 30min` into seconds. Only 0 needs no unit."""
    text = text.strip().lower()
    if text == "0":
        return 0
    parts = re.findall(_TIME_PART, text, re.ASCII) if _TIME.fullmatch(text) else []
    if not parts or any(unit not in _SECONDS_PER_UNIT for _, unit in parts):
        raise ValueError("it should be a time with its unit, such as 45s, 3m, 3.1h, 54d or 5.8y")
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)


def duration(seconds: float) -> str:
    """Format a length of time in the unit that suits it, as in `3.10 h`."""
    if seconds >= YEAR:
        return f"{seconds / YEAR:,.1f} years"
    if seconds >= 5 * DAY:
        return f"{seconds / DAY:,.1f} days"
    if seconds >= HOUR / 2:
        return f"{seconds / HOUR:,.2f} h"
    if seconds >= 90:
        return f"{seconds / MINUTE:,.1f} min"
    return f"{seconds:.1f} s"


def table(rows: list[list[str]]) -> list[str]:
    """Format `rows` as lines of text, with the first column aligned left and the others right."""
    label_width, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for label, *cells in rows:
        aligned = [label.ljust(label_width), *map(str.rjust, cells, widths)]
        lines.append("  ".join(aligned).rstrip())
    return lines
