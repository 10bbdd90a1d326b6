"""A text file, as a table of one row."""

from collections.abc import Iterator
from pathlib import Path

from longstraw.data.tables.table import BadRow, Place, Record, Values
from longstraw.data.tables.text import read_text
from longstraw.errors import UserError


class Document:
    unit = ""

    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path.absolute()

    def scan(self) -> Iterator[Record]:
        try:
            values: Values | BadRow = self.load(Place(1))
        except UserError as error:
            values = BadRow(str(error).replace(f"{self.path} ", "it ").rstrip("."))
        yield Record(Place(1), values, 1.0)

    def load(self, place: Place) -> Values:
        return {"text": read_text(self.path)}
