"""Chat messages: checking them, and writing them out with the chat template."""

from typing import Any

from jinja2 import TemplateError

from longstraw.data.parsing.columns import as_text
from longstraw.data.tables.table import BadRow
from longstraw.errors import brief

Messages = list[dict[str, Any]]

_ROLES = {"human": "user", "gpt": "assistant"}


def text_or_messages(value: Any, name: str = "prompt") -> str | Messages:
    if isinstance(value, dict | bool):
        raise BadRow(f"'{name}' must be a string or a list of messages, not {brief(value)}")
    prompt = value if isinstance(value, list) else as_text(name, value)
    if not prompt:
        raise BadRow(f"'{name}' is empty")
    return prompt if isinstance(prompt, str) else [_message(one, n, name) for n, one in enumerate(prompt, start=1)]


def _message(message: Any, number: int, name: str) -> dict[str, Any]:
    if isinstance(message, dict) and isinstance(message.get("from"), str):  # ShareGPT's words
        message = {"role": _ROLES.get(message["from"], message["from"]), "content": message.get("value")}
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        raise BadRow(f"message {number} of '{name}' needs a 'role' and a 'content', but is {brief(message)}")
    # Arrow gives every message the fields of all, and a template may ask only whether one is there.
    message = {key: value for key, value in message.items() if value is not None or key == "content"}
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        return {**message, "content": "".join(as_text("text", part.get("text")) for part in content)}
    if content is None and message.get("tool_calls"):
        return message
    if content is None or isinstance(content, list | dict):
        raise BadRow(f"message {number} of '{name}' needs a string as its 'content'")
    return {**message, "content": as_text("content", content)}


def has_template(tokenizer: Any, options: dict[str, Any] | None) -> bool:
    return bool(tokenizer.chat_template or (options or {}).get("chat_template"))


def rendered(tokenizer: Any, messages: Messages, options: dict[str, Any]) -> str:
    try:
        return tokenizer.apply_chat_template(messages, **{**options, "tokenize": False})
    except (TemplateError, TypeError, ValueError) as error:
        raise BadRow(f"the chat template refuses these messages: {str(error).rstrip('.')}") from None
