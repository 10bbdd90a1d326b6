"""Finding the answers whose numbers could be read in another way, so that a run can say which way it reads them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from longstraw.errors import brief
from longstraw.rewards.extraction import MONTH, all_numbers, final_number
from longstraw.rewards.readings import number_readings

EITHER_MARK = "in this file, a comma or a point could be the decimal mark or a separator"

_LABEL_OR_NEGATIVE = re.compile(r"\(\d+\)|- \d+")
_SHORTENED = re.compile(r"-?\d[.,]\d{5}E\+(?:1[1-9]|[2-9]\d)")  # how Excel saves a number of 12 digits or more
_ERROR_CELL = re.compile(r"#(?:DIV/0!|N/A|VALUE!|REF!|NAME\?|NUM!|NULL!)|Err:\d{3}")
_DATE = re.compile(rf"\d[ -]{MONTH}|\b{MONTH}[ -]\d|\d\.\d+\.\d")
_LEADS_TO_ANSWER = re.compile(r"####|\\boxed|(?i:answer is)")


class Ambiguity(NamedTuple):
    kind: str  # what the answer could also be
    reading: str  # how this answer is read
    remedy: str


def ambiguities(answer: str, decimal_mark: str, wants_one_number: bool) -> Iterator[Ambiguity]:
    """Yield the ambiguities of an answer."""
    if _ERROR_CELL.fullmatch(answer.strip()):
        yield Ambiguity("it could be a spreadsheet's error", f"{brief(answer)} is taken as it is", "Mend the formula")
    if not any(map(str.isnumeric, answer)):
        return
    stated = answer.rpartition("####")[2].strip()
    plain = _plain(answer, decimal_mark)
    reading = f"{brief(stated)} is read as {brief(plain)}"

    other = _plain(answer, "." if decimal_mark == "," else ",")
    if other != plain:
        yield Ambiguity(
            EITHER_MARK,
            f"{reading}, not as {brief(other)}",
            "If that is wrong, write the answers with decimal points and no thousands separators, in JSON Lines",
        )
    if _LABEL_OR_NEGATIVE.fullmatch(stated):
        yield Ambiguity(
            "it could be a negative amount or an item of a list",
            f"{brief(stated)} is read as {all_numbers(plain)[0]}",
            "If that is wrong, write the plain number, with a minus directly before it if it is negative",
        )
    if _SHORTENED.fullmatch(stated):
        yield Ambiguity(
            "it could be a longer number that a spreadsheet has rounded to six digits",
            reading,
            "If digits are lost, format the column as text and save the file again",
        )
    if wants_one_number:
        yield from _several_numbers(answer, plain)


def _plain(answer: str, decimal_mark: str) -> str:
    return number_readings(answer, decimal_mark)[0].answer


def _several_numbers(answer: str, plain: str) -> Iterator[Ambiguity]:
    final = final_number(plain)
    if final is None:
        return
    last_part = _LEADS_TO_ANSWER.split(plain)[-1]
    if len(all_numbers(last_part)) > 1 or _DATE.search(last_part):
        yield Ambiguity(
            "it is a date, a time or a range, or has several numbers, and the reward wants one number",
            f"for {brief(answer)}, a response must end in {' and '.join(final.series)}",
            "If that is wrong, put the number after ####, or set reward to contains or exact_match",
        )
