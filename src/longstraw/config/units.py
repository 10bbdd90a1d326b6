"""Sizes in bytes, lengths of time and tables of figures, as people write and read them."""

import re
from fractions import Fraction

KIB, MIB, GIB = 2**10, 2**20, 2**30

_SIZE = re.compile(
    r"\s*((?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?)(b?)|(b))?\s*", re.IGNORECASE | re.ASCII
)

MINUTE, HOUR, DAY, YEAR = 60.0, 3600.0, 86400.0, 365.25 * 86400.0
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), MINUTE),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), HOUR),
    **dict.fromkeys(("d", "day", "days"), DAY),
    **dict.fromkeys(("w", "week", "weeks"), 7 * DAY),
    **dict.fromkeys(("y", "yr", "yrs", "year", "years"), YEAR),
}
_TIME_PART = r"(\d{1,12}(?:\.\d{0,12})?|\.\d{1,12})\s*([a-z]+)\s*"


def parse_size(text: str) -> int:
    """`2GB` counts in thousands. `2GiB` counts in 1,024s, and so does `2G`, as in Slurm and Docker."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError("it should be a size such as 2GiB, 500MiB or 80GB")
    number, prefix, binary, suffix, plain_bytes = match.groups()
    base = 1000 if suffix and not binary else 1024
    count = int(Fraction(number) * base ** (" kmgt".index(prefix.lower()) if prefix else 0))
    if not (prefix or plain_bytes) and 0 < count < MIB:
        raise ValueError(f"it needs a unit, as in {number}GiB")
    if count < 1:
        raise ValueError("it should be above 0")
    return count


def size(count: float) -> str:
    if count < MIB:
        return f"{count / KIB:,.0f} KiB" if count else "0"
    return f"{count / GIB:,.2f} GiB" if count >= GIB else f"{count / MIB:,.1f} MiB"


def size_setting(count: int) -> str:
    """A setting's text for at least `count` bytes."""
    return f"{-(-count // (10 * MIB)) * 10}MiB" if count < 4 * GIB else f"{-(-count * 10 // GIB) / 10:.1f}GiB"


def parse_duration(text: str) -> float:
    """In seconds, from `90s`, `3.1h` or `1h 30min`."""
    text = text.strip().lower()
    parts = re.findall(_TIME_PART, text, re.ASCII) if re.fullmatch(f"(?:{_TIME_PART}){{1,6}}", text, re.ASCII) else []
    if text != "0" and not (parts and all(unit in _SECONDS for _, unit in parts)):
        raise ValueError("it should be a time with its unit, such as 45s, 3m, 3.1h, 54d or 5.8y")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def duration(seconds: float) -> str:
    for least, unit, name in (
        (YEAR, YEAR, "years"),
        (5 * DAY, DAY, "days"),
        (HOUR / 2, HOUR, "h"),
        (90, MINUTE, "min"),
    ):
        if seconds >= least:
            return f"{seconds / unit:,.{2 if unit == HOUR else 1}f} {name}"
    return f"{seconds:.1f} s"


def table(rows: list[list[str]]) -> list[str]:
    """Lines in which the first column is set left and the others right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]
