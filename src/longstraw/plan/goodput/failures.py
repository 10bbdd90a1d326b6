"""The reader of failure reports: tables with a row for each failure, or for each cause with its count."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from longstraw.data.parsing.columns import plain_name
from longstraw.data.tables.delimited import NoHeader
from longstraw.data.tables.find import find_tables
from longstraw.data.tables.table import BadRow, Values
from longstraw.errors import UserError, brief

_CAUSES = ("cause", "component", "reason", "category")
_COUNTS = ("count", "failures", "interruption_count", "interruptions")
_TOTALS = ("total", "totals", "sum", "all", "grand_total")

_COUNT_COMMAS = re.compile(r",00?$|,(?=\d{3}\b)")  # a decimal comma before zeros, or a thousands separator
_COUNT = re.compile(r"\d{1,9}(\.0{0,2})?|\d(\.\d{1,9})?[eE]\+?0?\d", re.ASCII)  # such as 12, 12.0 or 1.2e1


def read_failures(path: Path) -> Counter[str]:
    """Return the number of failures by cause. A row that gives a total is checked against the others."""
    if not os.access(path, os.R_OK) or not path.is_file():
        raise UserError(f"The failure report {path} is not a file that can be read.")
    failures: Counter[str] = Counter()
    stated_total = None
    try:
        for cause, count in _rows(path):
            if plain_name(cause.rstrip(":")) in _TOTALS:
                stated_total = count
            else:
                failures[cause] += count
    except NoHeader:
        raise UserError(f"{path} has no header with a column 'cause' or 'count'.") from None
    total = failures.total()
    if stated_total not in (None, total):
        raise UserError(f"{path} gives a total of {stated_total:,} failures, but its other rows add up to {total:,}.")
    if not total:
        raise UserError(f"{path} lists no failure, so it gives no time between them. Give --mtbf.")
    return failures


def _rows(path: Path) -> Iterator[tuple[str, int]]:
    """Yield the cause and the count of each row."""
    for table in find_tables(str(path), "failure_report", _is_row, {}).tables:
        for place, values, _ in table.scan():
            try:
                yield _parse(values)
            except BadRow as error:
                raise UserError(f"{table.name}, {table.unit} {place.number}: {error}.") from None


def _is_row(columns: Collection[str]) -> bool:
    return any(plain_name(column) in (*_CAUSES, *_COUNTS) for column in columns)


def _parse(values: Values | BadRow) -> tuple[str, int]:
    if isinstance(values, BadRow):
        raise values
    if not _is_row(values):
        raise BadRow(f"it needs a column 'cause' or 'count', and has {brief(list(values))}")
    named = {plain_name(name): value for name, value in values.items()}
    return _cause(named), _count(named)


def _cause(named: Values) -> str:
    for name in _CAUSES:
        if named.get(name):
            return str(named[name]).strip() or "unknown"
    return "unknown"


def _count(named: Values) -> int:
    """Return the row's count as a spreadsheet may have written it. A row with no such column is one failure."""
    count = next((named[name] for name in _COUNTS if name in named), 1)
    if count is None:
        raise BadRow("it has no count")
    text = _COUNT_COMMAS.sub("", str(count).strip())
    if not _COUNT.fullmatch(text) or float(text) % 1 > 1e-6:
        raise BadRow(f"its count should be a whole number, not {brief(count)}")
    return round(float(text))
