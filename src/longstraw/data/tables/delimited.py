"""The reader of CSV and TSV files, as people and spreadsheets save them."""

import ast
import csv
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from longstraw.data.parsing.columns import STRUCTURED_COLUMNS, plain_name
from longstraw.data.tables.spool import Spool
from longstraw.data.tables.table import MAX_ROW_BYTES, BadRow, IsRow, Locator, Record, Values
from longstraw.data.tables.text import BYTE_ORDER_MARK, is_text, open_text
from longstraw.errors import UserError, brief

MOST_LINES_ABOVE_HEADER = 30
_DELIMITERS = ",;\t|"
_MAX_HEADER_CHARACTERS = 2**16
_MAX_LITERAL_CHARACTERS = 2**24
# For each column, how a cell starts if it holds a list or a mapping. A prompt or an answer such as [1, 2] is text.
_OPENINGS = {
    **dict.fromkeys(STRUCTURED_COLUMNS, r"[\[{]"),
    **dict.fromkeys(("prompt", "completion"), r"\[\s*\{"),
    "answer": r"""\[\s*['"]""",
}
_MESSAGES_OPENING = re.compile(r"""\s*\[\s*\{\s*['"](?:role|content|from)['"]\s*:""")
# A quoted string or a closing brace, and the gap after it if another item follows with no comma.
_ITEM_AND_GAP = re.compile(r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|\})(\s+(?=['"{]))?""")
# For each decimal mark, the numbers that can have no other: 1250,5 and 0,125 and 1.250.000, but not 1,250.
_SHOWS_MARK = {
    mark: re.compile(
        rf"[^\d(\[]*(?:[\d\s'\u2019{other}]+[{mark}](?:\d\d?|\d{{4,}})(?:[eE][+-]?\d+)?"
        rf"|(?:0|\d[\d\s'\u2019{other}]{{3,}})[{mark}]\d{{3}}|\d{{1,3}}(?:[{other}]\d{{3}}){{2,}})\D*"
    )
    for mark, other in (",.", ".,")
}
_MAX_NUMBER_CHARACTERS = 40


class NoHeader(UserError):
    """No line of the file names the columns that are wanted."""

    def __init__(self, name: str, first_line: str) -> None:
        super().__init__(
            f"{name} has no header that names 'prompt', 'question' or another known layout's columns. It starts "
            f"{first_line}. Add a header, or name your columns with prompt_column, question_column and the like."
        )
        self.first_line = first_line


class _Header(NamedTuple):
    line: int
    cells: list[str]
    dialect: dict[str, Any]  # the arguments of `csv.reader` that split it into these cells


class Delimited:
    """A CSV or TSV file. Its separator is found from its header, and each row is copied to the spool as JSON."""

    unit = "line"

    def __init__(
        self, path: Path, spool: Spool, is_row: IsRow, mapped: Mapping[str, str], usual_delimiter: str
    ) -> None:
        """`mapped` gives the user's names for known columns. `usual_delimiter` wins if several split equally well."""
        self.name = str(path)
        self.path = path.absolute()
        self._spool = spool
        self._is_row = is_row
        self._delimiters = usual_delimiter + _DELIMITERS.replace(usual_delimiter, "")
        self._openings = _openings_with(mapped)
        self._answer_columns = {plain_name(mapped["answer"])} if "answer" in mapped else {"answer", "answers"}
        self._delimiter = usual_delimiter
        self._shown_marks: Counter[str] = Counter()

    @property
    def decimal_mark(self) -> str | None:
        """Return the mark with which to read an answer such as 1,250, or None if nothing suggests a decimal comma.

        Spreadsheets that write decimal commas separate cells by semicolons, but so do other programs. So the mark is a
        comma only if the answers that `scan` has seen show it, and never in a file that is separated by commas.
        """
        shows_commas = self._shown_marks[","] > self._shown_marks["."]
        if shows_commas and self._delimiter != ",":
            return ","
        return "." if self._shown_marks[","] or self._delimiter == ";" else None

    def scan(self) -> Iterator[Record]:
        with open_text(self.path) as text, _allowing_long_cells():
            lines = iter(lambda: text.stream.readline(MAX_ROW_BYTES + 1), "")
            first_line = next(lines, "").lstrip(BYTE_ORDER_MARK)
            header, lookahead = self._find_header(chain([first_line], lines))
            self._delimiter = header.dialect["delimiter"]
            reader = csv.reader(chain(lookahead, lines), **header.dialect)
            line = header.line + 1  # the line on which the next row starts
            try:
                for cells in reader:
                    if any(cell.strip() for cell in cells) and cells != header.cells:
                        yield self._record(line, header.cells, cells, text.fraction_done())
                    line = header.line + reader.line_num + 1
            except csv.Error as error:  # after this, nothing tells where the next row begins
                raise UserError(
                    f"{self.name}, line {line}: not valid CSV ({error}). A cell that starts with a quotation mark must "
                    "end with one, and have those inside it doubled."
                ) from None

    def load(self, locator: Locator) -> Values:
        return json.loads(self._spool.read(locator))

    def _find_header(self, lines: Iterator[str]) -> tuple[_Header, list[str]]:
        """Return the header, and the lines after it that had to be read to be sure of it.

        The header is the first line whose cells name a layout's columns, unless that is a title above the real one.
        """
        header = None
        lookahead: list[str] = []
        first_text = ""
        for number, line in enumerate(islice(lines, MOST_LINES_ABOVE_HEADER + 1), start=1):
            first_text = first_text or line.strip()
            lookahead.append(line)
            candidate = self._as_header(number, line)
            if candidate and (header is None or _is_title(header.cells, candidate.cells)):
                header = candidate
                lookahead = []
            elif header and line.strip(_DELIMITERS + " \n"):
                break
        if header is None:
            raise NoHeader(self.name, brief(first_text))
        names = [cell.strip() for cell in header.cells if cell.strip()]
        for name in names:
            if names.count(name) > 1:
                raise UserError(f"{self.name}, line {header.line}: two columns are named {brief(name)}. Rename one.")
        return header, lookahead

    def _as_header(self, number: int, line: str) -> _Header | None:
        """Split a line so that it names a layout's columns. If several separators do, take the one with most cells."""
        if len(line) >= _MAX_HEADER_CHARACTERS:
            return None
        candidates = []
        for delimiter in self._delimiters:
            is_spaced = delimiter in line and line.count(f"{delimiter} ") == line.count(delimiter)
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_spaced, "strict": True}
            try:
                cells = next(csv.reader([line], **dialect), [])
            except csv.Error:
                continue
            if self._is_row(cells):
                candidates.append(_Header(number, cells, dialect))
        return max(candidates, key=lambda header: len(header.cells), default=None)

    def _record(self, line: int, header: list[str], cells: list[str], fraction_done: float) -> Record:
        try:
            values = self._values(header, cells)
        except BadRow as error:
            return Record(Locator(line), error, fraction_done)
        self._count_decimal_marks(values)
        return Record(self._spool.add(line, json.dumps(values).encode()), values, fraction_done)

    def _count_decimal_marks(self, values: Values) -> None:
        for name, value in values.items():
            if plain_name(name) in self._answer_columns and isinstance(value, str):
                self._shown_marks.update(shown_decimal_marks(value))

    def _values(self, header: list[str], cells: list[str]) -> Values:
        """Pair a row's cells with the header's names. Empty cells may trail either."""
        last_named = max(index for index, name in enumerate(header) if name.strip())
        if len(cells) <= last_named or any(cell.strip() for cell in cells[len(header) :]):
            problem = f"it has {len(cells)} cells, and the header {len(header)}"
            if len(cells) > len(header):
                problem += ". Put a cell that holds the separator in quotation marks"
            raise BadRow(problem)
        if not all(map(is_text, cells)):
            raise BadRow("not UTF-8 text. Save the file as UTF-8 (in Excel, 'CSV UTF-8')")
        values = {}
        for number, (name, cell) in enumerate(zip(header, cells, strict=False), start=1):
            if name.strip() or cell:
                column = name.strip() or f"column_{number}"
                values[column] = _cell_value(name, cell, self._openings.get(plain_name(name)))
        return values


def shown_decimal_marks(answer: str) -> list[str]:
    """Return the decimal mark of an answer that is a number and can have no other, as a list of one or none."""
    number = answer.rpartition("####")[2]
    if len(number) > _MAX_NUMBER_CHARACTERS:
        return []
    return [mark for mark, pattern in _SHOWS_MARK.items() if pattern.fullmatch(number)]


def _openings_with(mapped: Mapping[str, str]) -> dict[str, str]:
    """Extend `_OPENINGS` to the user's own column names."""
    openings = dict(_OPENINGS)
    for user_name in mapped.values():
        if "." in user_name:  # `a.b` is a field, so the column `a` holds a mapping
            openings[plain_name(user_name.split(".")[0])] = r"\{"
    for known, user_name in mapped.items():
        if known in _OPENINGS:
            openings[plain_name(user_name)] = _OPENINGS[known]
    return openings


def _is_title(cells: list[str], below: list[str]) -> bool:
    """Return whether the first of two possible headers is only a title, such as "Question"."""
    names = set(map(plain_name, cells)) - {""}
    names_below = set(map(plain_name, below)) - {""}
    is_padded_word = len(names) == 1 and 1 < len(names_below) <= len(cells)  # a spreadsheet pads it with separators
    return names <= names_below or is_padded_word


def _cell_value(name: str, cell: str, opening: str | None) -> Any:
    """Return a cell as text, or None if it is empty.

    A cell that starts with `opening` is read as a list or a mapping, written as JSON or as Python prints it.
    """
    if opening and re.match(opening, cell.lstrip()):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if len(cell) <= _MAX_LITERAL_CHARACTERS:
                literal = ast.literal_eval(_with_commas(cell.strip()))
                return json.loads(json.dumps(literal))  # the value as it will come back from the spool
        if _MESSAGES_OPENING.match(cell):
            raise BadRow(f"{brief(name)} starts as a list of messages, but is not a whole one. Write it as JSON")
    return cell or None


def _with_commas(literal: str) -> str:
    """Put commas between list items. numpy, and so pandas, prints ['a' 'b'], which Python would read as one string."""

    def replacement(match: re.Match[str]) -> str:
        item, gap = match.groups()
        return f"{item}," if gap else item

    return _ITEM_AND_GAP.sub(replacement, literal)


@contextmanager
def _allowing_long_cells() -> Iterator[None]:
    previous_limit = csv.field_size_limit(MAX_ROW_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)
