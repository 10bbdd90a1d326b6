"""A row, and making rows of a record."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.parsing.columns import (
    ROLLOUT_COLUMNS,
    as_text,
    fill,
    known_columns,
    look_up,
    mappings,
    names_of,
    plain_name,
    template_fields,
)
from longstraw.data.parsing.layouts import Layout, Question, could_be_row, find_layout, plain_question
from longstraw.data.parsing.messages import Messages
from longstraw.data.supplied import SuppliedResponses, find_supplied
from longstraw.data.tables.table import BadRow, Values
from longstraw.data.tables.text import read_text
from longstraw.errors import UserError

_TEMPLATE = Layout("template", (), lambda columns: [plain_question(columns)])
_ROLLOUT_NAMES = frozenset().union(*ROLLOUT_COLUMNS.values())


@dataclass(frozen=True)
class Row:
    """One prompt. A record with several questions makes several rows."""

    index: int  # from 0, over all files
    source: str  # file and line, for messages
    prompt: str | Messages
    columns: dict[str, Any]  # for the rewards: all but `prompt` and the rollouts
    context: str | None = None  # its document, where the layout marks one
    layout: str = "trl"
    answer: Any = None
    usual_reward: str | None = None
    rollouts: SuppliedResponses | None = None

    @property
    def texts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else [m.get("content") or "" for m in self.prompt]

    @property
    def document(self) -> str:
        """The part of the prompt whose middle may be cut."""
        shown = self.context and any(self.context.strip() in text for text in self.texts)
        return self.context if self.context and shown else max(self.texts, key=len)


@dataclass(frozen=True)
class Parsed:
    """A record, which may ask many questions of one document. Their prompts are made one at a time."""

    layout: str
    questions: list[Question]
    columns: Values
    rollouts: SuppliedResponses | None


class RowMaker:
    def __init__(self, config: LongStrawConfig) -> None:
        self._config, self._mapped = config, mappings(config)
        self._checksums: dict[Path, int] = {}
        self._last_document: tuple[Path, str] | None = None
        self.used_mappings: set[str] = set()

    def is_row(self, names: Collection[str]) -> bool:
        plain = set(map(plain_name, names))
        plain |= {
            known for known, own in self._mapped.items() if {plain_name(own), plain_name(own.split(".")[0])} & plain
        }
        fields = template_fields(self._config.prompt_template or "")
        return could_be_row(plain) or any(plain_name(field.split(".")[0]) in plain for field in fields)

    def parse(self, values: Values, folder: Path | None) -> Parsed:
        """`folder` is the data file's, against which `context_file` is resolved."""
        self.used_mappings |= {known for known, own in self._mapped.items() if look_up(values, own) is not None}
        known = known_columns(values, self._mapped)
        if "context_file" in known:
            if "context" in known:
                raise BadRow("it has both 'context' and 'context_file'")
            known["context"] = self._document(as_text("context_file", known["context_file"]), folder)
        if isinstance(context := known.get("context"), str) and not context.strip():
            del known["context"]  # as an empty cell is
        # A column that the user named as the question is the question, even beside one called 'prompt'.
        is_asked = "question" in self._mapped and "prompt" not in self._mapped and "question" in known
        layout = find_layout({name: value for name, value in known.items() if not (is_asked and name == "prompt")})
        if self._config.prompt_template and (layout is None or layout.name == "text"):
            layout = _TEMPLATE
        if layout is None:
            raise BadRow(
                f"a row needs 'prompt', or 'context' and 'question'. Its columns with a value: {names_of(values)}. "
                "Name yours with prompt_column, context_column and question_column, or give a prompt_template"
            )
        questions, rollouts = layout.questions(known), find_supplied(known)
        if rollouts and len(questions) > 1:
            raise BadRow("it has responses, but asks several questions")
        if "answer" in self._mapped and "answer" in known:
            questions = [replace(question, answer=known["answer"]) for question in questions]
        if isinstance(context := known.get("context"), str):  # in any layout, it tells which rows share a document
            questions = [replace(one, context=context) if one.context is None else one for one in questions]
        columns = {
            name: value
            for name, value in (values | known).items()
            if not (plain_name(name) in _ROLLOUT_NAMES and (rollouts or value is None))
        }
        return Parsed(layout.name, questions, columns, rollouts)

    def row(self, parsed: Parsed, part: int, index: int, source: str) -> Row:
        asked = parsed.questions[part]
        derived = {"context": asked.context, "question": asked.question, "answer": asked.answer}
        if parsed.layout == "verl":
            derived["ground_truth"] = look_up(parsed.columns, "reward_model.ground_truth")
        derived = {name: value for name, value in derived.items() if value is not None}
        columns = parsed.columns | {name: v for name, v in derived.items() if parsed.columns.get(name) is None}
        prompt = self._prompt(asked, columns | derived)
        columns.pop("prompt", None)
        source += f", question {part + 1}" if len(parsed.questions) > 1 else ""
        return Row(
            index,
            source,
            prompt,
            columns,
            asked.context,
            parsed.layout,
            asked.answer,
            asked.usual_reward,
            parsed.rollouts,
        )

    def _prompt(self, asked: Question, columns: Values) -> str | Messages:
        if self._config.prompt_template:
            text = fill(self._config.prompt_template, columns)
        elif asked.prompt is not None:
            return asked.prompt
        else:
            text = "".join(
                [f"{asked.context}\n\n" if asked.context is not None else "", asked.question or "", asked.closing]
            )
        return [{"role": "user", "content": text}] if self._config.use_chat_template else text

    def _document(self, name: str, folder: Path | None) -> str:
        if folder is None:
            raise BadRow("'context_file' works only in a local data file, or in rows given in Python")
        try:
            path = folder / Path(name).expanduser()
            if not path.is_file():
                raise BadRow(f"its context_file {path} is not a file")
            if not self._last_document or self._last_document[0] != path:
                self._last_document = path, read_text(path)
                checksum = zlib.crc32(self._last_document[1].encode())
                if self._checksums.setdefault(path, checksum) != checksum:
                    raise BadRow(f"{path} has changed since the run began")
        except (OSError, RuntimeError, UserError) as error:
            raise BadRow(f"its context_file cannot be used: {str(error).rstrip('.')}") from None
        return self._last_document[1]
