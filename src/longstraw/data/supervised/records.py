"""One pass over a data set's records, each of which must have the columns of one of an objective's layouts."""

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
from longstraw.data.tables.table import BadRow, Place, Table, Values, source_of
from longstraw.errors import UserError

Result = TypeVar("Result")
Progress = Callable[[float], None]  # told the share that is done


class UnsuitedRows(UserError):
    """The first row has none of the objective's layouts."""


@dataclass(frozen=True)
class Needs:
    layouts: tuple[tuple[str, ...], ...]  # the columns of each. The first that fits is used.
    spellings: Mapping[str, tuple[str, ...]]  # other names that a column is known by
    takes_text: bool = False  # files

    def __str__(self) -> str:
        return ", or ".join(" and ".join(map(repr, layout)) for layout in self.layouts)


class Records:
    def __init__(self, data: Any, setting: str, config: LongStrawConfig, needs: Needs) -> None:
        self._setting, self._objective, self._needs = setting, config.objective, needs
        columns = dict.fromkeys(name for layout in needs.layouts for name in layout)
        self.mapped = {name: own for name in columns if (own := getattr(config, f"{name}_column", None))}
        self._names = {
            name: (self.mapped[name],) if name in self.mapped else (name, *needs.spellings.get(name, ()))
            for name in columns
        }
        self.found = find_tables(data, setting, self._is_row, self.mapped, needs.takes_text)
        self.location, self.bad = self.found.location, BadRows(config.bad_rows == "skip")
        self.layouts: dict[str, None] = {}
        self._places = array("q")  # of those that were kept: the table's number, and then the place

    def scan(self, convert: Callable[[Values, Path | None], Result], progress: Progress) -> Iterator[Result]:
        """`convert` gets a record with its layout's columns by their known names. It may raise `BadRow`."""
        self.bad, self._places, tables = BadRows(self.bad.skips), array("q"), self.found.tables
        for number, table in enumerate(tables):
            for place, values, share_done in self._records(table):
                try:
                    if isinstance(values, BadRow):
                        raise values
                    result = convert(self._known(table, place, values), self.found.folder_of(table))
                except BadRow as error:
                    self.bad.add(source_of(table, place), error)
                else:
                    self._places.extend((number, *place))
                    yield result
                progress((number + share_done) / len(tables))
        if not self._places:
            cause = f" that can be used. The first of {self.bad.count:,} is {self.bad.first}" if self.bad.count else "."
            raise UserError(f"{self._setting} {self.location} holds no rows{cause}")

    def load(self, index: int, convert: Callable[[Values, Path | None], Result]) -> Result:
        """One that `scan` kept, again."""
        table, place = self._place(index)
        try:
            return convert(self._known(table, place, table.load(place)), self.found.folder_of(table))
        except BadRow as error:
            raise UserError(f"{self.source(index)}: {error}.") from None

    def source(self, index: int) -> str:
        return source_of(*self._place(index))

    def _place(self, index: int) -> tuple[Table, Place]:
        size = 1 + len(Place._fields)
        number, *place = self._places[index * size : (index + 1) * size]
        return self.found.tables[number], Place(*place)

    def _records(self, table: Table) -> Iterator[Any]:
        try:
            yield from table.scan()
        except NoHeader as error:
            raise UnsuitedRows(
                f"{table.name} has no header with the columns that {self._objective} needs: {self._needs}. Its first "
                f"line is {error.first_line}."
            ) from None

    def _known(self, table: Table, place: Place, values: Values) -> Values:
        found = {
            name: next((value for own in names if (value := look_up(values, own)) is not None), None)
            for name, names in self._names.items()
        }
        found = values if isinstance(table, Document) else found
        for layout in self._needs.layouts:
            if all(found.get(name) is not None for name in layout):
                self.layouts[" and ".join(layout)] = None
                return {name: found[name] for name in layout} | {"tools": look_up(values, "tools")}
        renamed = "".join(f" ({name}_column is {own!r})" for name, own in self.mapped.items())
        problem = f"{self._objective} needs {self._needs}{renamed}. Its columns with a value: {names_of(values)}"
        if self.layouts or self.bad.skips:
            raise BadRow(problem)
        raise UnsuitedRows(f"{source_of(table, place)}: {problem}.")

    def _is_row(self, names: Collection[str]) -> bool:
        plain = set(map(plain_name, names))
        has = {name for name, own in self._names.items() if plain & {plain_name(one.split(".")[0]) for one in own}}
        return any(has.issuperset(layout) for layout in self._needs.layouts)
