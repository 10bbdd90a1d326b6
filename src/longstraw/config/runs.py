"""Readers for the two files that identify a run folder: `run.json` and `config.yaml`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longstraw.config.files import read_settings
from longstraw.config.table import settings_with
from longstraw.config.traits import Trait
from longstraw.config.uses import objectives_using
from longstraw.errors import UserError

FORMAT_VERSION = 1
# A run that lacks one of these settings was begun by a release that behaved as this value says.
_BEFORE_THE_SETTING_EXISTED = {"split_special_tokens": False, "parser_version": 1}


def is_run(folder: Path) -> bool:
    """Return whether `folder` is a run folder."""
    try:
        return (folder / "run.json").is_file() and (folder / "config.yaml").is_file()
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}.") from None


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object. Any failure raises `UserError`."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if not isinstance(found, dict):
        raise UserError(f"Cannot read {path}: it does not hold a JSON object.")
    return found


def read_record(folder: Path) -> dict[str, Any]:
    """Read the run's `run.json`, and refuse a format that this release does not know."""
    record = read_json(folder / "run.json")
    if record.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{folder} is in format {record.get('format_version')}. Use a newer longstraw for it.")
    return record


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
    settings = with_implied_settings(read_settings(folder / "config.yaml"))
    left_out = list(settings_with(Trait.NOT_INHERITED))
    if record.get("reward_was_unset"):  # the run used its data layout's usual reward, which may not suit other data
        left_out += ["reward", "reward_weights"]
    for name in left_out:
        settings.pop(name, None)
    if record.get("rows_were_plain_text"):
        settings["use_chat_template"] = False
    return settings
