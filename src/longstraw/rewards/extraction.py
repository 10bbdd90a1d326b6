"""Extracting what a response answers: its words, the letters that it chooses, or the number that it ends with.

Numbers are expected in plain form, as `numerals.plain_numbers` writes them.
"""

import re
import string
import unicodedata
from typing import NamedTuple

from longstraw.rewards.numerals import CURRENCY

_ARTICLES = frozenset({"a", "an", "the"})
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han are written without spaces
_MINUS = rf"(?:(?<![\w.%])|(?<=[{_UNSPACED}]))-"
_NUMBER = rf"(?:{_MINUS})?(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)*"
_WORD = re.compile(rf"(?P<number>{_NUMBER})|[{_UNSPACED}]|[^\s{_UNSPACED}.,-]+")

# A bare "A" or "I" that runs on into a sentence is a word, not a choice.
_LETTER = r"(?<![\w'\u2019.])(?![AI] (?!(?:is|because|since|as|or|and)\b)[a-z])([A-J])(?![\w'\u2019]|\.\w|-\w)"
_NO_OTHER = r"(?!\W*(?:or|and|,|/)\W*[A-J]\b(?! [a-z]))"  # "A or B" states no answer
_LONE_LETTER = re.compile(r"\W*([A-Ja-j])\W*")
_BOX = r"\\boxed(?:\{\\(?:text|math)\w*)?"
_ANSWER_PHRASE = rf"(?i:answer)(?: is| would be)?|(?i:correct|right|best) (?:option|choice) is|{_BOX}"
_STATED_LETTER = re.compile(rf"(?:{_ANSWER_PHRASE})\W+(?:(?i:option|choice)\W+)?{_LETTER}{_NO_OTHER}")
_LEADING_LETTER = re.compile(r"\W*([A-J])[.):](?!\w)")

MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)(?:uary|ruary|ch|il|e|y|ust|tember|ober|ember)?\b"
_JOINT = rf"[ ,;:/^~*+%xT\u00b1\u00d7\u2014-]|to|and|or|st|nd|rd|th|[ap]m|{MONTH}|{CURRENCY}"
# One number, or several that belong together: a date, a time, a range or a list.
_SERIES = rf"(?P<series>{_NUMBER}(?:(?:{_JOINT}){{1,8}}?{_NUMBER})*)"
_BOXED_SERIES = re.compile(rf"{_BOX}\{{[\s$\\]*+(?:{CURRENCY}\s*+)?\+?{_SERIES}")
_MARKED_SERIES = re.compile(rf"####\s*+(?:{CURRENCY}\s*+)?\+?{_SERIES}")
_ANY_SERIES = re.compile(_SERIES)
_ANY_NUMBER = re.compile(_NUMBER)
_HEADING_MARK = re.compile(r"####(?= *\d+[.):] +\S)")  # Markdown's, as in "#### 1. Add them"
# The digit of a unit, as in m2, CO2 or s^-1.
_UNIT_DIGIT = re.compile(r"(?<=[A-Za-z])\}?\^\{?-?\d|(?<![A-Za-z])(?:[kcdm]?m|ft|CO)[23](?![.,]?\d)")

_LETTERS = r"(?![AI] (?!(?:are|and)\b)[a-z])[A-J]+(?![\w'\u2019])"
# One or more chosen letters, as in "AC", "A, C" or "A and C".
_LETTER_RUN = re.compile(rf"\W*+({_LETTERS}(?:(?:[ \t,;&()*]|\n(?!\n)|and\b)++{_LETTERS}(?! is\b))*+)(?!\W*or\b)")
_LISTED_LETTER = re.compile(r"^[^\w\n]*([A-J])[.)]\s", re.MULTILINE)

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_UNSPACED_CHARACTER = re.compile(f"([{_UNSPACED}])")
_CJK_PUNCTUATION = re.compile("[\\u3000-\\u303f\\uff01\\uff0c\\uff1a\\uff1b\\uff1f]")


class Stated(NamedTuple):
    """The number that a text gives as its answer."""

    number: str
    series: tuple[str, ...]  # all numbers of the date, time, range or list that it is a part of, or else only itself


def words(text: str) -> list[str]:
    """Split text into words, without case, punctuation, symbols or articles.

    A number stays whole, so 3.5, 35 and -35 all differ.
    """
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    # Unicode's punctuation, symbols and control characters separate words, but for those that a number may hold.
    spaced = "".join(" " if unicodedata.category(char)[0] in "PSC" and char not in ".,-" else char for char in text)
    result = []
    for match in _WORD.finditer(spaced):
        if match["number"]:
            result.append(_normalize_number(match[0]))
        elif match[0] not in _ARTICLES:
            result.append(match[0])
    return result


def stated_words(text: str) -> list[str]:
    """Return the words inside the last `<answer>` tags, where Search-R1 asks for them, or else all words."""
    before, closing_tag, _ = text.rpartition("</answer>")
    if closing_tag:
        text = before.rpartition("<answer>")[2]
    return words(text)


def chosen_letter(text: str) -> str | None:
    """Return the letter that a response to a multiple-choice question chooses, or None.

    In order of preference, it is the whole response, the last letter stated as the answer, the letter that the response
    starts with, or the only letter that it mentions.
    """
    if lone := _LONE_LETTER.fullmatch(text):
        return lone[1].upper()
    if stated := _STATED_LETTER.findall(text):
        return stated[-1]
    if leading := _LEADING_LETTER.match(text):
        next_letter = chr(ord(leading[1]) + 1)
        copies_the_options = re.search(rf"(?<![\w.]){next_letter}[.)]\s+\S", text)
        return None if copies_the_options else leading[1]
    letters = set(re.findall(rf"(?<!not ){_LETTER}", text))
    return letters.pop() if len(letters) == 1 else None


def chosen_letters(text: str) -> str | None:
    """Return the sorted letters that a response chooses where several may be right, or None.

    They are the run or the list of letters last stated as the answer, or that the response starts with. Failing that,
    this is `chosen_letter`.
    """
    for part in reversed(re.split(rf"(?i:answers?)(?: is| are)?|{_BOX}", text)):
        run = _LETTER_RUN.match(part)
        if not run:
            continue
        letters = set(re.findall("[A-J]", run[1]))
        if _LISTED_LETTER.match(part.lstrip(": \n")):
            listed = _LISTED_LETTER.findall(part)
            if listed == sorted(set(listed)):  # in any other order, the options are being discussed
                letters.update(listed)
        return "".join(sorted(letters))
    return chosen_letter(text)


def marked_number(text: str) -> Stated | None:
    """Return the last number that follows `####`, which is GSM8K's form, or None."""
    return _last_stated(_MARKED_SERIES, text)


def final_number(text: str) -> Stated | None:
    """Return the marked number, or else the last boxed one, or else the last of all."""
    text = _UNIT_DIGIT.sub("", _HEADING_MARK.sub("", text))
    return marked_number(text) or _last_stated(_BOXED_SERIES, text) or _last_stated(_ANY_SERIES, text)


def all_numbers(text: str) -> list[str]:
    """Return every number of a text, normalized and without leading zeros."""
    numbers = _ANY_NUMBER.findall(_UNIT_DIGIT.sub("", text))
    return [re.sub(r"^(-?)0+(?=\d)", r"\1", _normalize_number(number)) for number in numbers]


def squad_tokens(text: str) -> list[str]:
    """Tokenize as SQuAD does, and LongBench and L-Eval for F1: in lower case, without ASCII punctuation or articles."""
    text = text.lower().translate(_PUNCTUATION)
    text = re.sub(r"\b(?:a|an|the)\b", " ", text)
    return _space_out_characters(text).split()


def rouge_tokens(text: str) -> list[str]:
    """Return the runs of letters and digits, in lower case and not stemmed."""
    return re.findall(r"[^\W_]+", _space_out_characters(text.lower()))


def _space_out_characters(text: str) -> str:
    """Make each character of a script that has no spaces a word of its own, and drop that script's punctuation."""
    return _UNSPACED_CHARACTER.sub(r" \1 ", _CJK_PUNCTUATION.sub(" ", text))


def _last_stated(pattern: re.Pattern[str], text: str) -> Stated | None:
    """Return the last match of `pattern`. Of a series, a mark points to the first number, and no mark to the last."""
    matches = pattern.findall(text)
    if not matches:
        return None
    series = tuple(all_numbers(matches[-1]))
    return Stated(series[-1] if pattern is _ANY_SERIES else series[0], series)


def _normalize_number(text: str) -> str:
    """Spell equal numbers alike: "1,000.50" becomes "1000.5", and ".5" becomes "0.5"."""
    text = re.sub(r"(?<!\d)\.", "0.", text.replace(",", ""))
    if text.count(".") == 1:  # with more points it is a version or a date
        text = text.rstrip("0").removesuffix(".")
    return "0" if text == "-0" else text
