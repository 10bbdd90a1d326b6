"""The columns that belong to a conversation beside its messages: its system prompt, its tools and its options."""

from dataclasses import dataclass, field
from typing import Any

from longstraw.data.conversation.messages import (
    Messages,
    Notices,
    from_json,
    text_or_messages,
    without_absent_fields,
)
from longstraw.data.parsing.columns import as_text, look_up, plain_name
from longstraw.data.tables.table import BadRow, Values
from longstraw.errors import brief

TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs", "enable_thinking")
# These arguments of `apply_chat_template` are not variables of the template, so they are not a row's to set.
_RESERVED_OPTIONS = frozenset(
    """conversation messages chat_template add_generation_prompt continue_final_message tokenize padding truncation
    max_length return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs sanitize_control_tokens
    """.split()
)
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclass(frozen=True)
class Conversation:
    """Messages, with the arguments that their row adds for the chat template, such as `tools`."""

    messages: Messages
    options: dict[str, Any] = field(default_factory=dict)


def read_messages(value: Any, name: str, record: Values, notices: Notices) -> Messages:
    """Read a column that holds a whole conversation. The record's `system` opens it, unless it has its own."""
    messages = text_or_messages(from_json(value), name, notices)
    if isinstance(messages, str):
        raise BadRow(f"'{name}' must be a list of messages, not {brief(messages)}")
    system = _text(record, "system")
    if not system.strip():
        return messages
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"].strip() != system.strip():
        notices.add("the column 'system' is ignored, as the messages begin with another system message")
    return messages


def read_alpaca(record: Values, notices: Notices) -> Messages:
    """Read Alpaca's `instruction`, `input` and `output`, with LLaMA-Factory's `system` and `history`."""
    history = from_json(look_up(record, "history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow(f"'history' must be a JSON list of [question, answer] pairs, not {brief(history)}")
    question = instruction_with_input(record)
    if not question.strip():
        raise BadRow("'instruction' is empty")
    turns = []
    for earlier_question, earlier_answer in history:
        turns += [{"role": "user", "content": earlier_question}, {"role": "assistant", "content": earlier_answer}]
    turns.append({"role": "user", "content": question})
    if look_up(record, "output") is not None:
        turns.append({"role": "assistant", "content": _text(record, "output")})
    return read_messages(turns, "history", record, notices)


def read_prompt(value: Any, column: str | None, record: Values, notices: Notices) -> str | Messages:
    """Read a prompt. If `column`, the setting `prompt_column`, names Alpaca's instruction, its `input` follows it."""
    if plain_name(column) == "instruction" and isinstance(value, str):
        value = instruction_with_input(record)
    return text_or_messages(value, "prompt", notices)


def read_part(value: Any, name: str, notices: Notices) -> str | Messages:
    """Read a column that holds text, a message or messages. A string that is the JSON of messages is those."""
    parsed = from_json(value)
    messages = parsed if isinstance(parsed, list) else [parsed]
    are_messages = messages and all(isinstance(each, dict) and each.keys() & {"role", "from"} for each in messages)
    return text_or_messages(messages if are_messages else value, name, notices)


def instruction_with_input(record: Values) -> str:
    """Join the two parts of Alpaca's question with a line break, as LLaMA-Factory does."""
    parts = [_text(record, "instruction"), _text(record, "input")]
    return "\n".join(part for part in parts if part)


def read_options(record: Values, has_bare_tools: bool) -> dict[str, Any]:
    """Return a record's arguments for the chat template.

    `has_bare_tools` says that the record is in one of LLaMA-Factory's forms, where a tool is a function's schema alone.
    """
    options = without_absent_fields(from_json(look_up(record, "chat_template_kwargs"))) or {}
    if not isinstance(options, dict):
        raise BadRow(f"'chat_template_kwargs' must be a mapping or its JSON, not {brief(options)}")
    for name in options:
        if name in _RESERVED_OPTIONS or not str(name).isidentifier():
            raise BadRow(f"a row's 'chat_template_kwargs' cannot set {brief(name)}")
    options = {name: value for name, value in options.items() if value is not None}

    thinks = look_up(record, "enable_thinking")
    if thinks is not None:
        spelling = str(thinks).strip().lower()
        if spelling not in _BOOLEANS:
            raise BadRow(f"'enable_thinking' must be true or false, not {brief(thinks)}")
        options["enable_thinking"] = _BOOLEANS[spelling]
    if tools := _read_tools(look_up(record, "tools"), has_bare_tools):
        options["tools"] = tools
    return options


def is_sharegpt(value: Any) -> bool:
    """Return whether a column's messages have ShareGPT's field names."""
    turns = from_json(value)
    return isinstance(turns, list) and any(isinstance(turn, dict) and turn.get("from") for turn in turns)


def _read_tools(value: Any, are_bare: bool) -> list[dict[str, Any]]:
    given = without_absent_fields(from_json(value)) or []
    tools = [from_json(tool) for tool in given] if isinstance(given, list) else [given]
    if not all(isinstance(tool, dict) and isinstance(tool.get("function", {}), dict) for tool in tools):
        raise BadRow(f"'tools' must be a list of JSON schemas, or its JSON, not {brief(value)}")
    tools = list(map(_with_parsed_parameters, tools))
    if not are_bare:
        return tools
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _with_parsed_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool whose `parameters` are a mapping, if they were its JSON text."""
    if isinstance(tool.get("function"), dict):
        return {**tool, "function": _with_parsed_parameters(tool["function"])}
    if "parameters" in tool:
        return {**tool, "parameters": from_json(tool["parameters"])}
    return tool


def _text(record: Values, name: str) -> str:
    value = look_up(record, name)
    return "" if value is None else as_text(name, value)
