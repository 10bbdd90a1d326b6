"""Scanning a supervised data set's records, each of which must have the columns of one of the objective's layouts."""

from array import array
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from longstraw.config.settings import LongStrawConfig
from longstraw.data.parsing.columns import look_up, names_of, plain_name
from longstraw.data.rows import BadRows
from longstraw.data.tables.delimited import NoHeader
from longstraw.data.tables.document import Document
from longstraw.data.tables.find import find_tables
from longstraw.data.tables.limit import RowLimit
from longstraw.data.tables.table import BadRow, Locator, Record, Table, Values, source_of
from longstraw.errors import UserError

Converted = TypeVar("Converted")
ReportFraction = Callable[[float], None]  # called with the fraction of the data that has been read

RECORD = "record"
_ENTRY_SIZE = 1 + len(Locator._fields)  # a record's entry is the number of its table, and its locator


class UnsuitedRows(UserError):
    """The first row has none of the objective's layouts, so the data is probably for another objective."""


@dataclass(frozen=True)
class Schema:
    """The columns that an objective needs."""

    layouts: tuple[tuple[str, ...], ...]  # the columns of each. The first that fits is used.
    aliases: Mapping[str, tuple[str, ...]]  # other names that a column may have
    takes_text: bool = False  # whether a plain text file counts as one record

    def __str__(self) -> str:
        described = [" and ".join(map(repr, layout)) for layout in self.layouts]
        return ", or ".join(described)


class Records:
    """The records of one data set. `scan` passes over them, and `load` reads again one that it kept."""

    def __init__(self, data: Any, setting: str, config: LongStrawConfig, schema: Schema) -> None:
        self._setting = setting
        self._objective_name = config.objective  # for messages
        self._schema = schema
        self.mapped: dict[str, str] = {}  # the user's own name for each column that the settings rename
        self._accepted_names: dict[str, tuple[str, ...]] = {}
        for layout in schema.layouts:
            for column in layout:
                if user_name := getattr(config, f"{column}_column", None):
                    self.mapped[column] = user_name
                    self._accepted_names[column] = (user_name,)
                else:
                    self._accepted_names[column] = (column, *schema.aliases.get(column, ()))
        self.table_set = find_tables(data, setting, self._is_row, self.mapped, schema.takes_text, RowLimit.of(config))
        self.location = self.table_set.location
        self.bad = BadRows(config.bad_rows == "skip")
        self.layouts: dict[str, None] = {}  # those seen so far, as an ordered set
        self._entries = array("q")  # the table's number and the locator of each record that was kept

    def scan(
        self, convert: Callable[[Values, Path | None], Converted], progress: ReportFraction
    ) -> Iterator[Converted]:
        """Yield each record as `convert` returns it.

        `convert` gets the layout's columns by their known names, and the folder against which file names in them are
        resolved. It may raise `BadRow`.
        """
        self.bad = BadRows(self.bad.skips)
        self._entries = array("q")
        tables = self.table_set.tables
        for number, table in enumerate(tables):
            for locator, values, fraction_done in self._scan_table(table):
                try:
                    if isinstance(values, BadRow):
                        raise values
                    result = convert(self._layout_columns(table, locator, values), self.table_set.folder_of(table))
                except BadRow as error:
                    self.bad.add(source_of(table, locator), error)
                else:
                    self._entries.extend((number, *locator))
                    yield result
                progress((number + fraction_done) / len(tables))
        if not self._entries:
            raise self.bad.no_rows_error(self._setting, self.location)

    def load(self, index: int, convert: Callable[[Values, Path | None], Converted]) -> Converted:
        """Read and convert again the record that `scan` yielded as number `index`."""
        table, locator = self._locate(index)
        try:
            columns = self._layout_columns(table, locator, table.load(locator))
            return convert(columns, self.table_set.folder_of(table))
        except BadRow as error:
            raise UserError(f"{self.source(index)}: {error}.") from None

    def source(self, index: int) -> str:
        """Name the file and the line of a record that was kept, for a message."""
        return source_of(*self._locate(index))

    def _locate(self, index: int) -> tuple[Table, Locator]:
        table_number, *fields = self._entries[index * _ENTRY_SIZE : (index + 1) * _ENTRY_SIZE]
        return self.table_set.tables[table_number], Locator(*fields)

    def _scan_table(self, table: Table) -> Iterator[Record]:
        try:
            yield from self.table_set.scan(table)
        except NoHeader as error:
            raise UnsuitedRows(
                f"{table.name} has no header with the columns that {self._objective_name} needs: {self._schema}. "
                f"Its first line is {error.first_line}."
            ) from None

    def _layout_columns(self, table: Table, locator: Locator, values: Values) -> Values:
        """Return the columns of the first layout that fits the record, and all of its columns under `RECORD`."""
        if isinstance(table, Document):  # its one column has the known name, whatever `text_column` says
            known = values
        else:
            known = {column: _first_value(values, names) for column, names in self._accepted_names.items()}
        for layout in self._schema.layouts:
            if all(known.get(column) is not None for column in layout):
                self.layouts[" and ".join(layout)] = None
                return {column: known[column] for column in layout} | {RECORD: values}
        renamed = "".join(f" ({column}_column is {user_name!r})" for column, user_name in self.mapped.items())
        problem = f"{self._objective_name} needs {self._schema}{renamed}. Its columns with a value: {names_of(values)}"
        if self.layouts or self.bad.skips:
            raise BadRow(problem)
        raise UnsuitedRows(f"{source_of(table, locator)}: {problem}.")

    def _is_row(self, names: Collection[str]) -> bool:
        in_record = set(map(plain_name, names))
        present = set()
        for column, accepted in self._accepted_names.items():
            if any(plain_name(name.split(".")[0]) in in_record for name in accepted):
                present.add(column)
        return any(present.issuperset(layout) for layout in self._schema.layouts)


def _first_value(values: Values, names: tuple[str, ...]) -> Any:
    """Return the value of the first of these columns that has one, or None."""
    for name in names:
        value = look_up(values, name)
        if value is not None:
            return value
    return None
