"""The size of the largest row that the memory budget has room for. A larger one is refused before it is used.

It is refused even with `bad_rows: skip`, because a budget must not change which rows a run trains on.
"""

import sys
from dataclasses import dataclass
from typing import Any, Self

import psutil

from longstraw.config.settings import LongStrawConfig
from longstraw.config.units import MIB, size
from longstraw.data.tables.table import MAX_ROW_BYTES
from longstraw.errors import UserError

# Parsing a row, rendering its messages and tokenizing them take this many times its size at once, with some slack.
_COPIES = 8
_ALWAYS_READ_BYTES = 4 * MIB  # if even that does not fit, the planner can say better what budget the run needs


@dataclass(frozen=True)
class RowLimit:
    """A limit on the bytes of a row as Python holds it: 1, 2 or 4 for each character, by the widest in its text."""

    most_bytes: int | None = None
    budget: str = ""  # the setting that the limit follows from

    @classmethod
    def of(cls, config: LongStrawConfig) -> Self:
        """Return the limit for what this process has left of its budget. Only on a CPU do the rows count against it."""
        if config.budget_bytes is None or config.device != "cpu":
            return cls()
        room = config.budget_bytes - psutil.Process().memory_info().rss
        return cls(max(_ALWAYS_READ_BYTES, room // _COPIES), str(config.memory_budget))

    @property
    def most_characters(self) -> int:
        """The most that a reader needs to read of one row to know that it is too large."""
        return min(self.most_bytes or MAX_ROW_BYTES, MAX_ROW_BYTES)

    def check(self, source: str, value: Any) -> None:
        """Raise a `UserError` if a row's text, or its parsed values, are too large. `source` names the row."""
        if self.most_bytes:
            self.check_bytes(source, _bytes_of(value))

    def check_bytes(self, source: str, count: int) -> None:
        """Raise a `UserError` if a row that takes `count` bytes is too large."""
        if self.most_bytes and count > self.most_bytes:
            raise UserError(
                f"{source}: the row takes over {size(self.most_bytes)}, which is the most that memory_budget "
                f"{self.budget} has room to read. Remove or divide it, or raise the budget by {_COPIES} MiB for each "
                "MiB that it has more."
            )


NO_LIMIT = RowLimit()


def _bytes_of(value: Any) -> int:
    """Return the memory of the text in a value. Nothing else in a row is copied so often."""
    total = 0
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            total += sys.getsizeof(item)
        elif isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list):
            pending += item
    return total
