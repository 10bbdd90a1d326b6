"""Readers for the two files that identify a run folder: `run.json` and `config.yaml`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longstraw.config.files import read_settings
from longstraw.config.groups.model import ALL_LINEAR
from longstraw.config.shapes import RecordShape, SettingsShape, Shape, require_shape
from longstraw.config.table import GROUPS, settings_with
from longstraw.config.traits import Trait
from longstraw.config.uses import objectives_using
from longstraw.errors import UserError

FORMAT_VERSION = 1
# A run that lacks one of these settings was begun by a release that behaved as this value says.
_BEFORE_THE_SETTING_EXISTED = {"split_special_tokens": False, "parser_version": 1, "lora_target_modules": [ALL_LINEAR]}


def is_run(folder: Path) -> bool:
    """Return whether `folder` is a run folder."""
    try:
        return (folder / "run.json").is_file() and (folder / "config.yaml").is_file()
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}.") from None


def read_json(path: Path, shape: type[Shape] | None = None) -> dict[str, Any]:
    """Read a file that holds one JSON object, of that `shape` if one is given. Any failure raises `UserError`."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if not isinstance(found, dict):
        raise UserError(f"Cannot read {path}: it does not hold a JSON object.")
    if shape:
        require_shape(shape, found, path)
    return found


def read_record(folder: Path) -> dict[str, Any]:
    """Read the run's `run.json`, and refuse a format that this release does not know."""
    record = read_json(folder / "run.json")
    version = record.get("format_version")
    if isinstance(version, int) and version != FORMAT_VERSION:
        raise UserError(f"{folder} is in format {version}. Use a newer longstraw for it.")
    require_shape(RecordShape, record, folder / "run.json")
    return record


def read_run_settings(folder: Path) -> dict[str, Any]:
    """Read the run's `config.yaml`. Only what describes the run is checked, so that a newer release's can be shown."""
    settings = read_settings(folder / "config.yaml")
    require_shape(SettingsShape, settings, folder / "config.yaml")
    return settings


def require_valid_settings(settings: Mapping[str, Any], path: Path) -> None:
    """Raise a `UserError` that names `path` if a setting that is stored there has a value that it cannot have."""
    for group in GROUPS.values():  # a group does not look its paths up, and these may be another machine's
        require_shape(group, {name: settings[name] for name in group.model_fields if name in settings}, path)


def with_implied_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's stored settings, with those that its release did not have yet and whose defaults differ now."""
    implied = {}
    for name, value in _BEFORE_THE_SETTING_EXISTED.items():
        if settings.get("objective") in objectives_using(name):
            implied[name] = value
    return {**implied, **settings}


def inherited_settings(folder: Path) -> dict[str, Any]:
    """Return the settings that eval, generate and export take from the run in `folder`."""
    record = read_record(folder)
    settings = with_implied_settings(read_run_settings(folder))
    left_out = list(settings_with(Trait.NOT_INHERITED))
    if record.get("reward_was_unset"):  # the run used its data layout's usual reward, which may not suit other data
        left_out += ["reward", "reward_weights"]
    for name in left_out:
        settings.pop(name, None)
    if record.get("rows_were_plain_text"):
        settings["use_chat_template"] = False
    require_valid_settings(settings, folder / "config.yaml")
    return settings
