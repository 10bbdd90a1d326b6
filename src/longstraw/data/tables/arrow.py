"""Parquet and Arrow files, and `datasets` objects. Values keep their types."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from longstraw.data.tables.table import Place, Record, Spool, Values
from longstraw.errors import UserError

Batches = Iterator[tuple[Any, float]]  # each with the share of the table that it completes

_BATCH_BYTES, _MOST_ROWS_IN_BATCH = 2**23, 1024
_JSON = "arrow.json"


class ArrowTable:
    unit = "row"

    def __init__(self, name: str, path: Path | None, batches: Callable[[], Batches], spool: Spool) -> None:
        self.name, self.path, self._batches, self._spool = name, path, batches, spool
        self._schema: Any = None
        self._holding_json: list[Any] = []

    def scan(self) -> Iterator[Record]:
        number = 0
        try:
            for batch, share_done in self._batches():
                self._schema = batch.schema
                self._holding_json = [field for field in batch.schema if _JSON in str(field.type)]
                for index in range(len(batch)):
                    number += 1
                    place = self._spool.add(number, batch.slice(index, 1).serialize().to_pybytes())
                    yield Record(place, self.load(place), share_done)
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise UserError(f"Cannot read {self.name} past row {number}: {str(error).splitlines()[0]}") from None

    def load(self, place: Place) -> Values:
        values = pa.ipc.read_record_batch(pa.py_buffer(self._spool.read(place)), self._schema).to_pylist()[0]
        return values | {field.name: _decoded(values[field.name], field.type) for field in self._holding_json}


def parquet_batches(path: Path) -> Batches:
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        done, total = 0, file.metadata.num_rows
        for group in range(file.num_row_groups):
            # One row group can be the whole file, and a document that repeats is small only while it is packed.
            first = next(file.iter_batches(1, [group], use_threads=False), None)
            rows = min(_BATCH_BYTES // max(1, first.nbytes if first else 1), 64) or 1
            for batch in file.iter_batches(rows, [group], use_threads=False):
                done += len(batch)
                yield _plain(batch), done / total


def file_batches(path: Path) -> Batches:
    with pa.OSFile(str(path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            yield _plain(batch), file.tell() / file.size()


def dataset_batches(dataset: Any) -> Batches:
    done = 0
    for table in dataset.with_format("arrow").iter(_MOST_ROWS_IN_BATCH):
        done += len(table)
        yield from ((_plain(batch), done / len(dataset)) for batch in table.to_batches())


def _plain(batch: Any) -> Any:
    """A row of a categorical column cannot be stored without the column's whole dictionary."""
    columns = [
        column.dictionary_decode() if pa.types.is_dictionary(column.type) else column for column in batch.columns
    ]
    return pa.RecordBatch.from_arrays(columns, names=batch.schema.names)


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` keeps values of mixed types as JSON text, and gives them back decoded."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == _JSON:
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return value
