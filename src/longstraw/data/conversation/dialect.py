"""The forms in which chat templates expect their messages, and how a template's own form is found."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from longstraw.data.conversation.messages import REASONING_FIELDS, Message, Messages
from longstraw.data.conversation.quoting import unique_text

QUESTION, ANSWER, FUNCTION, ARGUMENT = map(unique_text, ("question", "answer", "function", "argument"))
SAMPLE_QUESTION = {"role": "user", "content": QUESTION}
SAMPLE_ANSWER = {"role": "assistant", "content": ANSWER}
SAMPLE_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": FUNCTION, "arguments": {"key": ARGUMENT}}}],
}
SAMPLE_RESULT = {"role": "tool", "content": QUESTION}


@dataclass(frozen=True)
class Dialect:
    """How messages must differ from their standard form for one template to write them."""

    knows_developer: bool = False  # or else a developer's message is a system message
    content_as_parts: bool = False
    flat_calls: bool = False  # a call has its `name` and `arguments` itself, and no `function`
    null_content: bool = False  # a message that only calls has None as its content
    needs_call_ids: bool = False
    arguments_as_text: bool = False

    def translate(self, messages: Messages) -> Messages:
        """Return the messages as the template expects them."""
        translated = []
        unanswered_ids: list[str] = []
        for index, message in enumerate(messages):
            message = self._translate_fields(message)
            if "tool_calls" in message:
                calls = self._with_ids(message["tool_calls"], index)
                unanswered_ids = [call["id"] for call in calls if "id" in call]
                message["tool_calls"] = [self._translate_call(call) for call in calls]
            elif message["role"] == "tool" and unanswered_ids:
                message.setdefault("tool_call_id", unanswered_ids.pop(0))
            translated.append(message)
        return translated

    def _translate_fields(self, original: Message) -> Message:
        message = {name: value for name, value in original.items() if name != "weight"}
        if message["role"] == "developer" and not self.knows_developer:
            message["role"] = "system"
        if "reasoning_content" in message:
            message |= dict.fromkeys(REASONING_FIELDS, message["reasoning_content"])
        if self.null_content and "tool_calls" in message and not message["content"]:
            message["content"] = None
        elif self.content_as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _with_ids(self, calls: list[dict[str, Any]], message_index: int) -> list[dict[str, Any]]:
        """Number the calls if the template needs that, or needs it to match several results with their calls."""
        if len(calls) == 1 and not self.needs_call_ids:
            return calls
        # Mistral's ids have exactly nine characters.
        return [{"id": f"{message_index:06d}{number:03d}", **call} for number, call in enumerate(calls)]

    def _translate_call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = dict(call["function"])
        if self.arguments_as_text and not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        if self.flat_calls:
            return {name: value for name, value in call.items() if name != "function"} | function
        return {**call, "function": function}


def find_dialect(source: str, try_render: Callable[[Messages], str]) -> Dialect:
    """Return the plainest dialect in which a template writes most of a sample. `try_render` gives "" on failure."""
    dialect = Dialect(knows_developer="developer" in source)
    as_parts = replace(dialect, content_as_parts=True)
    if QUESTION not in try_render([SAMPLE_QUESTION]) and QUESTION in try_render(as_parts.translate([SAMPLE_QUESTION])):
        dialect = as_parts

    def parts_written(candidate: Dialect) -> tuple[bool, bool]:
        text = try_render(candidate.translate([SAMPLE_QUESTION, SAMPLE_CALL]))
        is_python_repr = "'key'" in text
        return FUNCTION in text, ARGUMENT in text and not is_python_repr

    candidates = []
    for flat, null, ids, as_text in product((False, True), repeat=4):
        candidates.append(
            replace(dialect, flat_calls=flat, null_content=null, needs_call_ids=ids, arguments_as_text=as_text)
        )
    return max(candidates, key=parts_written)
