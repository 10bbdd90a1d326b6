"""Writing results for a spreadsheet."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from longstraw.errors import printable
from longstraw.records.lines import read_lines
from longstraw.records.output import as_json, replacing, writing

# Where the separator is set to a semicolon or a tab, a cell starts after one of those too.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\n]))(?=[\s"]*[=+\-@])|^(?=\t)""")


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the columns."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([map(_cell, columns), *([_cell(row.get(name)) for name in columns] for row in rows)])
    return columns


class GrowingCsv:
    """A copy of a JSON Lines file. It is written anew at first, and whenever a row brings a new column."""

    def __init__(self, source: Path) -> None:
        self._source, self._path = source, source.with_suffix(".csv")
        self._columns: list[str] = []

    def add(self, row: Mapping[str, Any]) -> None:
        """After it was added to the source."""
        if not row.keys() <= set(self._columns):
            self.rewrite()
            return
        with writing(self._path.parent), self._path.open("a", encoding="utf-8", newline="") as file:
            csv.writer(file).writerow(_cell(as_json(row.get(name))) for name in self._columns)

    def rewrite(self) -> None:
        with replacing(self._path, durable=False) as partial:
            self._columns = write_csv(partial, list(read_lines(self._source)))


def _cell(value: Any) -> Any:
    """A spreadsheet takes text that starts with one of these signs as a formula, unless an apostrophe comes first."""
    return _FORMULA_START.sub("'", printable(value)) if isinstance(value, str) else value
