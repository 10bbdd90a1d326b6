"""The built-in rewards, which compare a response with the row's answer."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from longstraw.data.parsing.columns import as_text
from longstraw.data.tables.table import BadRow
from longstraw.errors import brief
from longstraw.rewards import reading

_MATH_SECONDS = 5


@dataclass(frozen=True)
class BuiltinReward:
    """Scores a response against each of the row's answers, once both have been read, and combines those."""

    read: Callable[[str], Any]
    compare: Callable[[Any, Any], float]
    needs: str = "more than punctuation and articles (for letters, use choice)"  # of an answer
    combine: Callable[[Iterable[float]], float] = max
    read_answer: Callable[[str], Any] | None = None
    right_response: str = "{}"

    def __call__(self, completions: list[Any], answer: list[Any], **_columns: Any) -> list[float]:
        scores = []
        for completion, expected in zip(completions, answer, strict=True):
            found = self.read(completion if isinstance(completion, str) else completion[-1]["content"])
            scores.append(self.combine([float(self.compare(found, one)) for one in self.targets(expected)] or [0.0]))
        return scores

    def targets(self, answer: Any) -> list[Any]:
        """The answers as read. One with nothing left to match is dropped: an empty match scores 0."""
        return [target for target in map(self.read_answer or self.read, answer_texts(answer)) if target]


def answer_texts(answer: Any) -> list[str]:
    answers = answer if isinstance(answer, list) else [answer]
    try:
        texts = [str(one) if isinstance(one, bool) else as_text("answer", one) for one in answers]
    except BadRow:
        texts = []
    if not texts:
        raise BadRow(f"'answer' must be text, a number or a list of them, not {brief(answer)}")
    return texts


def _same(found: Any, wanted: Any) -> bool:
    return found == wanted


def _holds_words(found: list[str], wanted: list[str]) -> bool:
    return f" {' '.join(wanted)} " in f" {' '.join(found)} "


def _holds_text(found: str, wanted: str) -> bool:
    return wanted in found


def _token_f1(found: list[str], wanted: list[str]) -> float:
    """The harmonic mean of precision and recall is twice the overlap over the two lengths."""
    return 2 * (Counter(found) & Counter(wanted)).total() / (len(found) + len(wanted))


def _rouge_l(found: list[str], wanted: list[str]) -> float:
    """The same, with the longest common subsequence as the overlap.

    A row of the usual table rises by 0 or 1 at each step, so it is held as the bits of one integer.
    """
    places: Counter[str] = Counter()
    for place, token in enumerate(wanted):
        places[token] |= 1 << place
    flat = whole = (1 << len(wanted)) - 1
    for token in found:
        matches = flat & places[token]
        flat = ((flat + matches) | (flat - matches)) & whole
    return 2 * (len(wanted) - flat.bit_count()) / (len(found) + len(wanted))


def _math_seconds() -> int | None:
    """Its time limit is a signal, which only the main thread can take."""
    return _MATH_SECONDS if threading.current_thread() is threading.main_thread() else None


def _read_math(text: str) -> Any:
    from math_verify import parse

    return parse(text, parsing_timeout=_math_seconds())


def _read_math_answer(text: str) -> Any:
    """Data sets keep a final answer as bare LaTeX, of which math-verify would read only the first number."""
    if number := reading.marked_number(text):
        return _read_math(number)
    return _read_math(text if any(mark in text for mark in ("$", "\\boxed", "\\[", "\\(")) else f"${text}$")


def _same_math(found: Any, wanted: Any) -> bool:
    from math_verify import verify

    return verify(wanted, found, timeout_seconds=_math_seconds())


def _lower(text: str) -> str:
    return text.strip().lower()


BUILTIN_REWARDS = {
    "exact_match": BuiltinReward(reading.stated_words, _same),
    "contains": BuiltinReward(reading.words, _holds_words),
    "choice": BuiltinReward(reading.chosen_letter, _same, "a letter from A to J"),
    "choices": BuiltinReward(reading.chosen_letters, _same, "letters from A to J"),
    "f1": BuiltinReward(reading.squad_tokens, _token_f1),
    "rouge_l": BuiltinReward(reading.rouge_tokens, _rouge_l, "words"),
    "number": BuiltinReward(reading.final_number, _same, "a number"),
    "gsm8k": BuiltinReward(reading.marked_number, _same, "a number", max, reading.final_number, "#### {}"),
    "math_verify": BuiltinReward(_read_math, _same_math, "mathematics", max, _read_math_answer, "\\boxed{{{}}}"),
    "recall": BuiltinReward(_lower, _holds_text, "text", fmean),
    "recall_any": BuiltinReward(_lower, _holds_text, "text"),
}
