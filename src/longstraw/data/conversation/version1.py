"""How conversations are read under `parser_version` 1. It serves only the runs that began with it, so never change it.

The whole conversation is rendered once. A turn is the part of that text that changes when a marker takes its place.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from longstraw.data.conversation.columns import Conversation
from longstraw.data.conversation.messages import Messages, text_or_list
from longstraw.data.conversation.template import ChatTemplate
from longstraw.data.conversation.texts import common_prefix_length
from longstraw.data.parsing.columns import as_text
from longstraw.data.tables.table import BadRow
from longstraw.errors import brief

Render = Callable[[Messages, bool], str]  # the chat template. The flag is `add_generation_prompt`.

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_MARKER = "\ue000\ue001"  # from Unicode's private use area
_MARKER_MESSAGE = {"role": "assistant", "content": _MARKER}
_FEW_TURNS = 16


def read_column(value: Any, name: str) -> str | Messages:
    """Validate the column `name`, and return it as a string or as messages with a `role` and a `content`."""
    prompt = text_or_list(value, name)
    if isinstance(prompt, str):
        if name in ("messages", "conversations"):
            raise BadRow(f"'{name}' must be a list of messages, not {brief(prompt)}")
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


def render_whole(
    template: ChatTemplate, conversation: Conversation, first_trained: int, tokenizer: Any
) -> tuple[str, list[range]]:
    """Return the conversation's text, and the characters that are trained."""
    options = {name: value for name, value in conversation.options.items() if name not in template.options}

    def render(messages: Messages, add_generation_prompt: bool) -> str:
        return template.apply(messages, options, add_generation_prompt)

    special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    text, turns = _find_turns(render, conversation.messages, first_trained, special_tokens)
    if conversation.options and text == template.apply(conversation.messages, {}, False):
        raise BadRow("it has 'tools', which the chat template does not write")
    return text, turns


def _find_turns(
    render: Render, messages: Messages, first: int, special_tokens: Collection[str]
) -> tuple[str, list[range]]:
    """Return the rendered text, and the characters of each of the assistant's messages from index `first` on.

    A turn includes the special token that ends it.
    """
    text = render(messages, False)
    has_tool_calls = any(message.get("tool_calls") for message in messages)
    if has_tool_calls and text == render([_without_tool_calls(message) for message in messages], False):
        raise BadRow("it has tool calls, which the chat template does not write")
    indices = [index for index in range(first, len(messages)) if _is_trained(messages[index])]
    find_one = partial(_find_turn, render, messages, text, special_tokens)
    # Finding turns one at a time is quadratic in their number. So many are found at once, and a few are checked.
    if len(indices) > _FEW_TURNS:
        turns = _find_turns_at_once(render, messages, text, special_tokens, indices)
        checked = (0, 1, len(indices) // 2, -2, -1)
        if turns and all(turns[number] == find_one(indices[number]) for number in checked):
            return text, turns
    return text, [find_one(index) for index in indices]


def _without_tool_calls(message: dict[str, Any]) -> dict[str, Any]:
    return {field: value for field, value in message.items() if field != "tool_calls"}


def _is_trained(message: Mapping[str, Any]) -> bool:
    """Return whether it is the assistant's and not empty. An empty answer is more likely a gap than a lesson."""
    if message["role"] != "assistant":
        return False
    return any(value for field, value in message.items() if field not in ("role", "name"))


def _find_turn(render: Render, messages: Messages, text: str, special_tokens: Collection[str], index: int) -> range:
    earlier, later = messages[:index], messages[index + 1 :]
    before, marker, after = render([*earlier, _MARKER_MESSAGE, *later], False).partition(_MARKER)
    if not marker:
        raise BadRow(f"the chat template leaves out message {index + 1}, which is the assistant's")
    start = common_prefix_length(text, before)
    stop = max(start, len(text) - common_prefix_length(text[::-1], after[::-1]))
    # The model writes everything after the generation prompt, even what the template adds to every turn.
    prompt = render(earlier, True) if earlier else ""
    if prompt and text.startswith(prompt):
        start = min(start, len(prompt))
    return range(start, stop + _closing_length(text[stop:], _closing(render, earlier), special_tokens))


def _find_turns_at_once(
    render: Render, messages: Messages, text: str, special_tokens: Collection[str], indices: list[int]
) -> list[range] | None:
    """Put a marker in every turn. Return None unless all that lies between the markers is in `text`, in order."""
    marked = list(messages)
    for index in indices:
        marked[index] = _MARKER_MESSAGE
    opening, *gaps = render(marked, False).split(_MARKER)
    if len(gaps) != len(indices) or not text.startswith(opening):
        return None
    closing = _closing(render, messages[: indices[0]])
    turns = []
    start = len(opening)
    for gap in gaps:
        stop = text.find(gap, start) if gap else len(text)
        if stop < 0:
            return None
        turns.append(range(start, stop + _closing_length(gap, closing, special_tokens)))
        start = stop + len(gap)
    return turns if start == len(text) else None


def _closing(render: Render, earlier: Messages) -> str:
    """Return what the template writes after an assistant's turn that is the last message."""
    return render([*earlier, _MARKER_MESSAGE], False).rpartition(_MARKER)[2]


def _closing_length(following: str, closing: str, special_tokens: Collection[str]) -> int:
    """Return how many of the characters that follow a turn belong to it.

    It runs through the first special token that starts within the length of `closing`. If there is none, it takes as
    much as `following` shares with `closing`.
    """
    matches = []
    for token in special_tokens:
        start = following.find(token, 0, len(closing) + len(token))
        if 0 <= start < len(closing):
            matches.append(range(start, start + len(token)))
    if not matches:
        return common_prefix_length(following, closing)
    first = min(matches, key=lambda match: (match.start, -len(match)))  # the earliest, and then the longest
    return first.stop
