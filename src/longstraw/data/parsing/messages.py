"""Validating chat messages, and rendering them with the tokenizer's chat template."""

from typing import Any

from jinja2 import TemplateError

from longstraw.data.parsing.columns import as_text
from longstraw.data.tables.table import BadRow
from longstraw.errors import brief

Messages = list[dict[str, Any]]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def text_or_messages(value: Any, name: str = "prompt") -> str | Messages:
    """Validate the column `name`, and return it as a string or as messages with a `role` and a `content`."""
    if isinstance(value, dict | bool):
        raise BadRow(f"'{name}' must be a string or a list of messages, not {brief(value)}")
    prompt = value if isinstance(value, list) else as_text(name, value)
    if not prompt:
        raise BadRow(f"'{name}' is empty")
    if isinstance(prompt, str):
        return prompt
    return [_normalize_message(message, number, name) for number, message in enumerate(prompt, start=1)]


def _normalize_message(message: Any, number: int, name: str) -> dict[str, Any]:
    if isinstance(message, dict) and isinstance(message.get("from"), str):  # ShareGPT's field names
        message = {"role": _SHAREGPT_ROLES.get(message["from"], message["from"]), "content": message.get("value")}
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        raise BadRow(f"message {number} of '{name}' needs a 'role' and a 'content', but is {brief(message)}")
    # Arrow gives every message the fields of all, as None, and a template may ask only whether a field is there.
    message = {key: value for key, value in message.items() if value is not None or key == "content"}
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return {**message, "content": "".join(as_text("text", part.get("text")) for part in content)}
    if content is None and message.get("tool_calls"):
        return message
    if content is None or isinstance(content, list | dict):
        raise BadRow(f"message {number} of '{name}' needs a string as its 'content'")
    return {**message, "content": as_text("content", content)}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def has_template(tokenizer: Any, options: dict[str, Any] | None) -> bool:
    """Return whether the tokenizer or `chat_template_kwargs` supplies a chat template."""
    return bool(tokenizer.chat_template or (options or {}).get("chat_template"))


def render_chat(tokenizer: Any, messages: Messages, options: dict[str, Any]) -> str:
    """Apply the chat template and return the text. Raise `BadRow` if the template refuses the messages."""
    try:
        return tokenizer.apply_chat_template(messages, **{**options, "tokenize": False})
    except (TemplateError, TypeError, ValueError) as error:
        raise BadRow(f"the chat template refuses these messages: {str(error).rstrip('.')}") from None
