"""An argument parser whose every complaint is one `UserError`."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from longstraw.config.files import setting_name
from longstraw.errors import UserError, did_you_mean


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, **options: Any) -> None:
        super().__init__(prog=f"longstraw {command}", description=description, allow_abbrev=False, **options)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """`--num-steps` is `--num_steps`. An unknown flag is answered with the nearest known one."""
        spelled = []
        for argument in arguments:
            if argument.startswith("--") and argument[2:3].isalpha():
                name, equals, value = argument[2:].partition("=")
                if f"--{setting_name(name)}" not in self._option_string_actions:
                    self.unknown_flag(setting_name(name))
                argument = f"--{setting_name(name)}{equals}{value}"
            spelled.append(argument)
        return self.parse_args(spelled)

    def add_json_flag(self) -> None:
        self.add_argument("--json", action="store_true", help="Print the result as JSON.")

    def unknown_flag(self, name: str) -> None:
        known = [flag.lstrip("-") for flag in self._option_string_actions]
        raise UserError(f"Unknown flag --{name}.{did_you_mean(name, known, cutoff=0.3)}")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")
