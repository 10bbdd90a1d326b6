"""The parser that makes rows of a table's records."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from longstraw.config.settings import LongStrawConfig
from longstraw.data.parsing.columns import (
    ROLLOUT_COLUMNS,
    as_text,
    fill_template,
    known_columns,
    look_up,
    mappings,
    names_of,
    plain_name,
    template_fields,
)
from longstraw.data.parsing.layouts import Layout, Question, could_be_row, find_layout, plain_question
from longstraw.data.parsing.messages import Messages
from longstraw.data.row import Row
from longstraw.data.supplied import SuppliedResponses, find_supplied
from longstraw.data.tables.table import BadRow, Values
from longstraw.data.tables.text import read_text
from longstraw.errors import UserError

_TEMPLATE_LAYOUT = Layout("template", (), lambda columns: [plain_question(columns)])
_SUPPLIED_NAMES = frozenset().union(*ROLLOUT_COLUMNS.values())


@dataclass(frozen=True)
class ParsedRecord:
    """A record's questions, before their prompts are built. Each prompt may repeat one long document."""

    layout: str
    questions: list[Question]
    columns: Values
    supplied: SuppliedResponses | None


class RowParser:
    """Makes rows in two stages: `parse` reads a record once, and `row` builds the row of one of its questions."""

    def __init__(self, config: LongStrawConfig) -> None:
        self.used_mappings: set[str] = set()  # the renamed columns that some record has had a value in
        self._config = config
        self._mapped = mappings(config)
        self._context_files = _ContextFiles()

    def is_row(self, names: Collection[str]) -> bool:
        """Return whether a record with these columns could be a row. Readers use this to find a header."""
        in_record = set(map(plain_name, names))
        present = set(in_record)
        for known, user_name in self._mapped.items():
            if plain_name(user_name) in in_record or plain_name(user_name.split(".")[0]) in in_record:
                present.add(known)
        fields = template_fields(self._config.prompt_template or "")
        return could_be_row(present) or any(plain_name(field.split(".")[0]) in present for field in fields)

    def parse(self, values: Values, folder: Path | None) -> ParsedRecord:
        """Find a record's layout and its questions. A `context_file` is resolved against `folder`."""
        for name, user_name in self._mapped.items():
            if look_up(values, user_name) is not None:
                self.used_mappings.add(name)
        known = self._known_columns(values, folder)
        layout = self._layout(known, values)
        questions = layout.questions(known)
        supplied = find_supplied(known)
        if supplied and len(questions) > 1:
            raise BadRow("it has responses, but asks several questions")
        questions = [self._with_overrides(question, known) for question in questions]
        columns = {}
        for name, value in (values | known).items():
            is_of_responses = plain_name(name) in _SUPPLIED_NAMES and (supplied is not None or value is None)
            if not is_of_responses:
                columns[name] = value
        return ParsedRecord(layout.name, questions, columns, supplied)

    def row(self, record: ParsedRecord, question_index: int, index: int, source: str) -> Row:
        """Build the row of one of a record's questions."""
        question = record.questions[question_index]
        derived = {"context": question.context, "question": question.question, "answer": question.answer}
        if record.layout == "verl":
            derived["ground_truth"] = look_up(record.columns, "reward_model.ground_truth")
        derived = {name: value for name, value in derived.items() if value is not None}
        # For the rewards the record's own columns win, and for a template the derived ones do.
        columns = dict(record.columns)
        for name, value in derived.items():
            if columns.get(name) is None:
                columns[name] = value
        prompt = self._prompt(question, columns | derived)
        columns.pop("prompt", None)
        if len(record.questions) > 1:
            source += f", question {question_index + 1}"
        return Row(
            index=index,
            source=source,
            prompt=prompt,
            columns=columns,
            context=question.context,
            layout=record.layout,
            answer=question.answer,
            usual_reward=question.usual_reward,
            supplied=record.supplied,
        )

    def _known_columns(self, values: Values, folder: Path | None) -> Values:
        known = known_columns(values, self._mapped)
        if "context_file" in known:
            if "context" in known:
                raise BadRow("it has both 'context' and 'context_file'")
            known["context"] = self._context_files.read(as_text("context_file", known["context_file"]), folder)
        context = known.get("context")
        if isinstance(context, str) and not context.strip():
            del known["context"]  # a blank context counts as an empty cell
        return known

    def _layout(self, known: Values, values: Values) -> Layout:
        candidates = dict(known)
        # A column that the user named as the question is the question, even beside one called 'prompt'.
        if "question" in self._mapped and "prompt" not in self._mapped and "question" in known:
            candidates.pop("prompt", None)
        layout = find_layout(candidates)
        if self._config.prompt_template and (layout is None or layout.name == "text"):
            return _TEMPLATE_LAYOUT
        if layout is None:
            raise BadRow(
                f"a row needs 'prompt', or 'context' and 'question'. Its columns with a value: {names_of(values)}. "
                "Name yours with prompt_column, context_column and question_column, or give a prompt_template"
            )
        return layout

    def _with_overrides(self, question: Question, known: Values) -> Question:
        """Apply the columns that count in every layout: `answer_column`, and a `context`."""
        if "answer" in self._mapped and "answer" in known:
            question = replace(question, answer=known["answer"])
        context = known.get("context")
        if isinstance(context, str) and question.context is None:  # it tells which rows share a document
            question = replace(question, context=context)
        return question

    def _prompt(self, question: Question, columns: Values) -> str | Messages:
        if self._config.prompt_template:
            text = fill_template(self._config.prompt_template, columns)
        elif question.prompt is not None:
            return question.prompt
        else:
            text = (question.question or "") + question.instruction
            if question.context is not None:
                text = f"{question.context}\n\n{text}"
        if self._config.use_chat_template:
            return [{"role": "user", "content": text}]
        return text


class _ContextFiles:
    """Reads the files that `context_file` names. It caches the last one, and notices one that changes during a run."""

    def __init__(self) -> None:
        self._checksums: dict[Path, int] = {}
        self._last_path: Path | None = None
        self._last_text = ""

    def read(self, name: str, folder: Path | None) -> str:
        if folder is None:
            raise BadRow("'context_file' works only in a local data file, or in rows given in Python")
        try:
            path = folder / Path(name).expanduser()
            if not path.is_file():
                raise BadRow(f"its context_file {path} is not a file")
            if path != self._last_path:
                self._last_text = read_text(path)
                self._last_path = path
                checksum = zlib.crc32(self._last_text.encode())
                if self._checksums.setdefault(path, checksum) != checksum:
                    raise BadRow(f"{path} has changed since the run began")
        except (OSError, RuntimeError, UserError) as error:
            raise BadRow(f"its context_file cannot be used: {str(error).rstrip('.')}") from None
        return self._last_text
