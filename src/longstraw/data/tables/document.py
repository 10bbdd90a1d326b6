"""The reader of plain text files."""

from collections.abc import Iterator
from pathlib import Path

from longstraw.data.tables.table import BadRow, Locator, Record, Values
from longstraw.data.tables.text import read_text
from longstraw.errors import UserError


class Document:
    """A text file, as a table of one record with the column "text"."""

    unit = ""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = path.absolute()

    def scan(self) -> Iterator[Record]:
        locator = Locator(1)
        try:
            values: Values | BadRow = self.load(locator)
        except UserError as error:
            values = BadRow(str(error).replace(f"{self.path} ", "it ").rstrip("."))
        yield Record(locator, values, 1.0)

    def load(self, locator: Locator) -> Values:
        return {"text": read_text(self.path)}
