"""Opening the tables of whatever a user names as data: a file, a folder, a saved or hub data set, or rows in Python."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from longstraw.data.tables.delimited import Delimited
from longstraw.data.tables.document import Document
from longstraw.data.tables.json_values import JsonValues
from longstraw.data.tables.jsonl import JsonLines
from longstraw.data.tables.limit import NO_LIMIT, RowLimit
from longstraw.data.tables.listed import ListedRows
from longstraw.data.tables.splits import SUFFIXES, TEXT_SUFFIXES, choose_split, files_by_split, suffix_of
from longstraw.data.tables.spool import Spool
from longstraw.data.tables.table import IsRow, Record, Table, source_of
from longstraw.data.tables.text import BYTE_ORDER_MARK, open_text
from longstraw.errors import UserError

FROM_PYTHON = "<python>"  # what the settings record as the location of rows that were given in Python

_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<subset>[\w.-]+))?")
_UNSUPPORTED_FORMATS = {  # each key is a file's first four bytes
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"BZh9": "bzip2",
}


class SeveralSets(list[Any]):
    """Data sets that are read as one, each a location or rows in Python."""


@dataclass(frozen=True)
class TableSet:
    """The tables of one data set, in the order in which they are read."""

    location: str  # absolute, and with the split that was chosen
    tables: list[Table]
    limit: RowLimit
    _working_folder: Path = field(default_factory=Path.cwd)

    def scan(self, table: Table) -> Iterator[Record]:
        """Yield a table's records, and raise a `UserError` at one that is over the limit."""
        if isinstance(table, Document):  # it is read in one piece
            with suppress(OSError):  # reading it will say what is wrong
                self.limit.check_bytes(table.name, table.path.stat().st_size)
        for record in table.scan():
            self.limit.check(source_of(table, record.locator), record.values)
            yield record

    def folder_of(self, table: Table) -> Path | None:
        """Return the folder against which file names in the table's rows are resolved.

        A hub data set has none, because it must not be able to name this machine's files.
        """
        if table.path:
            return table.path.parent
        if self.location == FROM_PYTHON:
            return self._working_folder
        return None


def find_tables(
    data: Any,
    setting: str,
    is_row: IsRow,
    mapped: Mapping[str, str],
    takes_text: bool = False,
    limit: RowLimit = NO_LIMIT,
) -> TableSet:
    """Open `data`, which is a location, a `datasets.Dataset` or a list of dicts. A location may end in `@split`.

    `setting` names the data in messages and decides the default split. `mapped` gives the user's names for known
    columns. With `takes_text`, a text file is a table of one row.
    """
    spool = Spool()

    def open_file(file: Path) -> Table:
        if takes_text and suffix_of(file) in TEXT_SUFFIXES:
            return Document(file)
        return _open_by_format(file, spool, is_row, mapped, limit)

    if not isinstance(data, str):
        return TableSet(FROM_PYTHON, [_from_python(data, setting, spool)], limit)
    if data == FROM_PYTHON:
        raise UserError(f"That run was given its {setting} in Python. Name a file with --{setting}.")
    name, split = _name_and_split(data)
    path = Path(name).expanduser()
    if path.is_file() and not split:
        return TableSet(str(path.absolute()), [open_file(path)], limit)
    if path.is_dir():
        files = files_by_split(path, setting, takes_text)
        split = choose_split(files, split, setting, name)
        location = f"{path.absolute()}@{split}" if split else str(path.absolute())
        return TableSet(location, [open_file(file) for file in files[split]], limit)
    if path.exists():
        if split:
            raise UserError(f"{setting} {path} has no splits.")
        raise UserError(f"{setting} {path} is not a regular file. Rows are read more than once, so save them first.")
    hub_id = _HUB_ID.fullmatch(name)
    looks_local = suffix_of(path) in SUFFIXES + TEXT_SUFFIXES
    if not hub_id or looks_local or path.parent.is_dir():
        raise UserError(f"{setting} {path} does not exist. Give a file, a folder, or a hub data set as owner/name.")
    return _from_hub(hub_id["name"], hub_id["subset"], split, setting, spool, limit)


def is_stream(data: Any) -> bool:
    """Return whether `data` only gives its rows one after another, as an iterable or a generator function does."""
    if _is_dataset(data) or isinstance(data, Sequence | Mapping) or hasattr(data, "columns"):  # a data frame has those
        return False
    return isinstance(data, Iterable) or callable(data)


def _is_dataset(data: Any) -> bool:
    return hasattr(data, "with_format") and hasattr(data, "num_rows") and not isinstance(data, Mapping)


def _name_and_split(location: str) -> tuple[str, str]:
    """Separate a final `@split`, unless the "@" is part of a path that exists."""
    if "@" not in location or Path(location).expanduser().exists():
        return location, ""
    name, _, split = location.rpartition("@")
    return name, split


def _open_by_format(path: Path, spool: Spool, is_row: IsRow, mapped: Mapping[str, str], limit: RowLimit) -> Table:
    """Choose a file's reader by how the file starts, and then by its suffix."""
    with open_text(path) as text:
        start = text.stream.read(4096)
    magic = start[:6].encode(errors="surrogateescape")
    suffix = suffix_of(path)
    is_parquet = magic.startswith(b"PAR1") or suffix == ".parquet"
    if is_parquet or magic.startswith(b"ARROW1") or suffix == ".arrow":
        from longstraw.data.tables.arrow import ArrowTable, file_batches, parquet_batches

        batches = parquet_batches if is_parquet else file_batches
        return ArrowTable(str(path), path.absolute(), partial(batches, path), spool)
    if kind := _UNSUPPORTED_FORMATS.get(magic[:4]):
        raise UserError(f"{path} is {kind}, which is not read. Save it as JSON Lines, CSV or Parquet.")
    start = start.lstrip(BYTE_ORDER_MARK).lstrip()
    if suffix == ".tsv":
        return Delimited(path, spool, is_row, mapped, "\t")
    cannot_be_json = bool(start) and start[0] not in "[{"
    if suffix == ".csv" or (suffix not in SUFFIXES and cannot_be_json):
        return Delimited(path, spool, is_row, mapped, ",")
    if suffix == ".json" or re.match(r"\[\s*\{|\{[ \t]*\n", start):  # an array, or an object of several lines
        return JsonValues(path, spool, is_row, limit)
    return JsonLines(path, spool, limit)


def _from_hub(name: str, subset: str | None, split: str, setting: str, spool: Spool, limit: RowLimit) -> TableSet:
    import datasets

    try:
        splits = datasets.load_dataset(name, subset)
    except Exception as error:  # the hub and datasets each raise classes of their own
        raise UserError(
            f"{setting} {name} is no file or folder, and cannot be loaded from the hub as owner/name:subset@split: "
            f"{' '.join(str(error).split())[:300]}"
        ) from error
    split = choose_split(splits, split, setting, name)
    location = f"{name}:{subset}@{split}" if subset else f"{name}@{split}"
    return TableSet(location, [_from_python(splits[split], location, spool)], limit)


def _from_python(data: Any, name: str, spool: Spool) -> Table:
    if isinstance(data, ListedRows):
        return data
    is_dataset = _is_dataset(data)
    if not is_dataset and not isinstance(data, Sequence):
        message = f"{name} must be a path, a datasets.Dataset or a list of dicts, not a {type(data).__name__}."
        raise UserError(
            f"{message} Only grpo takes a stream, as all of its train_data." if is_stream(data) else message
        )
    if is_dataset and data.format["type"] != "custom":  # a custom transform applies only when a row is indexed
        from longstraw.data.tables.arrow import ArrowTable, dataset_batches

        return ArrowTable(name, None, partial(dataset_batches, data), spool)
    return ListedRows(name, data)
