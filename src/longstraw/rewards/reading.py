"""Reading a response: its words, the letters that it chooses, and the number that it ends with."""

import re
import string
import unicodedata

_ARTICLES = frozenset({"a", "an", "the"})
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han are written without spaces
_NUMBER = r"(?:(?<![\w.])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)*"
_WORD = re.compile(rf"(?P<number>{_NUMBER})|[{_UNSPACED}]|[^\s{_UNSPACED}.,-]+")

# A bare "A" or "I" that runs on into a sentence is a word, not a choice.
_LETTER = r"(?<![\w'\u2019.])(?![AI] (?!(?:is|because|since|as|or|and)\b)[a-z])([A-J])(?![\w'\u2019]|\.\w|-\w)"
_NO_OTHER = r"(?!\W*(?:or|and|,|/)\W*[A-J]\b(?! [a-z]))"  # "A or B" states no answer
_LONE_LETTER = re.compile(r"\W*([A-Ja-j])\W*")
_BOX = r"\\boxed(?:\{\\(?:text|math)\w*)?"
_STATING = rf"(?i:answer)(?: is| would be)?|(?i:correct|right|best) (?:option|choice) is|{_BOX}"
_STATED_LETTER = re.compile(rf"(?:{_STATING})\W+(?:(?i:option|choice)\W+)?{_LETTER}{_NO_OTHER}")
_LEADING_LETTER = re.compile(r"\W*([A-J])[.):](?!\w)")
_BOXED_NUMBER = re.compile(rf"{_BOX}\{{[\s$\\]*({_NUMBER})")
_MARKED_NUMBER = re.compile(rf"####\s*\$?\s*({_NUMBER})")
_ANY_NUMBER = re.compile(_NUMBER)
_HEADING_MARK = re.compile(r"####(?= *\d+[.):] +\S)")  # Markdown's, as in "#### 1. Add them"
_FRACTION = re.compile(r"\\[dt]?frac\{(\d{1,15})\}\{(\d{1,15})\}|(?<![\d.,/])(\d{1,15})/(\d{1,15})(?![\d/]|[.,]\d)")
_LETTERS = r"(?![AI] (?!(?:are|and)\b)[a-z])[A-J]+(?![\w'\u2019])"
_LETTER_RUN = re.compile(rf"\W*+({_LETTERS}(?:(?:[ \t,;&()*]|\n(?!\n)|and\b)++{_LETTERS}(?! is\b))*+)(?!\W*or\b)")
_LISTED_LETTER = re.compile(r"^[^\w\n]*([A-J])[.)]\s", re.MULTILINE)
_PUNCTUATION = str.maketrans("", "", string.punctuation)
_UNSPACED_CHARACTER = re.compile(f"([{_UNSPACED}])")


def words(text: str) -> list[str]:
    """`text` without case, punctuation, symbols or articles. A number stays whole, so 3.5, 35 and -35 all differ."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    spaced = "".join(" " if unicodedata.category(c)[0] in "PSC" and c not in ".,-" else c for c in text)
    found = (_plain_number(match[0]) if match["number"] else match[0] for match in _WORD.finditer(spaced))
    return [word for word in found if word not in _ARTICLES]


def stated_words(text: str) -> list[str]:
    """Those between the last answer tags, where Search-R1 and its like ask for them; else all."""
    before, closed, _ = text.rpartition("</answer>")
    return words(before.rpartition("<answer>")[2] if closed else text)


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


def _plain_number(text: str) -> str:
    text = re.sub(r"(?<!\d)\.", "0.", text.replace(",", ""))
    return text.rstrip("0").removesuffix(".") if text.count(".") == 1 else text


def chosen_letters(text: str) -> str | None:
    """The run or the list of letters last stated as the answer, or that the text starts with; else its one letter."""
    for part in reversed(re.split(rf"(?i:answers?)(?: is| are)?|{_BOX}", text)):
        if run := _LETTER_RUN.match(part):
            listed = _LISTED_LETTER.findall(part) if _LISTED_LETTER.match(part.lstrip(": \n")) else []
            is_list = listed == sorted(set(listed))  # in any other order, the options are being discussed
            return "".join(sorted(set(re.findall("[A-J]", run[1]) + listed * is_list)))
    return chosen_letter(text)


def marked_number(text: str) -> str | None:
    """GSM8K's form: the last number that follows `####`."""
    return _last_number(_MARKED_NUMBER, text)


def final_number(text: str) -> str | None:
    """The marked number; else the last boxed one; else the last of all. A fraction is read as its value."""
    text = _FRACTION.sub(_quotient, _HEADING_MARK.sub("", text))
    return marked_number(text) or _last_number(_BOXED_NUMBER, text) or _last_number(_ANY_NUMBER, text)


def _quotient(fraction: re.Match[str]) -> str:
    above, below = (int(part) for part in fraction.groups() if part)
    return f"{above / below:.10f}" if below else fraction[0]


def squad_tokens(text: str) -> list[str]:
    """SQuAD's, which LongBench and L-Eval take for F1: in lower case, without ASCII punctuation or articles."""
    return _apart(re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_PUNCTUATION))).split()


def rouge_tokens(text: str) -> list[str]:
    """Runs of letters and digits, in lower case and not stemmed."""
    return re.findall(r"[^\W_]+", _apart(text.lower()))


def _apart(text: str) -> str:
    """A script with no spaces is compared character by character."""
    return _UNSPACED_CHARACTER.sub(r" \1 ", re.sub("[\\u3000-\\u303f\\uff01\\uff0c\\uff1a\\uff1b\\uff1f]", " ", text))


def _last_number(pattern: re.Pattern[str], text: str) -> str | None:
    found = pattern.findall(re.sub(r"\{,\}", ",", text.replace("\u2212", "-").replace("-$", "-")))
    return re.sub(r"^(-?)0+(?=\d)", r"\1", _plain_number(found[-1])) if found else None
