"""Writing results as CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from longstraw.errors import printable
from longstraw.records.lines import read_lines
from longstraw.records.output import as_json, replacing, writing

# If the spreadsheet's separator is a semicolon or a tab, a cell also starts after one of those.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\n]))(?=[\s"]*[=+\-@])|^(?=\t)""")


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Write rows that may have different keys, and return the names of all columns."""
    columns: dict[str, None] = {}  # an ordered set
    for row in rows:
        columns |= dict.fromkeys(row)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, columns))
        for row in rows:
            writer.writerow(_cell(row.get(name)) for name in columns)
    return list(columns)


class GrowingCsv:
    """A CSV copy of a growing JSON Lines file. It is rewritten for the first row, and for any with a new column."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._path = source.with_suffix(".csv")
        self._columns: list[str] = []

    def add(self, row: Mapping[str, Any]) -> None:
        """Add a row, which must already have been appended to the JSON Lines file."""
        if not row.keys() <= set(self._columns):
            self.rewrite()
            return
        with writing(self._path.parent), self._path.open("a", encoding="utf-8", newline="") as file:
            csv.writer(file).writerow(_cell(as_json(row.get(name))) for name in self._columns)

    def rewrite(self) -> None:
        """Write the whole copy again from the JSON Lines file."""
        with replacing(self._path, durable=False) as partial:
            self._columns = write_csv(partial, list(read_lines(self._source)))


def _cell(value: Any) -> Any:
    """Put an apostrophe before any text that a spreadsheet would take as a formula."""
    return _FORMULA_START.sub("'", printable(value)) if isinstance(value, str) else value
