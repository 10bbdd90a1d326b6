"""The readings of a row's answer: the plain texts that it stands for, each with the notation to read responses in.

A response scores by the reading that suits it best. `12,5%` has the readings 12.5 and 0.125, for example.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from longstraw.rewards.numerals import ACCOUNTING_NEGATIVE, CURRENCY, SCALE, Notation, plain_numbers

_LONGEST_NUMBER = 2000  # in characters. A longer answer is taken for text.
_ONE_NUMBER = re.compile(rf"(?:{CURRENCY} *)?[+=]?(?P<number>-?\d+(?:\.\d+)?)(?![.):] +\S) *(?P<unit>\D*)")
_NO_UNIT = re.compile(rf"(?:[.,]-+ ?)?(?:(?P<scale>{SCALE})\.? ?)?{CURRENCY}?\.?")  # 1250,- is a whole amount
_ACCOUNTING = re.compile(rf"(?:{CURRENCY} *)?(?:{ACCOUNTING_NEGATIVE}) ?(?:{SCALE}|{CURRENCY})?")
_ACCOUNTING_WITH_UNIT = re.compile(r"\(\d[\d.,]*[.,]\d+\) ?[A-Za-z]{1,5}")  # (1,250) kg, but not (2024) Smith
_LABEL = re.compile(r"\(\d\)")
_COMMA_LIST = re.compile(r"\D*\d+(?:,\d+)+\D*")
_BARE_LIST = re.compile(r"-?\d+(?:,\d+)+")
_THOUSANDS = re.compile(r"[^\d(]*[1-9]\d{0,2}(?:,\d{3})+\D*")
_MATHEMATICS = re.compile(r"-?\d+/\d+|-?\d+e[+-]\d|.*[\\^].*|\$.*\$", re.DOTALL)  # 2e-1 may have Euler's number
_NUMBER = re.compile(r"\d+(?:\.\d+)?")


@dataclass(frozen=True)
class Reading:
    answer: str
    notation: Notation | None = None  # None leaves the response as it is

    def of_response(self, text: str) -> str:
        """Return a response in the form in which it is compared with `answer`."""
        return plain_numbers(text, self.notation) if self.notation else text


def as_written(answer: str, decimal_mark: str) -> list[Reading]:
    """Return the one reading of a reward that gives numbers no meaning."""
    return [Reading(answer)]


def number_readings(answer: str, decimal_mark: str) -> list[Reading]:
    """Return the readings for a reward that compares final numbers."""
    return _plain_readings(_marked_part(answer, decimal_mark) or answer, decimal_mark, fractions=True)


def word_readings(answer: str, decimal_mark: str) -> list[Reading]:
    """Return the readings for a reward that compares words."""
    if not any(map(str.isnumeric, answer)):
        return [Reading(answer)]
    readings = _plain_readings(answer, decimal_mark, _is_fraction(answer, decimal_mark))
    if len(_NUMBER.findall(readings[0].answer)) > 1:  # a response may list them with bare commas or spaces
        readings.append(Reading(answer))
    elif _may_be_list(answer, decimal_mark):
        readings.append(Reading(answer.replace(",", ", "), Notation()))
    if marked := _marked_part(answer, decimal_mark):
        readings += word_readings(marked, decimal_mark)
    return readings


def math_readings(answer: str, decimal_mark: str) -> list[Reading]:
    """Return the readings for math-verify. An answer that is more than a number is left to it."""
    answer = _marked_part(answer, decimal_mark) or answer
    found = _one_number(answer, decimal_mark)
    if _MATHEMATICS.fullmatch(answer) or not found:
        return [Reading(answer)]
    readings = _plain_readings(answer, decimal_mark, _is_fraction(answer, decimal_mark))
    if found["unit"] == "%":  # math-verify takes only a whole percentage for its bare number
        readings.append(Reading(found["number"], readings[0].notation))
    # As a list, 2,1 differs from 2,10, so the response is not rewritten.
    if _BARE_LIST.fullmatch(answer) and _may_be_list(answer, decimal_mark):
        return [Reading(answer), *(Reading(reading.answer) for reading in readings)]
    return readings


def marked_answer(answer: Any, decimal_mark: str | None) -> str | None:
    """Return the plain number of a worked solution in GSM8K's form, which ends in `#### 18`, or else None."""
    if not isinstance(answer, str) or "####" not in answer:
        return None
    found = _one_number(answer.rpartition("####")[2], decimal_mark or ".")
    return found["number"] if found and _NO_UNIT.fullmatch(found["unit"]) else None


def _plain_readings(answer: str, decimal_mark: str, fractions: bool) -> list[Reading]:
    """Return the answer in plain form, and then any other ways to write the one number that it is."""
    notation = Notation(decimal_mark, _is_accounting(answer, decimal_mark), fractions)
    readings = [Reading(plain_numbers(answer, notation).strip(), notation)]
    found = _one_number(answer, decimal_mark)
    if found and (unit := _NO_UNIT.fullmatch(found["unit"])):
        number = found["number"]
        if unit["scale"]:
            readings += _scaled_readings(number, unit["scale"], notation)
        else:
            readings += [Reading(text, notation) for text in (number, *_without_float_error(number))]
    if decimal_mark == ",":  # a model may write English numbers, whatever the file has
        readings += [_with_decimal_points(reading) for reading in readings]
    return list(dict.fromkeys(readings))


def _with_decimal_points(reading: Reading) -> Reading:
    assert reading.notation
    return Reading(reading.answer, replace(reading.notation, decimal_mark="."))


def _scaled_readings(number: str, scale: str, notation: Notation) -> list[Reading]:
    """Return the value of 12.5% or of 5 million. 100% is not also 1, which too many responses hold by chance."""
    notation = replace(notation, scales=True)
    value = plain_numbers(number + scale, notation)
    if abs(float(value)) <= abs(float(number)) and float(value).is_integer():
        return []
    return [Reading(value, notation)]


def _without_float_error(number: str) -> list[str]:
    """Return what was typed before a float rounded it: 0.1 in 32 bits comes back as 0.10000000149011612."""
    value = float(number)
    if value.is_integer() or not 1e-30 < abs(value) < 1e15:
        return []
    typed = [np.format_float_positional(value, precision=15, fractional=False, trim="-")]  # as spreadsheets show it
    if float(np.float32(value)) == value:
        typed.append(np.format_float_positional(np.float32(value), trim="-"))
    return typed


def _one_number(answer: str, decimal_mark: str) -> re.Match[str] | None:
    """Split an answer that is one number, with any currency or unit, into the plain `number` and the `unit`."""
    if len(answer) > _LONGEST_NUMBER:
        return None
    notation = Notation(decimal_mark, _is_accounting(answer, decimal_mark), fractions=True)
    return _ONE_NUMBER.fullmatch(plain_numbers(answer, notation).strip())


def _marked_part(answer: str, decimal_mark: str) -> str | None:
    """Return what follows the last `####`, if that is one number."""
    _, mark, part = answer.rpartition("####")
    return part.strip() if mark and _one_number(part, decimal_mark) else None


def _is_accounting(answer: str, decimal_mark: str) -> bool:
    """Return whether the whole answer is a negative amount such as (1,250) or 1250-. One digit, (3), is a label."""
    if len(answer) > _LONGEST_NUMBER:
        return False
    if _ACCOUNTING_WITH_UNIT.fullmatch(answer.strip()):
        answer = answer.rpartition(")")[0] + ")"
    plain = plain_numbers(answer, Notation(decimal_mark)).strip()
    return bool(_ACCOUNTING.fullmatch(plain)) and not _LABEL.fullmatch(plain)


def _is_fraction(answer: str, decimal_mark: str) -> bool:
    has_several_parts = len(_NUMBER.findall(plain_numbers(answer, Notation(decimal_mark)))) > 1
    return has_several_parts and bool(_one_number(answer, decimal_mark))


def _may_be_list(answer: str, decimal_mark: str) -> bool:
    """Return whether an answer such as 3,5 may also be a list. In a file with decimal commas it is not."""
    return decimal_mark == "." and bool(_COMMA_LIST.fullmatch(answer)) and not _THOUSANDS.fullmatch(answer)
