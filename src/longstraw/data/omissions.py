"""Warnings about what the rows hold and the model will not see, or will see and should not."""

from collections.abc import Iterator
from typing import Any

from longstraw.data.parsing.columns import plain_name, template_fields
from longstraw.data.row import Row
from longstraw.data.rows import Rows
from longstraw.errors import brief

_BARE_LAYOUTS = ("question", "gsm8k")
_MEANT_TO_BE_READ = frozenset(
    "article body choices content contexts conversations doc document documents input messages options paragraph "
    "paragraphs passage passages story system text".split()
)


def omissions(rows: Rows, template: str | None) -> Iterator[str]:
    if template:
        if "answer" in map(plain_name, template_fields(template)):
            yield "prompt_template has {answer}, so the model is shown the answer. For the word, write {{answer}}."
        return
    first = rows[0]
    if first.context and not _is_shown(first.context, first):
        yield f"{first.source} has a whole prompt, so its 'context' goes to the rewards only. The model never sees it."
    has_contexts = rows.layouts["document"] or "context" in map(plain_name, rows.columns)
    if has_contexts and (count := sum(rows.layouts[name] for name in _BARE_LAYOUTS)):
        yield f"{count:,} of {len(rows):,} rows of {rows.location} have no context. Their prompt is the question alone."
    is_made = first.layout in (*_BARE_LAYOUTS, "document")
    for name, value in first.columns.items():
        if plain_name(name) in ("image", "images") and value:
            yield f"{first.source} has {brief(name)}, but the model is given text alone."
        elif is_made and plain_name(name) in _MEANT_TO_BE_READ and not _is_shown(value, first):
            yield (
                f"{first.source} has {brief(name)}, which is not in its prompt. If the model should see it, set "
                "context_column, prompt_column or prompt_template."
            )


def _is_shown(value: Any, row: Row) -> bool:
    if isinstance(value, list):
        return all(_is_shown(item, row) for item in value)
    return value is None or any(str(value).strip() in text for text in row.texts)
