"""Where the assistant's turns lie in the text that a chat template writes."""

from collections.abc import Callable, Collection
from itertools import takewhile

from longstraw.data.messages import Messages
from longstraw.data.tables.table import BadRow

Render = Callable[[Messages, bool], str]  # told whether to add the generation prompt

_MARK = "\ue000\ue001"  # of Unicode's private use


def find_turns(render: Render, messages: Messages, first: int, ends: Collection[str]) -> tuple[str, list[range]]:
    """The text, and in it each of the assistant's messages from number `first` on, through the token that ends it.

    A template may write a turn otherwise once later ones follow, as by dropping its thinking. So a turn is found as
    what changes in the whole text when a mark takes its place.
    """
    text, turns = render(messages, False), []
    for number in (n for n in range(first, len(messages)) if messages[n]["role"] == "assistant"):
        if not any(value for name, value in messages[number].items() if name not in ("role", "name")):
            continue  # an empty answer is more likely a gap in the data than a lesson
        marked = [*messages[:number], {"role": "assistant", "content": _MARK}]
        before, found, after = render([*marked, *messages[number + 1 :]], False).partition(_MARK)
        if not found:
            raise BadRow(f"the chat template leaves out message {number + 1}, which is the assistant's")
        start = _shared(text, before)
        stop = max(start, len(text) - _shared(text[::-1], after[::-1]))
        opening = render(messages[:number], True) if number else ""
        if opening and text.startswith(opening) and len(opening) < start:  # what the model would go on from
            start = len(opening)
        closing = render(marked, False).rpartition(_MARK)[2]
        turns.append(range(start, stop + _closing_length(text[stop:], closing, ends)))
    return text, turns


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
