"""The reader of rows that are given in Python as a sequence of dicts."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from longstraw.data.tables.table import BadRow, Locator, Record, Values
from longstraw.errors import brief


class ListedRows:
    """A table over the caller's own sequence, which is never changed."""

    unit = "row"
    path: Path | None = None

    def __init__(self, name: str, rows: Sequence[Any], earlier: int = 0) -> None:
        """`earlier` counts a stream's records that came before these."""
        self.name = name
        self._rows = rows
        self._earlier = earlier

    def scan(self) -> Iterator[Record]:
        for number, row in enumerate(self._rows, start=1):
            values = as_builtin(row) if isinstance(row, Mapping) else BadRow(f"a row must be a dict, not {brief(row)}")
            yield Record(Locator(self._earlier + number), values, number / len(self._rows))

    def load(self, locator: Locator) -> Values:
        return copy.deepcopy(as_builtin(self._rows[locator.number - self._earlier - 1]))


def as_builtin(value: Any) -> Any:
    """Turn arrays and tensors into lists, as `datasets` would. pandas gives arrays, and the engine gives tensors."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: as_builtin(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [as_builtin(item) for item in value]
    return value
