"""Printing a command's result."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

from longstraw.errors import printable


class Printable(Protocol):
    """A result that `str` renders for people and `as_dict` for programs."""

    def as_dict(self) -> Mapping[str, Any]: ...


def print_result(result: Printable, as_json: bool) -> None:
    """Print `result` to standard output, as one line of JSON or as text."""
    if as_json:
        print(json.dumps(result.as_dict()))
    else:
        print(printable(str(result)))
