"""The reader of Parquet files, Arrow files and `datasets.Dataset` objects. Values keep their types."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from longstraw.data.tables.spool import Spool
from longstraw.data.tables.table import Locator, Record, Struct, Values
from longstraw.errors import UserError

RecordBatches = Iterator[tuple[Any, float]]  # each Arrow batch, with the fraction of the table that it completes

_PARQUET_BATCH_BYTES = 2**23
_PARQUET_BATCH_ROWS = 64
_DATASET_BATCH_ROWS = 1024
_JSON_TYPE = "arrow.json"
_NESTED_TYPE = re.compile(rf"struct<|{re.escape(_JSON_TYPE)}")


class ArrowTable:
    """A table of Arrow record batches. Each row is copied to the spool as a batch of its own."""

    unit = "row"

    def __init__(self, name: str, path: Path | None, batches: Callable[[], RecordBatches], spool: Spool) -> None:
        self.name = name
        self.path = path
        self._batches = batches
        self._spool = spool
        self._schema: Any = None
        self._nested_fields: list[Any] = []

    def scan(self) -> Iterator[Record]:
        number = 0
        try:
            for batch, fraction_done in self._batches():
                self._schema = batch.schema
                self._nested_fields = [field for field in batch.schema if _NESTED_TYPE.search(str(field.type))]
                for index in range(len(batch)):
                    number += 1
                    locator = self._spool.add(number, batch.slice(index, 1).serialize().to_pybytes())
                    yield Record(locator, self.load(locator), fraction_done)
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise UserError(f"Cannot read {self.name} past row {number}: {str(error).splitlines()[0]}") from None

    def load(self, locator: Locator) -> Values:
        batch = pa.ipc.read_record_batch(pa.py_buffer(self._spool.read(locator)), self._schema)
        values = batch.to_pylist()[0]
        for field in self._nested_fields:
            values[field.name] = _decode_nested(values[field.name], field.type)
        return values


def parquet_batches(path: Path) -> RecordBatches:
    """Read a Parquet file in batches of a few megabytes."""
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        done = 0
        for group in range(file.num_row_groups):
            # One row group can be the whole file, and a document that repeats is small only while it is compressed.
            first_row = next(file.iter_batches(1, [group], use_threads=False), None)
            row_bytes = max(1, first_row.nbytes) if first_row else 1
            batch_rows = max(1, min(_PARQUET_BATCH_BYTES // row_bytes, _PARQUET_BATCH_ROWS))
            for batch in file.iter_batches(batch_rows, [group], use_threads=False):
                done += len(batch)
                yield _without_dictionaries(batch), done / file.metadata.num_rows


def file_batches(path: Path) -> RecordBatches:
    """Read an Arrow file, in the random-access format or in the stream format that `datasets` saves."""
    with pa.OSFile(str(path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            batches = pa.ipc.open_stream(file)
        else:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        for batch in batches:
            yield _without_dictionaries(batch), file.tell() / file.size()


def dataset_batches(dataset: Any) -> RecordBatches:
    """Read a `datasets.Dataset`, in the order that its `select` or `shuffle` has given it."""
    done = 0
    for table in dataset.with_format("arrow").iter(_DATASET_BATCH_ROWS):
        done += len(table)
        for batch in table.to_batches():
            yield _without_dictionaries(batch), done / len(dataset)


def _without_dictionaries(batch: Any) -> Any:
    """Decode categorical columns. One row of such a column cannot be stored without its whole dictionary."""
    columns = []
    for column in batch.columns:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        columns.append(column)
    return pa.RecordBatch.from_arrays(columns, names=batch.schema.names)


def _decode_nested(value: Any, arrow_type: Any) -> Any:
    """Mark structs as such, and decode the values of mixed types that `datasets` stores as JSON text, as it does."""
    if isinstance(value, str) and getattr(arrow_type, "extension_name", None) == _JSON_TYPE:
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(arrow_type):
        return Struct({field.name: _decode_nested(value[field.name], field.type) for field in arrow_type})
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_decode_nested(item, arrow_type.value_type) for item in value]
    return value
