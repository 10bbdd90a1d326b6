"""The arguments `[CONFIG.yaml] [--key value ...]`: a flag for every setting, and the help that lists them."""

import argparse
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from longstraw.cli.parser import Parser
from longstraw.config.files import parse_yaml, read_settings, setting_name
from longstraw.config.other_trainers import VERL_SECTIONS
from longstraw.config.settings import LongStrawConfig
from longstraw.config.table import GROUPS, traits_of
from longstraw.config.traits import Command
from longstraw.config.unknown import require_known_settings
from longstraw.config.uses import objectives_using
from longstraw.errors import UserError

_FIELDS = LongStrawConfig.model_fields
_VERL_OVERRIDE = re.compile(rf"\+*((?:{'|'.join(VERL_SECTIONS)})(?:\.\w+)+=.*)")  # as in data.train_files=a.parquet
_TRL_RECIPE_KEY = "model_name_or_path"  # a file that has it is a recipe of TRL's

_SYNTAX_NOTE = "A list is several values after one flag, a mapping is YAML, and null unsets a setting."
_OTHER_SETTINGS_NOTE = (
    "This command accepts the other settings too, so that it can be given a training config. "
    "`longstraw train --help` lists them all."
)
_RUN_DEFAULTS_NOTE = (
    "For a run, the values that it was trained with replace the defaults below, except those that depend on the "
    "machine."
)


class SettingsParser(Parser):
    """A parser that accepts every setting, and whose `--help` shows the ones that affect its command.

    With `takes_model`, the first argument is a run or a model. `help_texts` replaces the help of any setting that
    means something else to this command than it does in training.
    """

    def __init__(
        self, command: str, description: str, takes_model: bool = False, help_texts: Mapping[str, str] | None = None
    ) -> None:
        self._command = Command[command.upper()]
        self._takes_model = takes_model
        self._help_texts = help_texts or {}
        arguments = "[CONFIG.yaml] [--key value ...]"
        epilog = _SYNTAX_NOTE
        if takes_model:
            arguments = f"RUN_OR_MODEL {arguments}"
            description = f"{description} {_RUN_DEFAULTS_NOTE}"
        if self._command is not Command.TRAIN:
            epilog = f"{epilog} {_OTHER_SETTINGS_NOTE}"
        super().__init__(command, description, usage=f"%(prog)s {arguments}", epilog=epilog)

        if takes_model:
            self._add_model_arguments()
        self.add_argument(
            "config_file", nargs="?", type=Path, metavar="CONFIG.yaml", help="A file of settings, which flags override."
        )
        self._add_settings()

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Parse `arguments`. An override in verl's syntax counts as a flag, so that it gets the same advice."""
        rewritten = []
        for previous, argument in pairwise(["", *arguments]):
            override = _VERL_OVERRIDE.fullmatch(argument)
            is_value = previous.startswith("--") and "=" not in previous
            rewritten.append(f"--{override[1]}" if override and not is_value else argument)
        parsed = super().parse(self._ending_train_data(rewritten))
        *others, last = getattr(parsed, "train_data", [""])
        if others and not parsed.config_file and _holds_settings(Path(last)):
            parsed.train_data, parsed.config_file = others, Path(last)
        return parsed

    def reject_flags(self, names: Sequence[str], arguments: Sequence[str]) -> None:
        """Raise one `UserError` for the unknown flags, and for any unknown keys in the settings file."""
        known_flags = self.flag_names
        for name in names:
            self.add_argument(f"--{name}", nargs="*", help=argparse.SUPPRESS)
        in_file = {}
        with suppress(UserError):  # any other mistake is reported once these are mended
            if config_file := self.parse_args(arguments).config_file:
                in_file = read_settings(config_file)
        if _TRL_RECIPE_KEY in in_file:
            in_file = {}
        require_known_settings(in_file | dict.fromkeys(names), known_flags)

    def _ending_train_data(self, arguments: list[str]) -> list[str]:
        """Give `--train_data` only one value if RUN_OR_MODEL may follow that, as it does when flags come first."""
        if not (self._takes_model and arguments and arguments[0].startswith("--")):
            return arguments
        for index, (flag, value) in enumerate(pairwise(arguments)):
            if setting_name(flag.removeprefix("--")) == "train_data" and flag.startswith("--"):
                return [*arguments[:index], f"{flag}={value}", *arguments[index + 2 :]]
        return arguments

    def _add_model_arguments(self) -> None:
        self.add_argument("run_or_model", metavar="RUN_OR_MODEL", help="A run, a model, or a folder of checkpoints.")
        self.add_argument("--checkpoint", metavar="best|last|all|STEP", help="Which checkpoint to use. Default: last.")

    def _add_settings(self) -> None:
        """Add a flag for each setting. argparse leaves out of the help a section in which every flag is hidden."""
        usual_section = self.add_argument_group("Usual settings")
        for title, group in GROUPS.items():
            group_section = self.add_argument_group(title)
            for name in group.model_fields:
                section = usual_section if self._command in traits_of(name).usual_in else group_section
                # With no default, only the flags that were given appear in the parsed arguments.
                section.add_argument(f"--{name}", default=argparse.SUPPRESS, help=self._help(name), **_flag_shape(name))

    def _help(self, name: str) -> str:
        """Return the help of a setting's flag, or argparse's mark for a hidden flag."""
        traits, field = traits_of(name), _FIELDS[name]
        if self._command not in traits.affects:
            return argparse.SUPPRESS
        if name in self._help_texts:
            return self._help_texts[name]
        text = str(field.description)
        if field.default is not None:
            text += f" Default: {str(field.default).lower()}."
        if traits.scope and self._command in Command.TRAIN | Command.CHECK:  # these refuse it for other objectives
            text += f" Only for {', '.join(objectives_using(name))}."
        return text


def settings_from(arguments: argparse.Namespace) -> LongStrawConfig:
    """Return the validated config that the settings file and the flags describe."""
    return LongStrawConfig(**given_settings(arguments))


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings in the file, overridden by those in the flags. They are not validated."""
    settings = read_settings(arguments.config_file) if arguments.config_file else {}
    flags = {name: _flag_value(name, given) for name, given in vars(arguments).items() if name in _FIELDS}
    if _TRL_RECIPE_KEY in settings:
        from longstraw.trl.recipes import read_recipe  # which imports torch

        return read_recipe(settings, flags)
    if flags.get("num_train_epochs"):  # or the file's num_steps would override the flag
        settings["num_steps"] = None
    return settings | flags


def _holds_settings(path: Path) -> bool:
    """Return whether a file that follows `--train_data` is CONFIG.yaml, and not one more data set."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return True
    try:
        return path.is_file() and read_settings(path).keys() <= _FIELDS.keys()
    except (UserError, OSError):
        return False


def _flag_shape(name: str) -> dict[str, Any]:
    """Return the options for `add_argument` that say how many values a setting's flag takes, and how they are shown."""
    parts = _type_parts(_FIELDS[name].annotation)
    choices = [part for part in parts if isinstance(part, str)]
    metavar = "|".join(choices) if len(choices) > 1 else "VALUE"
    if list in parts:  # given twice, a flag that may also take one plain value keeps its last
        return {"nargs": "+", "action": "store" if str in parts else "extend", "metavar": metavar}
    if bool in parts:
        return {"nargs": "?", "const": "true", "metavar": "true|false"}
    return {"metavar": metavar}


def _flag_value(name: str, given: str | list[str]) -> Any:
    """Parse `null`, `[a, b]` and `{key: value}`. Any other text is left for the config to convert."""
    if isinstance(given, list) and len(given) > 1:
        return given
    text = given[0] if isinstance(given, list) else given
    parts = _type_parts(_FIELDS[name].annotation)
    if type(None) in parts and text in ("null", "None"):
        return None
    if dict in parts or (list in parts and _is_yaml_list(name, text)):
        return parse_yaml(text, f"--{name}")
    return text


def _is_yaml_list(name: str, text: str) -> bool:
    if name == "stop_strings":
        # [END] is one stop string, so the items of a list must be quoted: ["\n", "[END]"].
        return text.startswith(('["', "['")) and text.endswith("]")
    return text.startswith("[") and text.endswith("]")


def _type_parts(annotation: Any) -> list[Any]:
    """Return the classes and literal values that a type is made of, without looking inside lists and dicts."""
    origin = get_origin(annotation)
    parts = [origin or annotation]
    if origin is Literal:
        parts += get_args(annotation)
    elif origin not in (list, dict):
        for argument in get_args(annotation):
            parts += _type_parts(argument)
    return parts
