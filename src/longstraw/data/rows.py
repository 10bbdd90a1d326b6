"""The rows of one data set. All are checked at once; each is read again when it is needed."""

import threading
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.fingerprints import Fingerprints
from longstraw.data.parsing.columns import mappings
from longstraw.data.row import Parsed, Row, RowMaker
from longstraw.data.tables.find import find_tables
from longstraw.data.tables.table import BadRow, Place, Table, source_of
from longstraw.errors import UserError

_FIELDS = len(Place._fields) + 1  # and which of the record's questions it is


@dataclass
class BadRows:
    """Raises at the first, or counts them."""

    skips: bool
    count: int = 0
    first: str = ""

    def add(self, source: str, error: BadRow) -> None:
        if not self.skips:
            raise UserError(f"{source}: {error}. Mend it, or set bad_rows to skip.") from None
        self.count, self.first = self.count + 1, self.first or f"{source}: {error}."

    def warnings(self, location: str) -> Iterator[str]:
        if self.count:
            yield f"{self.count:,} bad rows of {location} are skipped. The first is {self.first}"


class Rows:
    def __init__(
        self,
        data: Any,
        setting: str,
        config: LongStrawConfig | None = None,
        progress: Callable[[float], None] = lambda share_done: None,
    ) -> None:
        """`data` is what `find_tables` takes."""
        config = config or LongStrawConfig()
        self._maker = RowMaker(config)
        found = self._found = find_tables(data, setting, self._maker.is_row, mappings(config))
        self.location, self._tables, self._lock = found.location, found.tables, threading.Lock()
        self.bad, self.fingerprints = BadRows(config.bad_rows == "skip"), Fingerprints()
        self.layouts: Counter[str] = Counter()
        self.usual_rewards: Counter[str | None] = Counter()  # of the rows that bring no rewards
        self.rollouts = 0  # rows that bring responses
        # A file can have millions of rows, so each takes a few numbers and no object.
        self._places, self._table_starts = array("q"), list[int]()
        self._blank: dict[str, None] = {}  # a column that only some rows have is None in the others
        self._last: tuple[Table, Place, Parsed] | None = None
        for number, table in enumerate(self._tables):
            self._table_starts.append(len(self))
            for place, values, share_done in table.scan():
                self._add(table, place, values)
                progress((number + share_done) / len(self._tables))
        if not len(self):
            cause = f" that can be used. The first of {self.bad.count:,} is {self.bad.first}" if self.bad.count else "."
            raise UserError(f"{setting} {self.location} holds no rows{cause}")

    @property
    def columns(self) -> list[str]:
        return list(self._blank)

    @property
    def used_mappings(self) -> set[str]:
        return self._maker.used_mappings

    def __len__(self) -> int:
        return len(self._places) // _FIELDS

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        table = self._tables[bisect_right(self._table_starts, index) - 1]
        *numbers, part = self._places[index * _FIELDS : (index + 1) * _FIELDS]
        place = Place(*numbers)
        try:
            with self._lock:
                parsed = self._last[2] if self._last and self._last[:2] == (table, place) else None
                parsed = parsed or self._maker.parse(table.load(place), self._found.folder_of(table))
                self._last = (table, place, parsed) if len(parsed.questions) > 1 else None
            row = self._maker.row(parsed, part, index, source_of(table, place))
        except BadRow as error:
            raise UserError(f"{source_of(table, place)}: {error}.") from None
        for name in self._blank:
            row.columns.setdefault(name)
        return row

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def _add(self, table: Table, place: Place, values: Any) -> None:
        try:
            if isinstance(values, BadRow):
                raise values
            parsed = self._maker.parse(values, self._found.folder_of(table))
            for part in range(len(parsed.questions)):
                self._count(self._maker.row(parsed, part, len(self), ""))
                self._places.extend((*place, part))
        except BadRow as error:
            self.bad.add(source_of(table, place), error)

    def _count(self, row: Row) -> None:
        self._blank |= dict.fromkeys(row.columns)
        self.fingerprints.add(row)
        self.layouts[row.layout] += 1
        self.rollouts += row.rollouts is not None
        if not (row.rollouts and row.rollouts.are_scored):
            self.usual_rewards[row.usual_reward] += 1
