"""The built-in rewards, which compare a response with the row's answer. Each is a row of `BUILTIN_REWARDS`."""

import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from longstraw.data.parsing.columns import as_text
from longstraw.data.tables.table import BadRow
from longstraw.errors import brief
from longstraw.rewards import extraction

_MATH_SECONDS = 5


@dataclass(frozen=True)
class BuiltinReward:
    """A reward that parses a response, compares it with each of the row's parsed answers, and combines those scores."""

    parse: Callable[[str], Any]
    compare: Callable[[Any, Any], float]  # the parsed response, and one parsed answer
    needs: str = "more than punctuation and articles (for letters, use choice)"  # what an answer must be, for warnings
    combine: Callable[[Iterable[float]], float] = max
    parse_answer: Callable[[str], Any] | None = None  # where an answer is parsed differently from a response
    right_response: str = "{}"  # how to write an answer so that it scores, for trials

    def __call__(self, completions: list[Any], answer: list[Any], **_columns: Any) -> list[float]:
        scores = []
        for completion, expected in zip(completions, answer, strict=True):
            text = completion if isinstance(completion, str) else completion[-1]["content"]
            response = self.parse(text)
            matches = [float(self.compare(response, target)) for target in self.targets(expected)]
            scores.append(self.combine(matches) if matches else 0.0)
        return scores

    def targets(self, answer: Any) -> list[Any]:
        """Parse a row's answers. One with nothing left to match is dropped, so that an empty match scores 0."""
        parse = self.parse_answer or self.parse
        return [target for target in map(parse, answer_texts(answer)) if target]


def answer_texts(answer: Any) -> list[str]:
    """Return a row's answer, or each of its answers, as text. Raise `BadRow` if it has none that is usable."""
    answers = answer if isinstance(answer, list) else [answer]
    if answers:
        with suppress(BadRow):
            return [_answer_text(value) for value in answers]
    raise BadRow(f"'answer' must be text, a number or a list of them, not {brief(answer)}")


def _answer_text(value: Any) -> str:
    return str(value) if isinstance(value, bool) else as_text("answer", value)


def _contains_words(response: list[str], target: list[str]) -> bool:
    return f" {' '.join(target)} " in f" {' '.join(response)} "


def _token_f1(response: list[str], target: list[str]) -> float:
    """Return the harmonic mean of precision and recall, which is twice the overlap over the sum of the lengths."""
    overlap = (Counter(response) & Counter(target)).total()
    return 2 * overlap / (len(response) + len(target))


def _rouge_l(response: list[str], target: list[str]) -> float:
    """Return F1 with the longest common subsequence as the overlap.

    A row of the usual dynamic-programming table rises by 0 or 1 from each cell to the next. So it is held as the bits
    of one integer, with a 1 where it stays flat.
    """
    positions: Counter[str] = Counter()  # for each token, a bit for each of its positions in the target
    for position, token in enumerate(target):
        positions[token] |= 1 << position
    all_bits = (1 << len(target)) - 1
    flat = all_bits
    for token in response:
        matches = flat & positions[token]
        flat = ((flat + matches) | (flat - matches)) & all_bits
    overlap = len(target) - flat.bit_count()
    return 2 * overlap / (len(response) + len(target))


def _math_timeout() -> int | None:
    """Return math-verify's time limit. It works by a signal, which only the main thread can receive."""
    return _MATH_SECONDS if threading.current_thread() is threading.main_thread() else None


def _parse_math(text: str) -> Any:
    from math_verify import parse

    return parse(text, parsing_timeout=_math_timeout())


def _parse_math_answer(text: str) -> Any:
    """Parse a reference answer. Data sets keep it as bare LaTeX, of which math-verify would read only a number."""
    if number := extraction.marked_number(text):
        return _parse_math(number)
    is_delimited = any(delimiter in text for delimiter in ("$", "\\boxed", "\\[", "\\("))
    return _parse_math(text if is_delimited else f"${text}$")


def _equal_math(response: Any, target: Any) -> bool:
    from math_verify import verify

    return verify(target, response, timeout_seconds=_math_timeout())


def _lower_case(text: str) -> str:
    return text.strip().lower()


BUILTIN_REWARDS = {
    "exact_match": BuiltinReward(extraction.stated_words, operator.eq),
    "contains": BuiltinReward(extraction.words, _contains_words),
    "choice": BuiltinReward(extraction.chosen_letter, operator.eq, needs="a letter from A to J"),
    "choices": BuiltinReward(extraction.chosen_letters, operator.eq, needs="letters from A to J"),
    "f1": BuiltinReward(extraction.squad_tokens, _token_f1),
    "rouge_l": BuiltinReward(extraction.rouge_tokens, _rouge_l, needs="words"),
    "number": BuiltinReward(extraction.final_number, operator.eq, needs="a number"),
    "gsm8k": BuiltinReward(
        extraction.marked_number,
        operator.eq,
        needs="a number",
        parse_answer=extraction.final_number,
        right_response="#### {}",
    ),
    "math_verify": BuiltinReward(
        _parse_math, _equal_math, needs="mathematics", parse_answer=_parse_math_answer, right_response="\\boxed{{{}}}"
    ),
    "recall": BuiltinReward(_lower_case, operator.contains, needs="text", combine=fmean),
    "recall_any": BuiltinReward(_lower_case, operator.contains, needs="text"),
}
