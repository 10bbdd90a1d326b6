"""The types of settings, each with the spellings that it accepts."""

import os
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from longstraw.config.units import parse_duration, parse_size

MAX_CONTEXT_LENGTH = 16_777_216


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def lower_or_none(value: Any) -> Any:
    return None if _lower(value) == "none" else _lower(value)


def none_if_auto(value: Any) -> Any:
    return None if _lower(value) == "auto" else value


def size_text(value: Any) -> Any:
    if none_if_auto(value) is None:
        return None
    parse_size(str(value))
    return str(value)


def time_text(value: Any) -> Any:
    if not parse_duration(str(value)):
        raise ValueError("it should be above 0")
    return str(value)


def trackers(value: Any) -> Any:
    names = listed(value)
    if not isinstance(names, list | tuple):
        return names
    return [*dict.fromkeys(name for name in map(str.lower, map(str, names)) if name != "none")] or None


def _number_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float | date) and not isinstance(value, bool) else value


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float | os.PathLike) else value


def _path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Text = Annotated[str, BeforeValidator(_path_text), Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(listed)]
Label = Annotated[Text, BeforeValidator(_number_as_text), Field(max_length=10_000)]
Numbers = Annotated[list[Number], BeforeValidator(listed)]
AnyCase = BeforeValidator(_lower)
Count = Annotated[Whole, Field(ge=1, le=MAX_CONTEXT_LENGTH)] | Annotated[Literal["auto"], AnyCase]
Device = Literal["auto", "cpu", "cuda", "p4", "t4", "rtx4090", "a100", "h100", "h20", "h200"]
LossType = Literal["dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default=default, description=description, **limits)
