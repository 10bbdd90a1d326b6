"""The argument parser that all commands use."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from longstraw.config.files import setting_name
from longstraw.errors import MISSPELLING_CUTOFF, UserError, did_you_mean


class Parser(argparse.ArgumentParser):
    """An argument parser that raises every mistake as one `UserError`, instead of printing its usage and exiting."""

    def __init__(self, command: str, description: str, **options: Any) -> None:
        super().__init__(prog=f"longstraw {command}", description=description, allow_abbrev=False, **options)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Parse `arguments`, in which a flag may be written in any case and with dashes, as in `--num-steps`."""
        normalized = [_normalize(argument) for argument in arguments]
        given = dict.fromkeys(argument[2:].partition("=")[0] for argument in normalized if _is_flag(argument))
        if unknown := [name for name in given if name not in self.flag_names]:
            self.reject_flags(unknown, normalized)
        return self.parse_args(normalized)

    @property
    def flag_names(self) -> list[str]:
        return [flag[2:] for flag in self._option_string_actions if _is_flag(flag)]

    def add_json_flag(self) -> None:
        self.add_argument("--json", action="store_true", help="Print the result as JSON.")

    def add_number_flags(self, flags: Sequence[tuple[str, int, str]]) -> None:
        """Add flags that take a whole number, each given as its name, its default and its help."""
        for name, default, text in flags:
            self.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"{text} Default: {default}.")

    def reject_flags(self, names: Sequence[str], arguments: Sequence[str]) -> None:
        """Raise a `UserError` for the unknown flags of these `names` among the `arguments`."""
        sentences = [
            f"Unknown flag --{name}.{did_you_mean(name, self.flag_names, MISSPELLING_CUTOFF)}" for name in names
        ]
        raise UserError(f"{' '.join(sentences)} See `{self.prog} --help`.")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _is_flag(argument: str) -> bool:
    return argument.startswith("--") and argument[2:3].isalpha()


def _normalize(argument: str) -> str:
    """Return a flag in the spelling that flags are declared with, and any other argument unchanged."""
    if not _is_flag(argument):
        return argument
    name, equals, value = argument[2:].partition("=")
    return f"--{setting_name(name)}{equals}{value}"
