"""The argument parser that all commands use."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from longstraw.config.files import setting_name
from longstraw.errors import UserError, did_you_mean


class Parser(argparse.ArgumentParser):
    """An argument parser that raises every mistake as one `UserError`, instead of printing its usage and exiting."""

    def __init__(self, command: str, description: str, **options: Any) -> None:
        super().__init__(prog=f"longstraw {command}", description=description, allow_abbrev=False, **options)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Parse `arguments`, in which a flag may be written in any case and with dashes, as in `--num-steps`."""
        return self.parse_args([self._normalize(argument) for argument in arguments])

    def add_json_flag(self) -> None:
        self.add_argument("--json", action="store_true", help="Print the result as JSON.")

    def reject_flag(self, name: str) -> None:
        """Raise a `UserError` for the unknown flag `--name`, and suggest the nearest known one."""
        known = [flag.lstrip("-") for flag in self._option_string_actions]
        raise UserError(f"Unknown flag --{name}.{did_you_mean(name, known, cutoff=0.3)}")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def _normalize(self, argument: str) -> str:
        """Return a flag in the spelling that it was declared with, and any other argument unchanged."""
        is_flag = argument.startswith("--") and argument[2:3].isalpha()
        if not is_flag:
            return argument
        given_name, equals, value = argument[2:].partition("=")
        name = setting_name(given_name)
        if f"--{name}" not in self._option_string_actions:
            self.reject_flag(name)
        return f"--{name}{equals}{value}"
