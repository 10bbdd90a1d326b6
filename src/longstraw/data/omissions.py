"""Warnings about text that a prompt leaves out but probably should hold, and about answers that it shows."""

from collections.abc import Iterator
from typing import Any

from longstraw.data.parsing.columns import plain_name, template_fields
from longstraw.data.row import Row
from longstraw.data.rows import Rows
from longstraw.errors import brief

_LAYOUTS_WITHOUT_CONTEXT = ("question", "gsm8k")
_COLUMNS_MEANT_TO_BE_READ = frozenset(
    "article body choices content contexts doc document documents input instruction options paragraph "
    "paragraphs passage passages story text".split()
)


def omissions(rows: Rows, template: str | None) -> Iterator[str]:
    """Yield the warnings for a data set and its `prompt_template`. Only the first row's columns are examined."""
    if template:
        if "answer" in map(plain_name, template_fields(template)):
            yield "prompt_template has {answer}, so the model is shown the answer. For the word, write {{answer}}."
        return
    first = rows[0]
    if first.context and not _is_in_prompt(first.context, first):
        yield f"{first.source} has a whole prompt, so its 'context' goes to the rewards only. The model never sees it."
    some_have_context = rows.layouts["document"] > 0 or "context" in map(plain_name, rows.columns)
    count = sum(rows.layouts[name] for name in _LAYOUTS_WITHOUT_CONTEXT)
    if some_have_context and count:
        yield f"{count:,} of {len(rows):,} rows of {rows.location} have no context. Their prompt is the question alone."
    prompt_is_built = first.layout in (*_LAYOUTS_WITHOUT_CONTEXT, "document", "alpaca")
    for name, value in first.columns.items():
        if prompt_is_built and plain_name(name) in _COLUMNS_MEANT_TO_BE_READ and not _is_in_prompt(value, first):
            yield (
                f"{first.source} has {brief(name)}, which is not in its prompt. If the model should see it, set "
                "context_column, prompt_column or prompt_template."
            )


def _is_in_prompt(value: Any, row: Row) -> bool:
    if value is None:
        return True
    if isinstance(value, list):
        return all(_is_in_prompt(item, row) for item in value)
    return any(str(value).strip() in text for text in row.texts)
