"""The built-in rewards, which compare a response with the row's `answer`."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from longstraw.errors import brief

_ARTICLES = frozenset({"a", "an", "the"})
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han are written without spaces
_NUMBER = r"(?:(?<![\w.])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)*"
_WORD = re.compile(rf"(?P<number>{_NUMBER})|[{_UNSPACED}]|[^\s{_UNSPACED}.,-]+")

# A bare "A" or "I" that runs on into a sentence is a word, not a choice.
_LETTER = r"(?<![\w'\u2019.])(?![AI] (?!(?:is|because|since|as|or|and)\b)[a-z])([A-J])(?![\w'\u2019]|\.\w|-\w)"
_NO_OTHER = r"(?!\W*(?:or|and|,|/)\W*[A-J]\b(?! [a-z]))"  # "A or B" states no answer
_LONE_LETTER = re.compile(r"\W*([A-Ja-j])\W*")
_STATED_LETTER = re.compile(rf"(?i:answer)(?: is| would be)?\W+(?:(?i:option|choice)\W+)?{_LETTER}{_NO_OTHER}")
_LEADING_LETTER = re.compile(r"\W*([A-J])[.):](?!\w)")


def words(text: str) -> list[str]:
    """`text` without case, punctuation, symbols or articles. A number stays whole, so 3.5, 35 and -35 all differ."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    spaced = "".join(" " if unicodedata.category(c)[0] in "PSC" and c not in ".,-" else c for c in text)
    found = (_plain_number(match[0]) if match["number"] else match[0] for match in _WORD.finditer(spaced))
    return [word for word in found if word not in _ARTICLES]


def chosen_letter(text: str) -> str | None:
    """The letter alone; else the last one stated as the answer; else the leading one; else the only one."""
    if lone := _LONE_LETTER.fullmatch(text):
        return lone[1].upper()
    if stated := _STATED_LETTER.findall(text):
        return stated[-1]
    if leading := _LEADING_LETTER.match(text):
        goes_on = re.search(rf"(?<![\w.]){chr(ord(leading[1]) + 1)}[.)]\s+\S", text)
        return None if goes_on else leading[1]  # copying out the options chooses none
    letters = set(re.findall(rf"(?<!not ){_LETTER}", text))
    return letters.pop() if len(letters) == 1 else None


@dataclass(frozen=True)
class BuiltinReward:
    """Scores 1 if the response matches any of the row's answers, once `parse` has read both."""

    parse: Callable[[str], Any]
    matches: Callable[[Any, Any], bool]

    def __call__(self, completions: list[Any], answer: list[Any], **_columns: Any) -> list[float]:
        scores = []
        for completion, expected in zip(completions, answer, strict=True):
            found = self.parse(completion if isinstance(completion, str) else completion[-1]["content"])
            scores.append(float(any(self.matches(found, wanted) for wanted in self.targets(expected))))
        return scores

    def targets(self, answer: Any) -> list[Any]:
        """The parsed answers. One with nothing left to match is dropped: an empty match scores 0."""
        answers = answer if isinstance(answer, list) else [answer]
        if not answers or not all(isinstance(one, str | int | float) for one in answers):
            raise ValueError(f"'answer' must be text, a number or a list of them, not {brief(answer)}")
        texts = (f"{Decimal(repr(one)):f}" if isinstance(one, float) else str(one) for one in answers)
        return [target for target in map(self.parse, texts) if target]


def _plain_number(text: str) -> str:
    text = re.sub(r"(?<!\d)\.", "0.", text.replace(",", ""))
    return text.rstrip("0").removesuffix(".") if text.count(".") == 1 else text


def _same(found: Any, wanted: Any) -> bool:
    return found == wanted


def _holds(found: list[str], wanted: list[str]) -> bool:
    return f" {' '.join(wanted)} " in f" {' '.join(found)} "


BUILTIN_REWARDS = {
    "exact_match": BuiltinReward(words, _same),
    "contains": BuiltinReward(words, _holds),
    "choice": BuiltinReward(chosen_letter, _same),
}
