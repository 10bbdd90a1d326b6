"""The built-in task: find one of several keyed codes hidden in English text."""

import random
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate, count, cycle, islice, takewhile
from pydoc_data.topics import topics
from typing import Any, Literal

from longstraw.errors import UserError

Split = Literal["train", "eval"]

KEYS = (
    "apple river tiger candle window garden pencil mountain violin rocket silver forest orange castle button "
    "dragon island ladder mirror engine pepper bridge rabbit anchor basket desert falcon hammer jacket lemon "
    "marble needle ocean piano queen saddle temple valley wagon zebra"
).split()
_HELD_OUT_SHARE = 0.2
_SLACK_TOKENS = 16
_TRIES_TO_FILL = 8
_INTRODUCTION = "Secret codes are hidden in the text below."
_QUESTION = "Question: What is the secret code for {}?\nAnswer:"


def needle_rows(
    split: Split,
    rows: int,
    prompt_tokens: int,
    num_keys: int,
    seed: int,
    count_tokens: Callable[[str], int],
    depth: int = 100,
    questions: int = 1,
) -> Iterator[dict[str, Any]]:
    """Rows of `prompt` and `answer`, each prompt at most `prompt_tokens` long and within a few words of it.

    The two splits share no sentence and no random draws. Past the text's own length it repeats. The codes lie in
    its first `depth` percent. Each text serves for `questions` rows in turn, which ask for different codes.
    """
    if not 1 <= num_keys <= len(KEYS):
        raise UserError(f"num_keys must be from 1 to {len(KEYS)}, not {num_keys}.")
    if not 1 <= depth <= 100:
        raise UserError(f"depth must be from 1 to 100, not {depth}.")
    if not 1 <= questions <= num_keys:
        raise UserError(f"questions must be from 1 to num_keys, {num_keys}, not {questions}.")
    sentences = _sentences(split)
    cost = cache(lambda word: count_tokens(f" {word}"))
    for index, done in enumerate(range(0, rows, questions)):
        draw = random.Random(f"{seed}/{split}/{index}")
        codes = dict(zip(draw.sample(KEYS, num_keys), draw.sample(range(1000, 10000), num_keys), strict=True))
        asked = draw.sample(list(codes), questions)
        needles = [f"The secret code for {name} is {code}." for name, code in codes.items()]
        question = max(map(_QUESTION.format, asked), key=count_tokens)
        room = prompt_tokens - count_tokens(_assemble([], needles, question, draw, depth))
        first = draw.randrange(len(sentences))
        # Words are not always tokenized apart, so the sum of their costs can be off either way.
        for attempt in count():
            if room < 0:
                raise UserError(f"{num_keys} keys and the question need more than {prompt_tokens} tokens.")
            prompt = _assemble(_filler(sentences, first, room, cost), needles, question, draw, depth)
            excess = count_tokens(prompt) - prompt_tokens
            if excess <= 0 and (excess >= -_SLACK_TOKENS or attempt >= _TRIES_TO_FILL):
                break
            room -= excess
        for key in asked[: rows - done]:
            yield {"prompt": prompt.removesuffix(question) + _QUESTION.format(key), "answer": str(codes[key])}


def _sentences(split: Split) -> list[str]:
    """The prose of Python's reference manual, which ships with the interpreter."""
    paragraphs = (" ".join(p.split()) for topic in sorted(topics) for p in topics[topic].split("\n\n"))
    found = (s for paragraph in paragraphs for s in re.split(r"(?<=\.) (?=[A-Z])", paragraph))
    prose = list(dict.fromkeys(s for s in found if re.fullmatch(r"[A-Z][^|=>\d]{20,}\.", s)))
    cut = int(len(prose) * (1 - _HELD_OUT_SHARE))
    return prose[:cut] if split == "train" else prose[cut:]


def _filler(sentences: list[str], first: int, tokens: int, cost: Callable[[str], int]) -> list[str]:
    """Sentences from number `first` on, with the last one cut at the word where `tokens` run out."""
    filler = []
    for sentence in islice(cycle(sentences), first, None):
        words = sentence.split()
        totals = list(takewhile(tokens.__ge__, accumulate(map(cost, words))))
        filler.append(" ".join(words[: len(totals)]))
        if len(totals) < len(words):
            break
        tokens -= totals[-1]
    return filler


def _assemble(filler: list[str], needles: list[str], question: str, draw: random.Random, depth: int) -> str:
    pieces = list(filler)
    for needle in needles:
        pieces.insert(draw.randrange(max(1, len(pieces) * depth // 100)), needle)
    return f"{_INTRODUCTION}\n\n{' '.join(filter(None, pieces))}\n\n{question}"
