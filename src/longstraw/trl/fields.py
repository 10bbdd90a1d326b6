"""The fields of one of TRL's configs, and the refusal of those that longstraw cannot honour."""

import dataclasses
from collections.abc import Iterator, Mapping
from enum import Enum
from importlib import import_module
from types import ModuleType
from typing import Any, Self

from longstraw.errors import UserError, brief
from longstraw.trl.verdicts import Kind, verdict_on

_THEIR_PACKAGES = ("trl", "transformers")


def import_trl() -> ModuleType:
    try:
        return import_module("trl")
    except ImportError:
        raise UserError("TRL's settings and scripts need TRL itself. Install longstraw[trl].") from None


def defaults_of(config_class: type) -> dict[str, Any]:
    """Return the default of each field that TRL or transformers declares. Those of a script's subclass are its own."""
    declared: set[str] = set()
    for parent in config_class.__mro__:
        if parent.__module__.partition(".")[0] in _THEIR_PACKAGES and dataclasses.is_dataclass(parent):
            declared.update(field.name for field in dataclasses.fields(parent))
    defaults = {}
    for field in dataclasses.fields(config_class):
        if field.init and field.name in declared:
            make = field.default_factory
            defaults[field.name] = _plain(field.default if make is dataclasses.MISSING else make())
    return defaults


@dataclasses.dataclass(frozen=True)
class Fields:
    """The values of a config, by name. `config_name` is that of TRL's class, such as GRPOConfig."""

    config_name: str
    values: Mapping[str, Any]
    defaults: Mapping[str, Any]

    @classmethod
    def of(cls, args: Any, config_name: str) -> Self:
        """Read a config object. A plain `TrainingArguments` gets TRL's defaults for all that it lacks."""
        defaults = defaults_of(type(args)) | defaults_of(getattr(import_trl(), config_name))
        return cls(
            config_name, {name: _plain(getattr(args, name, value)) for name, value in defaults.items()}, defaults
        )

    def __getitem__(self, name: str) -> Any:
        """Return a field's value, or None if this version of TRL lacks it."""
        return self.values.get(name)

    def is_set(self, name: str) -> bool:
        value, default = self[name], self.defaults.get(name)
        return bool(value or default) and value != default

    def require_supported(self) -> None:
        """Raise one `UserError` for all fields that are set, and are either refused or unknown."""
        problems = list(self._problems())
        if problems:
            raise UserError("\n  ".join([f"longstraw cannot honour this {self.config_name}:", *problems]))

    def without_effect(self) -> list[str]:
        """Return the fields that are set, and do not change the result here."""
        verdicts = {
            name: verdict_on(name, self.config_name) for name in self.values if self[name] and self.is_set(name)
        }
        return [name for name, verdict in verdicts.items() if verdict and verdict.kind is Kind.WITHOUT_EFFECT]

    def refuse(self, name: str, reason: str) -> UserError:
        return UserError(f"longstraw cannot honour this {self.config_name}: {name} is {brief(self[name])}. {reason}")

    def _problems(self) -> Iterator[str]:
        for name in filter(self.is_set, self.values):
            verdict = verdict_on(name, self.config_name)
            if verdict is None:  # its value is not shown, as it could be a key
                yield f"{name} is set, and is new to this version of longstraw. Leave it at its default."
            elif verdict.kind is Kind.REFUSED:
                yield f"{name} is set. {verdict.text}"


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value
