"""Sizes in bytes and tables of figures, as people write and read them."""

import re
from fractions import Fraction

KIB, MIB, GIB = 2**10, 2**20, 2**30

_SIZE = re.compile(
    r"\s*((?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?)(b?)|(b))?\s*", re.IGNORECASE | re.ASCII
)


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


def table(rows: list[list[str]]) -> list[str]:
    """Lines in which the first column is set left and the others right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]
