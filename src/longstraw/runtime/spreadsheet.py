"""Writing results for a spreadsheet."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from longstraw.errors import printable

# Where the separator is set to a semicolon or a tab, a cell starts after one of those too.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\n]))(?=[\s"]*[=+\-@])|^(?=\t)""")


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([map(_cell, columns), *([_cell(row.get(name)) for name in columns] for row in rows)])


def _cell(value: Any) -> Any:
    """A spreadsheet takes text that starts with one of these signs as a formula, unless an apostrophe comes first."""
    return _FORMULA_START.sub("'", printable(value)) if isinstance(value, str) else value
