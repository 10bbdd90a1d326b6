"""Native rows: a prompt, and the columns that go to the reward functions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from longstraw.data.jsonl import JsonLinesFile, Line, find_files
from longstraw.errors import UserError, brief

Messages = list[dict[str, Any]]

_KNOWN_COLUMNS = ("prompt", "context", "question", "answer")


@dataclass(frozen=True)
class Row:
    index: int  # from 0, over all files, not counting blank lines
    source: str  # file and line, for messages
    prompt: str | Messages
    document: str  # the part of the prompt whose middle may be cut
    columns: dict[str, Any]  # all but `prompt`


class Rows:
    """The rows of a file or folder. All are checked at once; each is read again when it is needed."""

    def __init__(self, location: str, setting: str) -> None:
        self.location = location
        self._lines: list[Line] = []
        self._blank: dict[str, None] = {}  # a column that only some rows have is None in the others
        self.files = find_files(location, setting)
        for path in self.files:
            for line, values in JsonLinesFile(path).rows():
                self._blank |= dict.fromkeys(_to_row(len(self._lines), str(line), values).columns)
                self._lines.append(line)
        if not self._lines:
            raise UserError(f"{setting} {location} holds no rows.")

    @property
    def columns(self) -> list[str]:
        return list(self._blank)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Row:
        line = self._lines[index]
        row = _to_row(index, str(line), line.load())
        for name in self._blank:
            row.columns.setdefault(name)
        return row

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))


def _to_row(index: int, source: str, values: dict[str, Any]) -> Row:
    try:
        columns = _with_known_names(values)
        layout = next((build for needed, build in _LAYOUTS if all(columns.get(c) is not None for c in needed)), None)
        if layout is None:
            found = ", ".join(brief(name, 30) for name, value in values.items() if value is not None) or "none"
            raise ValueError(f"a row needs 'prompt', or 'context' and 'question'. Its columns with a value: {found}")
        prompt, document = layout(columns)
    except ValueError as error:
        raise UserError(f"{source}: {error}.") from None
    columns.pop("prompt", None)
    return Row(index, source, prompt, document, columns)


def _with_known_names(values: dict[str, Any]) -> dict[str, Any]:
    """`Answer` is found as `answer`, and stays under its own name too."""
    columns = dict(values)
    for name in _KNOWN_COLUMNS:
        spellings = [key for key in values if key.strip().lower() == name]
        if name in values or not spellings:
            continue
        if len(spellings) > 1:
            raise ValueError(f"both {spellings[0]!r} and {spellings[1]!r} could be the {name}; rename one")
        columns[name] = values[spellings[0]]
    return columns


def _prompt_layout(columns: dict[str, Any]) -> tuple[str | Messages, str]:
    prompt = columns["prompt"]
    if not isinstance(prompt, str | list):
        raise ValueError(f"'prompt' must be a string or a list of messages, not {brief(prompt)}")
    if not prompt:
        raise ValueError("'prompt' is empty")
    if isinstance(prompt, str):
        return prompt, prompt
    for number, message in enumerate(prompt, start=1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise ValueError(f"message {number} of 'prompt' needs a 'role' and a 'content', but is {brief(message)}")
        if not (isinstance(message.get("content"), str) or message.get("tool_calls")):
            raise ValueError(f"message {number} of 'prompt' needs a string as its 'content'")
    return prompt, max((message.get("content") or "" for message in prompt), key=len)


def _document_layout(columns: dict[str, Any]) -> tuple[Messages, str]:
    for name in ("context", "question"):
        if not isinstance(columns[name], str):
            raise ValueError(f"'{name}' must be a string, not {brief(columns[name])}")
    if not columns["question"].strip():
        raise ValueError("'question' is empty")
    return [{"role": "user", "content": f"{columns['context']}\n\n{columns['question']}"}], columns["context"]


# The columns that mark a layout, and how it makes its prompt and document. The first that fits is used.
_LAYOUTS: tuple[tuple[tuple[str, ...], Callable[[dict[str, Any]], tuple[str | Messages, str]]], ...] = (
    (("prompt",), _prompt_layout),
    (("context", "question"), _document_layout),
)
