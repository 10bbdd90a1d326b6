"""Reading chat messages, in the forms of OpenAI, ShareGPT and other trainers, into one form.

A message has a `role` and a string `content`. The assistant's may have `reasoning_content` and `tool_calls`, and has
`weight` 0 if it is not to be trained. A call is `{"type": "function", "function": {"name", "arguments"}}`, whose
arguments are a mapping. Other fields are passed on, since a chat template may read them.
"""

import json
import re
from contextlib import suppress
from typing import Any

from longstraw.data.parsing.columns import as_text
from longstraw.data.tables.table import BadRow, Struct
from longstraw.errors import brief

Message = dict[str, Any]
Messages = list[Message]
Notices = set[str]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")
_CALL_ROLE = "function_call"  # ShareGPT gives a call a turn of its own
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys((_CALL_ROLE, "tool_call"), _CALL_ROLE),
    **{role: role for role in STANDARD_ROLES},
}
_MARKS = ("weight", "step_loss_mask", "loss_mask", "loss", "train", "training")  # each says whether a turn is trained
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](?:role|content|from|value)['"]\s*:""")
_ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")
_CALL_FIELDS = frozenset(("type", "function", "name", *_ARGUMENT_FIELDS))
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "video", "audio", "input_audio", "file")


def text_or_list(value: Any, name: str) -> str | list[Any]:
    """Return the column `name` as a string or a list, neither of which may be empty."""
    if isinstance(value, dict | bool):
        raise BadRow(f"'{name}' must be a string or a list of messages, not {brief(value)}")
    given = value if isinstance(value, list) else as_text(name, value)
    if not given:
        raise BadRow(f"'{name}' is empty")
    return given


def text_or_messages(value: Any, name: str, notices: Notices) -> str | Messages:
    """Validate the column `name`, and return it as a string or as messages."""
    given = text_or_list(value, name)
    if isinstance(given, str):
        if _WRITTEN_MESSAGES.match(given):
            notices.add(f"'{name}' is a string that looks like a list of messages. It is taken as plain text")
        return given
    messages: Messages = []
    for number, fields in enumerate(without_absent_fields(given), start=1):
        where = f"message {number} of '{name}'"
        message = _read_message(fields, where, notices)
        if message["role"] != _CALL_ROLE:
            messages += _with_results_apart(message, where, notices)
        elif messages and messages[-1]["role"] == "assistant" and not message["content"]:
            _add_calls(messages[-1], message, notices)
        else:
            messages.append({**message, "role": "assistant"})
    return messages


def as_messages(part: str | Messages, role: str) -> Messages:
    """Return messages as they are, and a string as one message with this role."""
    return [{"role": role, "content": part}] if isinstance(part, str) else part


def without_absent_fields(value: Any) -> Any:
    """Drop the fields that Arrow has added, as None, to give every struct of a column the fields of all."""
    if isinstance(value, list):
        return [without_absent_fields(item) for item in value]
    if not isinstance(value, dict):
        return value
    is_struct = isinstance(value, Struct)
    return {key: without_absent_fields(item) for key, item in value.items() if not (is_struct and item is None)}


def from_json(value: Any) -> Any:
    """Return what a string holds as JSON. Any other string, and any other value, is returned as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def is_trained(message: Message) -> bool:
    """Return whether it is the assistant's, and not marked or empty. An empty answer is more likely a gap."""
    if message["role"] != "assistant" or message.get("weight") == 0:
        return False
    return any(message.get(field) for field in ("content", "reasoning_content", "tool_calls"))


def with_reasoning_apart(message: Message) -> Message:
    """Return an assistant's message with the `<think>` block that opens its content as its `reasoning_content`."""
    block, closing_tag, answer = message["content"].partition("</think>")
    has_block = closing_tag and block.lstrip().startswith("<think>")
    if message["role"] != "assistant" or "reasoning_content" in message or not has_block:
        return message
    apart = {**message, "content": answer.lstrip()}
    if thought := block.partition("<think>")[2].strip():
        apart["reasoning_content"] = thought
    return apart


def _add_calls(answer: Message, call_turn: Message, notices: Notices) -> None:
    """Join ShareGPT's turn of calls to the assistant's message before it, with which the model would draw it."""
    answer.setdefault("tool_calls", []).extend(call_turn["tool_calls"])
    if answer.get("weight") != call_turn.get("weight"):
        answer["weight"] = 0
        notices.add("a tool call and the text before it are one turn, but only one is marked as trained. Neither is")


def _with_results_apart(message: Message, where: str, notices: Notices) -> Messages:
    """Split Gemma's one message of calls, `tool_responses` and answer into the messages that it stands for."""
    results = from_json(message.pop("tool_responses", None))
    if not results:
        return [message]
    if not isinstance(results, list) or not all(isinstance(result, dict) for result in results):
        raise BadRow(f"{where} needs a list of mappings as its 'tool_responses', not {brief(results)}")
    messages = []
    if "tool_calls" in message:
        messages.append({**message, "content": ""})
        message = {name: value for name, value in message.items() if name not in ("tool_calls", "reasoning_content")}
    for result in results:
        fields = {"role": "tool", "name": result.get("name"), "content": result.get("response")}
        messages.append(_read_message(fields, f"a tool's response in {where}", notices))
    if message["content"]:
        messages.append(message)
    return messages


def _read_message(given: Any, where: str, notices: Notices) -> Message:
    fields = {}
    if isinstance(given, dict):
        fields = {str(key): value for key, value in given.items() if value not in (None, [])}
    role = _pop_first(fields, ("role", "from"))
    if not isinstance(role, str):
        raise BadRow(f"{where} needs a 'role' and a 'content', but is {brief(given)}")
    role = _ROLES.get(role.strip().lower(), role)
    content = _pop_first(fields, ("content", "value", "refusal"))
    if role == "tool" and content is None and [] in (given.get("content"), given.get("value")):
        content = "[]"  # a search that found nothing
    reasoning = _pop_first(fields, REASONING_FIELDS)
    calls = _pop_first(fields, ("tool_calls", "function_call"))
    weight = _pop_first(fields, _MARKS)
    if role == _CALL_ROLE and calls is None:
        content, calls = _split_call_turn(content, where)
    if isinstance(content, list) and all(map(_is_part, content)):
        content, reasoning_in_parts = _join_parts(content, where)
        reasoning = reasoning or reasoning_in_parts
    if role == "tool" and isinstance(content, list | dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list | dict) or (content is None and not (calls or reasoning or "tool_responses" in fields)):
        raise BadRow(f"{where} needs a string as its 'content'")

    message = {"role": role, "content": as_text("content", "" if content is None else content), **fields}
    if reasoning:
        message["reasoning_content"] = as_text("reasoning_content", reasoning)
    if calls:
        message["tool_calls"] = _read_calls(calls, where, notices)
    if weight is not None:
        message |= _read_mark(weight, role, where, notices)
    return message


def _pop_first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Remove the fields that are other names for one thing, and return the first of their values."""
    values = [fields.pop(name) for name in names if name in fields]
    return next((value for value in values if value != ""), values[0] if values else None)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in (*_TEXT_PARTS, *_MEDIA_PARTS, "thinking")


def _join_parts(parts: list[dict[str, Any]], where: str) -> tuple[str, str]:
    """Return the text and the reasoning of a content that is a list of typed parts."""
    text = reasoning = ""
    for part in parts:
        if part["type"] in _MEDIA_PARTS:
            raise BadRow(f"{where} needs a string as its 'content', as the model is given no {part['type']}")
        if part["type"] == "thinking":
            reasoning += as_text("thinking", part.get("thinking"))
        else:
            text += as_text("text", part.get("text"))
    return text, reasoning


def _split_call_turn(value: Any, where: str) -> tuple[str, Any]:
    """Return the thinking block and the calls of a `function_call` turn, whose text is JSON after any such block."""
    thought = ""
    if isinstance(value, str) and value.lstrip().startswith("<think>"):
        reasoning, closing_tag, value = value.partition("</think>")
        thought = reasoning + closing_tag
    calls = from_json(value)
    if not calls or not isinstance(calls, list | dict):
        raise BadRow(f"{where} is a function call, so it must hold JSON with a 'name', not {brief(value)}")
    return thought, calls


def _read_calls(given: Any, where: str, notices: Notices) -> list[dict[str, Any]]:
    given = from_json(given)
    calls = []
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function") or call if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow(f"{where} has a tool call with no 'name': {brief(call)}")
        arguments = _read_arguments(_pop_first(_without_nulls(function), _ARGUMENT_FIELDS), notices)
        if not arguments:
            for key in _without_nulls(function).keys() - _CALL_FIELDS - {"id", "index", "call_id"}:
                notices.add(f"a tool call has no 'arguments', and its field {brief(key)} is not taken for them")
        others = {key: value for key, value in _without_nulls(call).items() if key not in _CALL_FIELDS}
        calls.append({**others, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _read_arguments(given: Any, notices: Notices) -> Any:
    arguments = from_json(from_json(given))  # some writers encode OpenAI's JSON text once more
    if arguments in (None, "", []):
        return {}
    if isinstance(arguments, list) and all(isinstance(item, tuple) for item in arguments):  # an Arrow map
        return dict(arguments)
    if isinstance(arguments, dict):
        if isinstance(given, dict) and None in arguments.values():
            notices.add("a tool call has a null argument, which is kept. Exporting from Parquet or a Dataset adds such")
        return arguments
    notices.add("a tool call's arguments are not a JSON object, and go to the chat template as they are")
    return given


def _read_mark(weight: Any, role: str, where: str, notices: Notices) -> Message:
    """Return the field that a message's mark becomes."""
    if weight not in (0, 1):
        raise BadRow(f"{where} must be marked as trained or not with 1 or 0, not {brief(weight)}")
    if role in ("assistant", _CALL_ROLE):
        return {} if weight else {"weight": 0}
    if weight:
        notices.add(f"a {brief(role)} message is marked as trained, but only the assistant's are")
    return {}
