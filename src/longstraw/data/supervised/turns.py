"""Where the assistant's turns lie in the text that a chat template writes."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import takewhile
from typing import Any

from longstraw.data.parsing.messages import Messages
from longstraw.data.tables.table import BadRow

Render = Callable[[Messages, bool], str]  # told whether to add the generation prompt

_MARK = "\ue000\ue001"  # of Unicode's private use
_MARKED = {"role": "assistant", "content": _MARK}
_FEW_TURNS = 16


def find_turns(render: Render, messages: Messages, first: int, ends: Collection[str]) -> tuple[str, list[range]]:
    """The text, and in it each of the assistant's messages from number `first` on, through the token that ends it.

    A template may write a turn otherwise once later ones follow, as by dropping its thinking. So a turn is found as
    what changes in the whole text when a mark takes its place.
    """
    text = render(messages, False)
    if any(one.get("tool_calls") for one in messages):
        silent = [{name: value for name, value in one.items() if name != "tool_calls"} for one in messages]
        if text == render([{**one, "content": one.get("content")} for one in silent], False):
            raise BadRow("it has tool calls, which the chat template does not write")
    numbers = [number for number in range(first, len(messages)) if _says_something(messages[number])]
    alone = partial(_turn, render, messages, text, ends)
    # One at a time, the work grows with the square of the turns.
    if len(numbers) > _FEW_TURNS and (turns := _turns_at_once(render, messages, text, ends, numbers)):
        tried = (0, 1, len(numbers) // 2, -2, -1)
        if all(turns[place] == alone(numbers[place]) for place in tried):
            return text, turns
    return text, list(map(alone, numbers))


def _says_something(message: Mapping[str, Any]) -> bool:
    """An empty answer is more likely a gap in the data than a lesson."""
    return message["role"] == "assistant" and any(own for name, own in message.items() if name not in ("role", "name"))


def _turn(render: Render, messages: Messages, text: str, ends: Collection[str], number: int) -> range:
    before, found, after = render([*messages[:number], _MARKED, *messages[number + 1 :]], False).partition(_MARK)
    if not found:
        raise BadRow(f"the chat template leaves out message {number + 1}, which is the assistant's")
    start = _shared(text, before)
    stop = max(start, len(text) - _shared(text[::-1], after[::-1]))
    opening = render(messages[:number], True) if number else ""
    if opening and text.startswith(opening) and len(opening) < start:  # what the model would go on from
        start = len(opening)
    return range(start, stop + _closing_length(text[stop:], _closing(render, messages[:number]), ends))


def _turns_at_once(
    render: Render, messages: Messages, text: str, ends: Collection[str], numbers: list[int]
) -> list[range] | None:
    """With a mark in every turn. None unless all between the marks is in the text, in order."""
    marked = set(numbers)
    first, *rest = render([_MARKED if n in marked else one for n, one in enumerate(messages)], False).split(_MARK)
    if len(rest) != len(numbers) or not text.startswith(first):
        return None
    turns, start, closing = [], len(first), _closing(render, messages[: numbers[0]])
    for piece in rest:
        if (stop := text.find(piece, start) if piece else len(text)) < 0:
            return None
        turns.append(range(start, stop + _closing_length(piece, closing, ends)))
        start = stop + len(piece)
    return turns if start == len(text) else None


def _closing(render: Render, earlier: Messages) -> str:
    """What the template writes after a last turn."""
    return render([*earlier, _MARKED], False).rpartition(_MARK)[2]


def _closing_length(rest: str, closing: str, ends: Collection[str]) -> int:
    """Through the first special token. Without one, all that the template writes after a last turn."""
    places = [(rest.find(end, 0, len(closing) + len(end)), -len(end)) for end in ends]
    place, less = min((found for found in places if 0 <= found[0] < len(closing)), default=(_shared(rest, closing), 0))
    return place - less


def _shared(a: str, b: str) -> int:
    """How many characters both begin with. Whole blocks are compared first, as a text may have millions."""
    start, block = 0, 4096
    while start < len(a) and a[start : start + block] == b[start : start + block]:
        start += block
    pairs = zip(a[start : start + block], b[start : start + block], strict=False)
    return min(len(a), start + sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)))
