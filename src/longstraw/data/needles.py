"""The built-in task: find one of several keyed codes that are hidden in English text."""

import random
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count, cycle, islice
from pydoc_data.topics import topics
from typing import Any, Literal

from longstraw.errors import UserError

Split = Literal["train", "eval"]

KEYS = (
    "apple river tiger candle window garden pencil mountain violin rocket silver forest orange castle button "
    "dragon island ladder mirror engine pepper bridge rabbit anchor basket desert falcon hammer jacket lemon "
    "marble needle ocean piano queen saddle temple valley wagon zebra"
).split()
_HELD_OUT_FRACTION = 0.2  # the share of the sentences that is held out
_SLACK_TOKENS = 16  # how much shorter than asked a prompt may be
_TRIES_TO_FILL = 8  # after which any prompt that is not too long will do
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
    """Yield rows of `prompt` and `answer`. Each prompt has at most `prompt_tokens` tokens, and nearly that many.

    The two splits share no sentence and no random draws. The filler text repeats if it is too short. The codes lie in
    its first `depth` percent. Each text serves for `questions` rows in turn, which ask for different codes.
    """
    if not 1 <= num_keys <= len(KEYS):
        raise UserError(f"num_keys must be from 1 to {len(KEYS)}, not {num_keys}.")
    if not 1 <= depth <= 100:
        raise UserError(f"depth must be from 1 to 100, not {depth}.")
    if not 1 <= questions <= num_keys:
        raise UserError(f"questions must be from 1 to num_keys, {num_keys}, not {questions}.")
    sentences = prose(split)
    word_tokens = cache(lambda word: count_tokens(f" {word}"))
    for text_index, rows_done in enumerate(range(0, rows, questions)):
        rng = random.Random(f"{seed}/{split}/{text_index}")
        keys = rng.sample(KEYS, num_keys)
        codes = dict(zip(keys, rng.sample(range(1000, 10000), num_keys), strict=True))
        asked = rng.sample(keys, questions)
        needles = [f"The secret code for {key} is {code}." for key, code in codes.items()]
        longest_question = max(map(_QUESTION.format, asked), key=count_tokens)
        room = prompt_tokens - count_tokens(_assemble([], needles, longest_question, rng, depth))
        first_sentence = rng.randrange(len(sentences))
        # Words are not always tokenized apart, so the sum of their tokens can be off either way.
        for attempt in count():
            if room < 0:
                raise UserError(f"{num_keys} keys and the question need more than {prompt_tokens} tokens.")
            filler = _filler(sentences, first_sentence, room, word_tokens)
            prompt = _assemble(filler, needles, longest_question, rng, depth)
            excess = count_tokens(prompt) - prompt_tokens
            if excess <= 0 and (excess >= -_SLACK_TOKENS or attempt >= _TRIES_TO_FILL):
                break
            room -= excess
        text = prompt.removesuffix(longest_question)
        for key in asked[: rows - rows_done]:
            yield {"prompt": text + _QUESTION.format(key), "answer": str(codes[key])}


def prose(split: Split) -> list[str]:
    """Return a split's part of the prose of Python's reference manual, which ships with the interpreter."""
    sentences = []
    for topic in sorted(topics):
        for paragraph in topics[topic].split("\n\n"):
            sentences += re.split(r"(?<=\.) (?=[A-Z])", " ".join(paragraph.split()))
    # Prose is what has no digits, which could pass for a code, and no signs of a table or of source code.
    plain = [sentence for sentence in dict.fromkeys(sentences) if re.fullmatch(r"[A-Z][^|=>\d]{20,}\.", sentence)]
    boundary = int(len(plain) * (1 - _HELD_OUT_FRACTION))
    return plain[:boundary] if split == "train" else plain[boundary:]


def _filler(sentences: list[str], first: int, tokens: int, word_tokens: Callable[[str], int]) -> list[str]:
    """Return the sentences from number `first` on. The last is cut at the word where `tokens` run out."""
    filler = []
    for sentence in islice(cycle(sentences), first, None):
        words = []
        for word in sentence.split():
            tokens -= word_tokens(word)
            if tokens < 0:
                break
            words.append(word)
        filler.append(" ".join(words))
        if tokens < 0:
            break
    return filler


def _assemble(filler: list[str], needles: list[str], question: str, rng: random.Random, depth: int) -> str:
    """Insert each needle at random into the first `depth` percent of the filler, and return the whole prompt."""
    sentences = list(filler)
    for needle in needles:
        position = rng.randrange(max(1, len(sentences) * depth // 100))
        sentences.insert(position, needle)
    text = " ".join(filter(None, sentences))
    return f"{_INTRODUCTION}\n\n{text}\n\n{question}"
