"""An episode's sample as the turns that the report shows."""

import json
from typing import Any, NamedTuple

from longstraw.records.lines import Line

_TURNS_AT_EACH_END = 30


class ShownTurn(NamedTuple):
    heading: str
    text: str
    is_trained: bool = False


def conversation(sample: Line) -> list[ShownTurn]:
    """Return a sample's messages, without the middle ones of a long episode. A plain response has none."""
    trained, parents = sample.get("trained_messages", ()), sample.get("message_parents")
    turns = []
    for index, message in enumerate(sample.get("messages", ())):
        heading = f"{index + 1}. {message.get('role')}"
        if index in trained:
            heading += ", trained"
        if parents and index < len(parents) and parents[index] != index - 1:
            heading += f", after {parents[index] + 1}" if parents[index] >= 0 else ", in a new conversation"
        turns.append(ShownTurn(heading, _text_of(message), index in trained))
    left_out = len(turns) - 2 * _TURNS_AT_EACH_END
    if left_out > 1:
        turns[_TURNS_AT_EACH_END:-_TURNS_AT_EACH_END] = [ShownTurn("", f"[... {left_out:,} messages ...]")]
    return turns


def _text_of(message: dict[str, Any]) -> str:
    parts = [message.get("reasoning_content"), message.get("content")]
    if message.get("tool_calls"):
        parts.append(json.dumps(message["tool_calls"], ensure_ascii=False))
    return "\n\n".join(str(part) for part in parts if part)
