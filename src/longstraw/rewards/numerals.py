"""Rewriting the numbers in a text in plain form: `1.250,5`, `1 250,5` and `1.2505E+03` all become `1250.5`.

An answer and its responses go through the same rewriting, so a response that copies the answer always matches it.
"""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Context, Decimal, Inexact

_CURRENCY_CODES = "USD EUR GBP CHF JPY CNY INR CAD AUD BRL SEK NOK DKK PLN CZK RUB Fr Rs kr z\u0142".split()
CURRENCY = rf"(?:(?:US|[ACR]|\\)?[$\u00a2-\u00a5\u20a0-\u20c0]|(?:{'|'.join(_CURRENCY_CODES)})(?![A-Za-z])\.?)"

# The power of ten that each of these stands for, after a number.
_SCALES = {
    **dict.fromkeys(("%", "\\%", "percent"), -2),
    "\u2030": -3,
    **dict.fromkeys(("thousand", "Thousand", "k", "K"), 3),
    **dict.fromkeys("\u4e07\u842c", 4),
    **dict.fromkeys(("lakh", "Lakh"), 5),
    **dict.fromkeys(("million", "Million", "mn", "M", "Mio"), 6),
    **dict.fromkeys(("crore", "Crore"), 7),
    **dict.fromkeys("\u4ebf\u5104", 8),
    **dict.fromkeys(("billion", "Billion", "bn", "B", "Mrd"), 9),
    **dict.fromkeys(("trillion", "Trillion"), 12),
}
SCALE = rf"(?:{'|'.join(map(re.escape, _SCALES))})(?![A-Za-z])"

_ASCII = str.maketrans(
    {
        **dict.fromkeys("\u00a0\u2007\u2009\u202f", " "),  # no-break and thin spaces
        **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212\ufe63\uff0d", "-"),
        **dict.fromkeys("\u2019\u02bc", "'"),
        **dict.fromkeys("\u200e\u200f\u061c"),  # invisible marks of direction
        "\u2044": "/",
        "\u066a": "%",
        "\u066b": ".",
        "\u066c": "'",
    }
)
_FULL_WIDTH_RUN = re.compile(
    # A full-width comma between ASCII digits is the comma of a Chinese sentence.
    "(?:[\uff04\uff05\uff08\uff09\uff0b\uff0e-\uff19\uffe5]|(?<=[\uff10-\uff19])[\uff0c\uff25\uff45])+"
)
_OTHER_DIGIT = re.compile(r"[^\D0-9]")
_VULGAR_FRACTION = re.compile("(\\d?)([\u00bc-\u00be\u2150-\u215e])")
_SUPERSCRIPT = re.compile("(?<=\\d)[\u207a\u207b]?[\u00b2\u00b3\u00b9\u2070\u2074-\u2079]+")
_LATEX_COMMA = re.compile(r"(?<=\d)(?:\{,\}|,\\!)(?=\d)")
_LATEX_SPACE = re.compile(r"(?<=\d)\\[, ](?=\d)")
_EXCEL_TEXT = re.compile(r"""="([^"\n]{1,40})"|(?<![\w'])'(?=[-+]?\d)""")  # two ways to keep a cell as text

_MINUS_AS_WORD = re.compile(r"(?<![\d)] )\b(?:[Mm]inus|[Nn]egative) (?=\d)")  # but not in 10 minus 5

_PAIR = re.compile(r"(\[-?\d+|\(-?\d\d?),(?!\d{3}\b)(?=\d+[\])])")  # a point or an interval, such as (3,5)
_NUMERAL = re.compile(
    r"""(?<!\d)(?<!\d[.,])
    (?P<digits>
        (?<![A-Za-z.])(?<!\d[:/]) [1-9]\d{0,2} (?:[ ]\d{3})+ (?:[.,]\d+)?  # 1 250,5
      | [1-9]\d{0,2} (?:'\d{3})+ (?:[.,]\d+)?                              # 1'250.5
      | [1-9]\d{0,2} (?:,\d{3})+ (?:\.\d+)?                                # 1,250.5
      | [1-9]\d? (?:,\d\d)+ ,\d{3} (?:\.\d+)?                              # 1,25,000.5
      | [1-9]\d{0,2} (?:\.\d{3})+ (?:,\d+)?                                # 1.250,5
      | \d+ (?:[.,]\d+)?                                                   # 1250,5
      | (?<![\w.]) \.\d+                                                   # .5
      | (?<![^\s{-])(?<!\d[ ]) ,\d+                                        # ,5
    )
    (?![.,]?\d)  # or it is part of a list, a date or a version
    (?: [eE](?P<exponent>[+-]?\d{1,3}) (?![\dA-Za-z]) )?""",
    re.VERBOSE,
)
_EITHER_MARK = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")

# The patterns below are for numerals that are plain already.
_PLAIN = r"\d++(?:\.\d++)?"
_POWER_OF_TEN = re.compile(
    rf"(?<![\d.^/A-Za-z])(?:({_PLAIN}) ?(?:[x*\u00d7\u00b7\u22c5]|\\times|\\cdot) ?)?"
    r"10\^(?:\{([+-]?\d{1,3})\}|\(([+-]?\d{1,3})\)|([+-]?\d{1,3})(?!\.?\d))"
)
_FRACTION = re.compile(
    r"(?:(?<![\d.,/^])(?P<whole>\d{1,15})(?: |(?=\\)))?"
    r"(?P<fraction>\\[dt]?frac\{-?\d{1,15}\}\{\d{1,15}\}"
    r"|(?<![\d.,/])(?!0\d)\d{1,15}/[1-9]\d{0,14}(?![\d/]|[.,]\d))"  # not a part of a date or of a longer number
)
_AMOUNT = rf"(?:{CURRENCY} *+)?{_PLAIN}(?: ?(?:{CURRENCY}|\\?%))?"
ACCOUNTING_NEGATIVE = rf"\( ?({_AMOUNT}) ?\)|(?<![\d.])({_AMOUNT}) ?-(?!\w| \d)|(?<![^\s{{])(?<![\d)] )- ({_AMOUNT})"
_ACCOUNTING_NEGATIVE = re.compile(ACCOUNTING_NEGATIVE)
_SIGN_AND_CURRENCY = re.compile(rf"(?<![\w.%])(?:-({CURRENCY}) *+|({CURRENCY})-)(?=\d)")
_SCALED = re.compile(rf"(?<![\d.])({_PLAIN}) ?({SCALE})")


@dataclass(frozen=True)
class Notation:
    """How to read the forms that mean different things in different texts."""

    decimal_mark: str = "."  # with a comma, 1,250 is 1.25 and 1.250 is 1250
    accounting: bool = False  # (5), 5- and - 5 are -5
    fractions: bool = False  # 3/4 is 0.75
    scales: bool = False  # 5% is 0.05, and 5 million is 5000000


def plain_numbers(text: str, notation: Notation) -> str:
    """Return `text` with each number written as ASCII digits, with at most a minus and a decimal point."""
    text = _MINUS_AS_WORD.sub("-", _in_ascii(text))
    if notation.decimal_mark == ".":
        text = _PAIR.sub(r"\1, ", text)
    text = _NUMERAL.sub(lambda numeral: _plain_numeral(numeral, notation.decimal_mark), text)
    text = _POWER_OF_TEN.sub(lambda power: _shifted(power[1] or "1", int(_last_group(power))), text)
    if notation.fractions:
        text = _FRACTION.sub(_fraction_value, text)
    if notation.accounting:
        text = _ACCOUNTING_NEGATIVE.sub(lambda negative: f" -{_last_group(negative)}", text)
    text = _SIGN_AND_CURRENCY.sub(lambda signed: f"{_last_group(signed)} -", text)
    if notation.scales:
        text = _SCALED.sub(lambda scaled: _shifted(scaled[1], _SCALES[scaled[2]]), text)
    return text


def _in_ascii(text: str) -> str:
    """Replace the digits, signs and separators of Unicode and LaTeX by ASCII's, and remove Excel's quotes."""
    if not text.isascii():
        text = _FULL_WIDTH_RUN.sub(lambda run: _decomposed(run[0]), text)
        text = _OTHER_DIGIT.sub(lambda digit: str(unicodedata.digit(digit[0])), text)
        text = _VULGAR_FRACTION.sub(lambda found: f"{found[1]} {_decomposed(found[2])}".lstrip(), text)
        text = _SUPERSCRIPT.sub(lambda power: f"^{_decomposed(power[0])}", text)
        text = text.translate(_ASCII)
    text = _LATEX_SPACE.sub(" ", _LATEX_COMMA.sub(",", text))
    return _EXCEL_TEXT.sub(r"\1", text)


def _decomposed(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _plain_numeral(numeral: re.Match[str], decimal_mark: str) -> str:
    digits = numeral["digits"]
    marks = re.findall("[.,]", digits)
    if _EITHER_MARK.fullmatch(digits) and not numeral["exponent"]:
        is_whole_amount = numeral.string.startswith((",-", ".-"), numeral.end())  # as in 2.500,-
        has_decimals = marks == [decimal_mark] and not is_whole_amount
    else:  # a thousands separator is repeated, or another mark follows it
        has_decimals = bool(marks) and marks.count(marks[-1]) == 1

    if has_decimals:
        whole, _, decimals = digits.rpartition(marks[-1])
        plain = f"{_only_digits(whole) or 0}.{decimals}"
    else:
        plain = _only_digits(digits)
    return _shifted(plain, int(numeral["exponent"])) if numeral["exponent"] else plain


def _only_digits(text: str) -> str:
    return re.sub(r"\D", "", text)


def _shifted(plain: str, exponent: int) -> str:
    """Multiply by a power of ten, exactly."""
    return f"{Decimal(f'{plain}e{exponent}'):f}"


def _fraction_value(found: re.Match[str]) -> str:
    """Return a fraction's value, with 10 decimals if they never end. A whole number before a proper one is added."""
    numerator, denominator = map(int, re.findall(r"-?\d+", found["fraction"]))
    if not denominator:
        return found[0]
    before = ""
    if found["whole"] and 0 < numerator < denominator:
        numerator += int(found["whole"]) * denominator
    elif found["whole"]:
        before = f"{found['whole']} "
    context = Context(prec=80)
    value = context.divide(numerator, denominator)
    return before + format(value, ".10f" if context.flags[Inexact] else "f")


def _last_group(match: re.Match[str]) -> str:
    """Return the last group that took part in a match."""
    return match[match.lastindex or 0]
