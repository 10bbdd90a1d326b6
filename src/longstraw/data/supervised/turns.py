"""Finding the assistant's turns in the text that a chat template writes.

A template may write a turn differently once later turns follow, for example by dropping its thinking. So a turn is
found as the part of the whole text that changes when a marker is put in its place.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from longstraw.data.parsing.messages import Messages
from longstraw.data.tables.table import BadRow

Render = Callable[[Messages, bool], str]  # the chat template. The flag is `add_generation_prompt`.

_MARKER = "\ue000\ue001"  # from Unicode's private use area
_MARKER_MESSAGE = {"role": "assistant", "content": _MARKER}
_FEW_TURNS = 16
_BLOCK_CHARACTERS = 4096


def find_turns(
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
    start = _common_prefix_length(text, before)
    stop = max(start, len(text) - _common_prefix_length(text[::-1], after[::-1]))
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
        return _common_prefix_length(following, closing)
    first = min(matches, key=lambda match: (match.start, -len(match)))  # the earliest, and then the longest
    return first.stop


def _common_prefix_length(a: str, b: str) -> int:
    """Count the characters that both strings begin with. Whole blocks are compared first, as there may be millions."""
    limit = min(len(a), len(b))
    length = 0
    while length < limit and a[length : length + _BLOCK_CHARACTERS] == b[length : length + _BLOCK_CHARACTERS]:
        length += _BLOCK_CHARACTERS
    while length < limit and a[length] == b[length]:
        length += 1
    return min(length, limit)
