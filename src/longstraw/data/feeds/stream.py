"""The feed of an iterable or a generator, whose rows are read a few at a time and in their own order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from typing import Any

from longstraw.data.digests import digest
from longstraw.data.examples import Example, Examples
from longstraw.data.feeds.feed import Feed
from longstraw.data.feeds.mixture import prompt_limit
from longstraw.data.tables.listed import ListedRows, as_builtin
from longstraw.data.timetable import Timetable
from longstraw.errors import UserError

_NAME = "train_data"
_WINDOW = 16  # records that are read, checked and held together
_MOST_UNUSABLE = 100_000  # records in a row


@dataclass
class _Cursor:
    """Where the present window lies."""

    epoch: int = 0
    records: int = 0  # before it, in this epoch
    rows: int = 0  # the same. A record with several questions makes several rows.
    offset: int = 0  # how many of its examples have been passed
    size: int = 0  # in records
    digest: int = 0  # of its records


class Stream:
    """The caller's stream, with its first records already read."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self.rest = self.open(epoch=0)
        self.is_iterator = self.rest is data
        self.first_records = _read(self.rest, _WINDOW)
        self.repeats = False  # whether it gives the same rows when it is opened again
        if not self.is_iterator:
            again = _read(self.open(epoch=0), _WINDOW)
            self.repeats = digest(again) == digest(self.first_records)
            if not self.repeats:  # it may be a queue, from which those records are now gone
                self.rest = chain(again, self.rest)

    @property
    def first_window(self) -> ListedRows:
        return ListedRows(_NAME, self.first_records)

    @property
    def warning(self) -> str | None:
        if self.is_iterator:
            return (
                "train_data is an iterator, which cannot be replayed. A resumed run is exact only if it is given a new "
                "one that yields the same rows from the start. Otherwise it goes on with the rows that it gets."
            )
        if not self.repeats:
            return (
                "train_data gives other rows each time that it is opened, so it cannot be replayed. A resumed run will "
                "go on with new rows. Seed it to resume exactly."
            )
        return None

    def open(self, epoch: int) -> Iterator[Any]:
        data = self._data
        if epoch and hasattr(data, "set_epoch"):  # by which a shuffled `IterableDataset` takes another order
            data.set_epoch(epoch)
        try:
            return iter(data if isinstance(data, Iterable) else data())
        except Exception as error:
            raise UserError(f"train_data cannot be opened: {type(error).__name__}: {error}") from error

    def close(self) -> None:
        if hasattr(self._data, "set_epoch"):
            self._data.set_epoch(0)


class StreamFeed(Feed):
    """`examples_of` checks and tokenizes a window's records as it would a file's."""

    def __init__(self, timetable: Timetable, stream: Stream, examples_of: Callable[[ListedRows], Examples]) -> None:
        super().__init__(timetable)
        self._stream = stream
        self._examples_of = examples_of
        self._records = stream.rest
        self._first_digest = digest(stream.first_records[:1])
        self._cursor = _Cursor()
        self._load(stream.first_records)

    def take(self, step: int, count: int) -> list[Example]:
        limit = prompt_limit(self._config, step - 1)
        taken: list[Example] = []
        unusable = 0
        while len(taken) < count:
            cursor, window = self._cursor, self._window
            if cursor.offset == len(window):
                unusable += max(cursor.size, 1)
                self._advance(step, gives_up=unusable > _MOST_UNUSABLE)
                continue
            if window.lengths[cursor.offset] <= limit:
                example = window[cursor.offset]
                row = replace(example.row, index=cursor.rows + example.row.index)
                taken.append(replace(example, row=row, tag=f"-{window.digests[cursor.offset]:x}"))
                unusable = 0
            cursor.offset += 1
        return taken

    @property
    def position(self) -> dict[str, Any]:
        return {"first_digest": self._first_digest, "window": asdict(self._cursor)}

    def seek(self, position: Any) -> bool:
        """Pass over the records that were used, without parsing them. It must not have been used yet."""
        wanted = _Cursor(**position["window"])
        if position["first_digest"] != self._first_digest:
            self.note_change("it begins with other rows")
            return False
        records: Iterator[Any] = chain(self._stream.first_records, self._records)
        if wanted.epoch and not self._stream.is_iterator:
            records = self._stream.open(wanted.epoch)
        _read(islice(records, wanted.records, wanted.records), 1)  # an empty slice, which only skips so many
        self._records, self._cursor = records, replace(wanted, offset=0)
        self._load(_read(records, wanted.size))
        is_same = self._cursor.digest == wanted.digest
        if not is_same:
            self.note_change(f"it has other rows after the first {wanted.records:,}")
        self._cursor.offset = wanted.offset if is_same else 0
        return is_same

    def note_change(self, how: str) -> None:
        if self._stream.repeats:
            raise UserError(f"Resuming would alter the run: train_data is not the stream that it was, as {how}.")

    def close(self) -> None:
        self._stream.close()

    def _advance(self, step: int, gives_up: bool) -> None:
        cursor = self._cursor
        following = _Cursor(cursor.epoch, cursor.records + cursor.size, cursor.rows + len(self._window.rows))
        records = _read(self._records, _WINDOW)
        if not records and not self._stream.is_iterator:
            following = _Cursor(cursor.epoch + 1)
            self._records = self._stream.open(following.epoch)
            records = _read(self._records, _WINDOW)
        if not records:
            raise UserError(
                f"train_data has ended before step {step:,} had its rows. Resume with a longer stream, or with "
                "num_steps at the steps that are done."
            )
        if gives_up:
            raise UserError(f"None of the last {_MOST_UNUSABLE:,} rows of train_data could be used for step {step:,}.")
        self._cursor = following
        self._load(records)

    def _load(self, records: list[Any]) -> None:
        self._cursor.digest = digest(records)
        self._cursor.size = len(records)
        self._window = self._examples_of(ListedRows(_NAME, records, self._cursor.records))


def _read(records: Iterator[Any], count: int) -> list[Any]:
    """Return copies of the next records, as a generator may fill one dict again and again."""
    try:
        return [as_builtin(record) for record in islice(records, count)]
    except Exception as error:
        raise UserError(f"train_data failed as it was read: {type(error).__name__}: {error}") from error
