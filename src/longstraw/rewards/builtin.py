"""The built-in rewards, which compare a response with the row's answer. Each is a row of `BUILTIN_REWARDS`."""

import math
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any

from longstraw.data.parsing.columns import as_text
from longstraw.data.tables.table import BadRow
from longstraw.errors import brief
from longstraw.rewards import extraction
from longstraw.rewards.readings import Reading, as_written, math_readings, number_readings, word_readings

_MATH_SECONDS = 5
_MATH_DECIMALS = 6  # math-verify's default


@dataclass(frozen=True)
class BuiltinReward:
    """A reward that parses a response, compares it with each of the row's parsed answers, and combines those scores."""

    parse: Callable[[str], Any]
    compare: Callable[[Any, Any], float]  # the parsed response, and one parsed answer
    needs: str = "more than punctuation and articles (for letters, use choice)"  # what an answer must be, for warnings
    combine: Callable[[Iterable[float]], float] = max
    parse_answer: Callable[[str], Any] | None = None  # where an answer is parsed differently from a response
    right_response: str = "{}"  # how to write an answer so that it scores, for trials
    readings: Callable[[str, str], list[Reading]] = as_written  # what an answer stands for, given its decimal mark

    def __call__(
        self, completions: list[Any], answer: list[Any], decimal_mark: str | None = None, **_columns: Any
    ) -> list[float]:
        """Score each completion against its answer. `decimal_mark` is that of the answers' file."""
        scores = []
        for completion, expected in zip(completions, answer, strict=True):
            text = completion if isinstance(completion, str) else completion[-1]["content"]
            scores.append(self._score(text, self.targets(expected, decimal_mark)))
        return scores

    def targets(self, answer: Any, decimal_mark: str | None = None) -> list[dict[Reading, Any]]:
        """Parse each reading of each of a row's answers.

        One with nothing left to match is dropped, so that an empty match scores 0.
        """
        parse = self.parse_answer or self.parse
        targets = []
        for value, text in zip(as_list(answer), answer_texts(answer), strict=True):
            mark = decimal_mark if decimal_mark and isinstance(value, str) else "."
            parsed = {reading: target for reading in self.readings(text, mark) if (target := parse(reading.answer))}
            if parsed:
                targets.append(parsed)
        return targets

    def _score(self, text: str, targets: list[dict[Reading, Any]]) -> float:
        parse = cache(self.parse)  # most readings leave a response the same
        matches = []
        for parsed in targets:
            scores = [self.compare(parse(reading.of_response(text)), target) for reading, target in parsed.items()]
            matches.append(float(max(scores)))
        return self.combine(matches) if matches else 0.0


def as_list(answer: Any) -> list[Any]:
    """Return a row's answers, of which it may have one or a list."""
    return answer if isinstance(answer, list) else [answer]


def answer_texts(answer: Any) -> list[str]:
    """Return a row's answer, or each of its answers, as text. Raise `BadRow` if it has none that is usable."""
    if answers := as_list(answer):
        with suppress(BadRow):
            return [_answer_text(value) for value in answers]
    raise BadRow(f"'answer' must be text, a number or a list of them, not {brief(answer)}")


def _answer_text(value: Any) -> str:
    return str(value) if isinstance(value, bool) else as_text("answer", value)


def _contains_words(response: list[str], target: list[str]) -> bool:
    return f" {' '.join(target)} " in f" {' '.join(response)} "


def _same_number(response: extraction.Stated | None, target: extraction.Stated) -> bool:
    """Compare final numbers. An answer that is a date, a time, a range or a list needs all of its numbers."""
    if response is None:
        return False
    if len(target.series) == 1:
        return response.number == target.number
    return response.series[-len(target.series) :] == target.series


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
    if marked := extraction.marked_number(text):
        return _parse_math(marked.number)
    is_delimited = any(delimiter in text for delimiter in ("$", "\\boxed", "\\[", "\\("))
    return _parse_math(text if is_delimited else f"${text}$")


def _equal_math(response: Any, target: Any) -> bool:
    from math_verify import verify

    return verify(target, response, _decimals_to_compare(target[0]), timeout_seconds=_math_timeout())


def _decimals_to_compare(target: Any) -> int:
    """Return the decimals to which math-verify rounds. At its default, a number as small as 1e-7 would equal 0."""
    if getattr(target, "is_Float", False) and 1e-300 < abs(target) < 1e-3:
        return _MATH_DECIMALS - math.ceil(math.log10(abs(target)))
    return _MATH_DECIMALS


def _lower_case(text: str) -> str:
    return text.strip().lower()


BUILTIN_REWARDS = {
    "exact_match": BuiltinReward(extraction.stated_words, operator.eq, readings=word_readings),
    "contains": BuiltinReward(extraction.words, _contains_words, readings=word_readings),
    "choice": BuiltinReward(extraction.chosen_letter, operator.eq, needs="a letter from A to J"),
    "choices": BuiltinReward(extraction.chosen_letters, operator.eq, needs="letters from A to J"),
    "f1": BuiltinReward(extraction.squad_tokens, _token_f1),
    "rouge_l": BuiltinReward(extraction.rouge_tokens, _rouge_l, needs="words"),
    "number": BuiltinReward(extraction.final_number, _same_number, needs="a number", readings=number_readings),
    "gsm8k": BuiltinReward(
        extraction.marked_number,
        _same_number,
        needs="a number",
        parse_answer=extraction.final_number,
        right_response="#### {}",
        readings=number_readings,
    ),
    "math_verify": BuiltinReward(
        _parse_math,
        _equal_math,
        needs="mathematics",
        parse_answer=_parse_math_answer,
        right_response="\\boxed{{{}}}",
        readings=math_readings,
    ),
    "recall": BuiltinReward(_lower_case, operator.contains, needs="text", combine=fmean),
    "recall_any": BuiltinReward(_lower_case, operator.contains, needs="text"),
}
