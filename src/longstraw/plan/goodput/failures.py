"""A report of a cluster's failures: a table with a row for each one, or for each cause with its count."""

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


def read_failures(path: Path) -> Counter[str]:
    """By cause."""
    if not os.access(path, os.R_OK) or not path.is_file():
        raise UserError(f"The failure report {path} is not a file that can be read.")
    found, total = Counter[str](), None
    try:
        for cause, count in _rows(path):
            if plain_name(cause.rstrip(":")) in _TOTALS:
                total = count
            else:
                found[cause] += count
    except NoHeader:
        raise UserError(f"{path} has no header with a column 'cause' or 'count'.") from None
    if total not in (None, found.total()):
        raise UserError(f"{path} gives a total of {total:,} failures, but its other rows add up to {found.total():,}.")
    if not found.total():
        raise UserError(f"{path} lists no failure, so it gives no time between them. Give --mtbf.")
    return found


def _rows(path: Path) -> Iterator[tuple[str, int]]:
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
    cause = next((str(named[name]).strip() for name in _CAUSES if named.get(name)), "")
    count = next((named[name] for name in _COUNTS if name in named), 1)
    text = re.sub(r",00?$|,(?=\d{3}\b)", "", str(count).strip())
    if not re.fullmatch(r"\d{1,9}(\.0{0,2})?|\d(\.\d{1,9})?[eE]\+?0?\d", text, re.ASCII) or float(text) % 1 > 1e-6:
        raise BadRow("it has no count" if count is None else f"its count should be a whole number, not {brief(count)}")
    return cause or "unknown", round(float(text))
