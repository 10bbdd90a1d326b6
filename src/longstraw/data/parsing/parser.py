"""The parser that makes rows of a table's records."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation import version1
from longstraw.data.conversation.columns import (
    TEMPLATE_COLUMNS,
    is_sharegpt,
    read_alpaca,
    read_messages,
    read_options,
    read_prompt,
)
from longstraw.data.conversation.messages import Messages, Notices, with_reasoning_apart
from longstraw.data.notices import ignored_columns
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
from longstraw.data.parsing.layouts import (
    PER_QUESTION_COLUMNS,
    Layout,
    Question,
    could_be_row,
    find_layout,
    plain_question,
)
from longstraw.data.row import COLUMNS_LAYOUT, Row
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
    template_options: dict[str, Any]
    notices: Notices


class RowParser:
    """Makes rows in two stages: `parse` reads a record once, and `row` builds the row of one of its questions."""

    def __init__(self, config: LongStrawConfig) -> None:
        self.used_mappings: set[str] = set()  # the renamed columns that some record has had a value in
        self._config = config
        self._mapped = mappings(config)
        self._context_files = _ContextFiles()
        self._needs_no_prompt = bool(config.agent or config.environment_factory)

    def is_row(self, names: Collection[str]) -> bool:
        """Return whether a record with these columns could be a row. Readers use this to find a header."""
        # Any header will do for an agent, but an object that is no known row may still be a wrapper around the rows.
        if self._needs_no_prompt and not isinstance(names, Mapping):
            return any(name.strip() for name in names)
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
        notices: Notices = set()
        questions = layout.questions(known | self._conversation(layout, known, values, notices))
        supplied = find_supplied(known)
        if supplied and self._config.runs_episodes:
            raise BadRow("it has responses, but this run makes its own episodes")
        if supplied and len(questions) > 1:
            raise BadRow("it has responses, but asks several questions")
        questions = [self._with_overrides(question, known) for question in questions]
        columns = {}
        for name, value in (values | known).items():
            is_of_responses = plain_name(name) in _SUPPLIED_NAMES and (supplied is not None or value is None)
            if not is_of_responses:
                columns[name] = value
        options = self._template_options(layout, questions[0], known, values, notices)
        if not self._needs_no_prompt:  # or else every column is passed on
            notices |= ignored_columns(values, self._used_columns(layout, questions[0]), has_rewards=True)
        return ParsedRecord(layout.name, questions, columns, supplied, options, notices)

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
        inserted = self._inserted(question, columns | derived) if isinstance(prompt, str) else ()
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
            template_options=record.template_options,
            inserted=inserted,
        )

    def portable(self, values: Values, folder: Path | None, questions: Sequence[int] | None) -> Values:
        """Return a record as it can be saved in another folder, with only these of its questions if it has several."""
        known = known_columns(values, self._mapped)
        changes: Values = {}
        if "context_file" in known and folder:
            changes["context_file"] = str(folder / Path(as_text("context_file", known["context_file"])).expanduser())
        if questions is not None:
            changes |= {name: [known[name][index] for index in questions] for name in PER_QUESTION_COLUMNS}
        return {name: changes.get(plain_name(name), value) for name, value in values.items()}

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
        reads_alpaca = self._config.parser_version > 1 and not self._config.prompt_template
        if reads_alpaca and look_up(values, "instruction") is not None:
            candidates["instruction"] = look_up(values, "instruction")
        layout = find_layout(candidates)
        if self._config.prompt_template and (layout is None or layout.name == "text"):
            return _TEMPLATE_LAYOUT
        if self._needs_no_prompt and (layout is None or layout.name == "text" or self._hides_columns(layout)):
            text = "\n".join(f"{name}: {value}" for name, value in (values | known).items() if value is not None)
            return Layout(COLUMNS_LAYOUT, (), lambda columns: [plain_question(columns, prompt=text or " ")])
        if layout is None:
            raise BadRow(
                f"a row needs 'prompt', or 'context' and 'question'. Its columns with a value: {names_of(values)}. "
                "Name yours with prompt_column, context_column and question_column, or give a prompt_template"
            )
        return layout

    def _hides_columns(self, layout: Layout) -> bool:
        """Return whether no prompt is to be built. As in TRL, an environment decides what the model sees of a row."""
        asks_for_one = self._config.prompt_template or {"context", "question"} & self._mapped.keys()
        has_one = layout.name in ("trl", "verl", "conversations")
        return bool(self._config.environment_factory) and not (asks_for_one or has_one)

    def _conversation(self, layout: Layout, known: Values, values: Values, notices: Notices) -> Values:
        """Return the layout's "prompt" or its "messages" in the standard form, if it has either."""
        name = layout.columns[0] if layout.columns else None
        if name == "instruction":
            return {"messages": _with_bare_answer(read_alpaca(values, notices))}
        if name not in ("prompt", "messages", "conversations"):
            return {}
        if self._config.parser_version == 1:
            return {"prompt" if name == "prompt" else "messages": version1.read_column(known[name], name)}
        if name == "prompt":
            prompt = read_prompt(known[name], self._config.prompt_column, values, notices)
            if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
                notices.add("the prompt ends with a message of the assistant's, which the model is shown")
            return {"prompt": prompt}
        return {"messages": _with_bare_answer(read_messages(known[name], name, values, notices))}

    def _is_chat(self, question: Question) -> bool:
        """Return whether the question's prompt goes through the chat template."""
        if self._config.prompt_template or question.prompt is None:
            return self._config.use_chat_template
        return not isinstance(question.prompt, str)

    def _template_options(
        self, layout: Layout, question: Question, known: Values, values: Values, notices: Notices
    ) -> dict[str, Any]:
        if self._config.parser_version == 1 or not self._is_chat(question):
            return {}
        has_bare_tools = layout.name == "alpaca" or is_sharegpt(known.get("conversations") or known.get("messages"))
        try:
            return read_options(values, has_bare_tools)
        except BadRow as error:  # a column of such a name may be meant for the rewards
            notices.add(f"the chat template is given none of the row's options, as {error}")
            return {}

    def _used_columns(self, layout: Layout, question: Question) -> set[str]:
        """Return the columns that are acted on, of those that `ignored_columns` would name."""
        used = {*layout.columns, *self._mapped.values(), *template_fields(self._config.prompt_template or "")}
        if self._config.parser_version > 1 and self._is_chat(question):
            used.update(TEMPLATE_COLUMNS)
        if layout.name in ("alpaca", "conversations") and self._config.parser_version > 1:
            used.add("system")
        if layout.name == "alpaca":
            used.add("history")
        return set(map(plain_name, used))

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

    def _inserted(self, question: Question, columns: Values) -> tuple[str, ...]:
        """Return the texts that `_prompt` has put into a prompt. A whole prompt from the data is not one of them."""
        values = [question.context, question.question] if question.prompt is None else []
        if self._config.prompt_template:
            names = template_fields(self._config.prompt_template)
            values = [look_up(columns, name) for name in names if plain_name(name) != "prompt"]
        return tuple(value for value in values if isinstance(value, str))


def _with_bare_answer(messages: Messages) -> Messages:
    """Take the thinking out of the last message, which is the answer that responses are compared with."""
    return [*messages[:-1], with_reasoning_apart(messages[-1])]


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
