"""The rows of one data set. All are validated up front, and each is read again when it is needed."""

import threading
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.fingerprints import Fingerprints
from longstraw.data.notices import NoticeCounts
from longstraw.data.parsing.columns import mappings
from longstraw.data.parsing.parser import ParsedRecord, RowParser
from longstraw.data.row import Row
from longstraw.data.tables.delimited import Delimited
from longstraw.data.tables.find import SeveralSets, TableSet, find_tables
from longstraw.data.tables.limit import RowLimit
from longstraw.data.tables.table import BadRow, Locator, Record, Table, Values, source_of
from longstraw.errors import UserError

_ENTRY_SIZE = len(Locator._fields) + 1  # a row's entry is its record's locator, and the index of its question


@dataclass
class BadRows:
    """The `bad_rows` policy: raise at the first faulty row, or count them and remember the first."""

    skips: bool
    count: int = 0
    first: str = ""

    def add(self, source: str, error: BadRow) -> None:
        """Record that the row at `source` is faulty."""
        if not self.skips:
            raise UserError(f"{source}: {error}. Mend it, or set bad_rows to skip.") from None
        self.count += 1
        if not self.first:
            self.first = f"{source}: {error}."

    def warnings(self, location: str) -> Iterator[str]:
        if self.count:
            yield f"{self.count:,} bad rows of {location} are skipped. The first is {self.first}"

    def no_rows_error(self, setting: str, location: str) -> UserError:
        """Return the error for a data set that is empty, or of which every row was skipped."""
        problem = f"{setting} {location} holds no rows"
        if self.count:
            return UserError(f"{problem} that can be used. The first of {self.count:,} is {self.first}")
        return UserError(f"{problem}.")


class Rows:
    """A data set as a sequence of `Row`, with statistics from the first pass over it. Any thread may take a row."""

    def __init__(
        self,
        data: Any,
        setting: str,
        config: LongStrawConfig | None = None,
        progress: Callable[[float], None] = lambda fraction_done: None,
        may_be_empty: bool = False,
        columns: Iterable[str] = (),
    ) -> None:
        """Scan `data`, which is anything that `find_tables` takes, or `SeveralSets` of that.

        `columns` are known from other rows of the same data, which these may lack.
        """
        config = config or LongStrawConfig()
        self._parser = RowParser(config)
        table_sets = []
        for each in data if isinstance(data, SeveralSets) else [data]:
            limit = RowLimit.of(config)
            table_sets.append(find_tables(each, setting, self._parser.is_row, mappings(config), limit=limit))
        self.locations = [table_set.location for table_set in table_sets]
        self.location = " and ".join(self.locations)
        self.set_starts: list[int] = []  # the index of each data set's first row
        self.bad = BadRows(config.bad_rows == "skip")
        self.notices = NoticeCounts()
        self.fingerprints = Fingerprints(config.parser_version)
        self.layouts: Counter[str] = Counter()
        # Counts each usual reward, over the rows that bring no rewards of their own.
        self.usual_rewards: Counter[str | None] = Counter()
        self.num_supplied = 0  # how many rows bring responses
        self._entries = array("q")  # a file can have millions of rows, so each takes a few numbers and no object
        self._table_starts: list[int] = []  # the index of each table's first row
        self._column_names = dict.fromkeys(columns)  # an ordered set
        self._lock = threading.Lock()
        self._cached_key: tuple[Table, Locator] | None = None
        self._cached_record: ParsedRecord | None = None
        self._tables: list[tuple[TableSet, Table]] = []
        num_tables = sum(len(table_set.tables) for table_set in table_sets)
        for table_set in table_sets:
            self.set_starts.append(len(self))
            for table in table_set.tables:
                self._table_starts.append(len(self))
                for record in table_set.scan(table):
                    self._add(table_set, table, record)
                    progress((len(self._tables) + record.fraction_done) / num_tables)
                self._tables.append((table_set, table))
            if len(self) == self.set_starts[-1] and not may_be_empty:
                raise self.bad.no_rows_error(setting, table_set.location)

    @property
    def columns(self) -> list[str]:
        """The names of the columns that any row has. A row that lacks one has None in it."""
        return list(self._column_names)

    @property
    def used_mappings(self) -> set[str]:
        """The known columns, of those that the settings rename, that some row has."""
        return self._parser.used_mappings

    def __len__(self) -> int:
        return len(self._entries) // _ENTRY_SIZE

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]  # resolves a negative index, and raises IndexError
        table_set, table, locator, question_index = self._locate(index)
        source = source_of(table, locator)
        try:
            row = self._parser.row(self._load(table_set, table, locator), question_index, index, source)
        except BadRow as error:
            raise UserError(f"{source}: {error}.") from None
        for name in self._column_names:
            row.columns.setdefault(name)
        if isinstance(table, Delimited):
            return replace(row, decimal_mark=table.decimal_mark)
        return row

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def records(self, indices: Iterable[int]) -> Iterator[Values]:
        """Yield these rows as the data has them, so that they read the same from a file of their own."""
        for (table_set, table, locator), places in groupby(map(self._locate, sorted(indices)), lambda place: place[:3]):
            has_several = len(self._load(table_set, table, locator).questions) > 1
            questions = [place[3] for place in places] if has_several else None
            yield self._parser.portable(table.load(locator), table_set.folder_of(table), questions)

    def _locate(self, index: int) -> tuple[TableSet, Table, Locator, int]:
        """Return where a row's record lies, and the index of its question."""
        table_set, table = self._tables[bisect_right(self._table_starts, index) - 1]
        *fields, question_index = self._entries[index * _ENTRY_SIZE : (index + 1) * _ENTRY_SIZE]
        return table_set, table, Locator(*fields), question_index

    def _load(self, table_set: TableSet, table: Table, locator: Locator) -> ParsedRecord:
        """Read and parse a record again. The last one is cached if it has several questions."""
        with self._lock:
            if self._cached_record is not None and self._cached_key == (table, locator):
                return self._cached_record
            record = self._parser.parse(table.load(locator), table_set.folder_of(table))
            self._cached_key = (table, locator)
            self._cached_record = record if len(record.questions) > 1 else None
            return record

    def _add(self, table_set: TableSet, table: Table, record: Record) -> None:
        try:
            if isinstance(record.values, BadRow):
                raise record.values
            parsed = self._parser.parse(record.values, table_set.folder_of(table))
            for question_index in range(len(parsed.questions)):
                self._count(self._parser.row(parsed, question_index, len(self), source=""))
                self._entries.extend((*record.locator, question_index))
            if parsed.notices:
                self.notices.add(source_of(table, record.locator), parsed.notices)
        except BadRow as error:
            self.bad.add(source_of(table, record.locator), error)

    def _count(self, row: Row) -> None:
        self._column_names |= dict.fromkeys(row.columns)
        self.fingerprints.add(row)
        self.layouts[row.layout] += 1
        if row.supplied is not None:
            self.num_supplied += 1
        if not row.brings_rewards:
            self.usual_rewards[row.usual_reward] += 1
