"""CSV and TSV, as people and spreadsheets save them."""

import ast
import csv
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from longstraw.data.parsing.columns import STRUCTURED_COLUMNS, plain_name
from longstraw.data.tables.table import MAX_ROW_BYTES, BadRow, IsRow, Place, Record, Spool, Values
from longstraw.data.tables.text import BYTE_ORDER_MARK, is_text, open_text
from longstraw.errors import UserError, brief

Dialect = dict[str, Any]

MOST_LINES_ABOVE_HEADER = 30
_DELIMITERS = ",;\t|"
_LONGEST_HEADER, _LONGEST_LITERAL = 2**16, 2**24  # in characters
# How a cell starts if it holds a list or a mapping. A prompt or an answer such as [1, 2] is text.
_OPENINGS = {
    **dict.fromkeys(STRUCTURED_COLUMNS, r"[\[{]"),
    **dict.fromkeys(("prompt", "completion"), r"\[\s*\{"),
    "answer": r"""\[\s*['"]""",
}
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](?:role|content|from)['"]\s*:""")
_ITEM = re.compile(r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|\})(\s+(?=['"{]))?""")


class NoHeader(UserError):
    """No line names the columns that are wanted."""

    def __init__(self, name: str, first_line: str) -> None:
        super().__init__(
            f"{name} has no header that names 'prompt', 'question' or another known layout's columns. It starts "
            f"{first_line}. Add a header, or name your columns with prompt_column, question_column and the like."
        )
        self.first_line = first_line


class Delimited:
    unit = "line"

    def __init__(
        self, path: Path, spool: Spool, is_row: IsRow, mapped: Mapping[str, str], usual_delimiter: str
    ) -> None:
        self.name, self.path, self._spool, self._is_row = str(path), path.absolute(), spool, is_row
        self._delimiters = usual_delimiter + _DELIMITERS.replace(usual_delimiter, "")
        self._openings = {
            **_OPENINGS,
            **{plain_name(own.split(".")[0]): r"\{" for own in mapped.values() if "." in own},
            **{plain_name(own): _OPENINGS[known] for known, own in mapped.items() if known in _OPENINGS},
        }

    def scan(self) -> Iterator[Record]:
        with open_text(self.path) as text, _long_cells():
            lines = iter(lambda: text.stream.readline(MAX_ROW_BYTES + 1), "")
            above, header, dialect, read_past = self._find_header(
                chain([next(lines, "").lstrip(BYTE_ORDER_MARK)], lines)
            )
            reader, line = csv.reader(chain(read_past, lines), **dialect), above + 1
            try:
                for cells in reader:
                    if any(cell.strip() for cell in cells) and cells != header:
                        yield Record(*self._record(line, header, cells), text.share_done())
                    line = above + reader.line_num + 1
            except csv.Error as error:  # after this, nothing tells where the next row begins
                raise UserError(
                    f"{self.name}, line {line}: not valid CSV ({error}). A cell that starts with a quotation mark must "
                    "end with one, and have those inside it doubled."
                ) from None

    def load(self, place: Place) -> Values:
        return json.loads(self._spool.read(place))

    def _find_header(self, lines: Iterator[str]) -> tuple[int, list[str], Dialect, list[str]]:
        """The first line whose cells name a layout's columns, unless it is the title of the next: its number, its
        cells, the way that it is written, and the lines that were read after it."""
        seen, found, read_past = "", None, list[str]()
        for number, line in enumerate(islice(lines, MOST_LINES_ABOVE_HEADER + 1), start=1):
            seen = seen or line.strip()
            readings = self._readings(line) if len(line) < _LONGEST_HEADER else ()
            best = max(
                (pair for pair in readings if self._is_row(pair[0])), key=lambda pair: len(pair[0]), default=None
            )
            read_past.append(line)
            if best and (not found or _is_title(found[1], best[0])):
                found, read_past = (number, *best), []
            elif found and line.strip(_DELIMITERS + " \n"):
                break
        if not found:
            raise NoHeader(self.name, brief(seen))
        names = [cell.strip() for cell in found[1] if cell.strip()]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"{self.name}, line {found[0]}: two columns are named {brief(twice)}. Rename one.")
        return *found, read_past

    def _readings(self, line: str) -> Iterator[tuple[list[str], Dialect]]:
        for delimiter in self._delimiters:
            is_spaced = line.count(f"{delimiter} ") == line.count(delimiter) > 0
            dialect: Dialect = {"delimiter": delimiter, "skipinitialspace": is_spaced, "strict": True}
            with suppress(csv.Error):
                yield next(csv.reader([line], **dialect), []), dialect

    def _record(self, line: int, header: list[str], cells: list[str]) -> tuple[Place, Values | BadRow]:
        named = max(index for index, name in enumerate(header) if name.strip()) + 1
        if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
            advice = ". Put a cell that holds the separator in quotation marks" * (len(cells) > len(header))
            return Place(line), BadRow(f"it has {len(cells)} cells, and the header {len(header)}{advice}")
        if not all(map(is_text, cells)):
            return Place(line), BadRow("not UTF-8 text. Save the file as UTF-8 (in Excel, 'CSV UTF-8')")
        try:
            values = {
                name.strip() or f"column_{index}": _cell_value(name, cell, self._openings.get(plain_name(name)))
                for index, (name, cell) in enumerate(zip(header, cells, strict=False), start=1)
                if name.strip() or cell
            }
        except BadRow as error:
            return Place(line), error
        return self._spool.add(line, json.dumps(values).encode()), values


def _is_title(cells: list[str], below: list[str]) -> bool:
    """Both name a layout's columns, as a title such as "Question" does."""
    names, names_below = ({plain_name(cell) for cell in each} - {""} for each in (cells, below))
    return names <= names_below or len(names) == 1 < len(names_below) <= len(cells)


def _cell_value(name: str, cell: str, opening: str | None) -> Any:
    """Text, but for the lists and mappings that a layout needs, which are written as JSON or as Python prints them."""
    if opening and re.match(opening, cell.lstrip()):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if len(cell) <= _LONGEST_LITERAL:
                return json.loads(json.dumps(ast.literal_eval(_with_commas(cell.strip()))))
        if _MESSAGES.match(cell):
            raise BadRow(f"{brief(name)} starts as a list of messages, but is not a whole one. Write it as JSON")
    return cell or None


def _with_commas(literal: str) -> str:
    """numpy, and so pandas, prints ['a' 'b'], which Python would read as one text."""
    return _ITEM.sub(lambda item: item[1] + "," * bool(item[2]), literal)


@contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(MAX_ROW_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(before)
