"""`[CONFIG.yaml] [--key value ...]`: a flag for every setting."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from longstraw.cli.parser import Parser
from longstraw.config.files import parse_yaml, read_settings
from longstraw.config.settings import LongStrawConfig, require_known_setting

_FIELDS = LongStrawConfig.model_fields


class SettingsParser(Parser):
    def __init__(self, command: str, description: str, takes_model: bool = False) -> None:
        usage = f"%(prog)s {'RUN_OR_MODEL ' * takes_model}[CONFIG.yaml] [--key value ...]"
        super().__init__(command, description, usage=usage)
        if takes_model:
            self.add_argument(
                "run_or_model", metavar="RUN_OR_MODEL", help="A run, a model, or a folder of checkpoints."
            )
            self.add_argument(
                "--checkpoint", metavar="best|last|all|STEP", help="Which of its checkpoints. Default: last."
            )
        self.add_argument("config_file", nargs="?", type=Path, metavar="CONFIG.yaml", help="Flags override it.")
        group = self.add_argument_group("settings")
        for name, field in _FIELDS.items():
            kinds = list(_kinds(field.annotation))
            choices = [kind for kind in kinds if isinstance(kind, str)]
            options: dict[str, Any] = {"metavar": "|".join(choices) if len(choices) > 1 else "VALUE"}
            if list in kinds:
                options |= {"nargs": "+", "action": "extend"}
            elif bool in kinds:
                options |= {"nargs": "?", "const": "true", "metavar": "true|false"}
            default = "" if field.default is None else f" Default: {str(field.default).lower()}."
            group.add_argument(f"--{name}", default=argparse.SUPPRESS, help=f"{field.description}{default}", **options)

    def unknown_flag(self, name: str) -> None:
        require_known_setting(name)


def settings_from(arguments: argparse.Namespace) -> LongStrawConfig:
    return LongStrawConfig(**given_settings(arguments))


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those in the file and the flags, not yet validated."""
    from_file = read_settings(arguments.config_file) if arguments.config_file else {}
    flags = {name: _flag_value(name, text) for name, text in vars(arguments).items() if name in _FIELDS}
    return from_file | ({"num_steps": None} if flags.get("num_train_epochs") else {}) | flags


def _flag_value(name: str, given: str | list[str]) -> Any:
    """Text is left for the config to convert, but for `null`, `[a, b]` and `{key: value}`."""
    if isinstance(given, list) and len(given) > 1:
        return given
    text = given[0] if isinstance(given, list) else given
    kinds = list(_kinds(_FIELDS[name].annotation))
    if type(None) in kinds and text in ("null", "None"):
        return None
    # A stop string such as [END] is itself, so a list of them must be quoted: ["\n", "[END]"].
    opening = ('["', "['") if name == "stop_strings" else "["
    if dict in kinds or (list in kinds and text.startswith(opening) and text.endswith("]")):
        return parse_yaml(text, f"--{name}")
    return text


def _kinds(annotation: Any) -> Iterator[Any]:
    """The classes and literal values that a type is made of."""
    origin = get_origin(annotation)
    yield origin or annotation
    if origin is Literal:
        yield from get_args(annotation)
    elif origin not in (list, dict):
        for part in get_args(annotation):
            yield from _kinds(part)
