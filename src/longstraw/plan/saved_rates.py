"""The rates that `longstraw doctor` has measured, in one file for each kind of device and each dtype."""

import json
import os
import re
from dataclasses import fields
from pathlib import Path

from longstraw.errors import UserError
from longstraw.plan.machines import Rates

_FORMAT_VERSION = 1


def rates_file(machine: str, dtype: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    name = re.sub(r"\W+", "-", f"{machine} {dtype}".lower())
    return cache / "longstraw" / "rates" / f"{name}.json"


def save_rates(machine: str, dtype: str, rates: dict[str, float]) -> Path:
    """Store some fields of `Rates`, and return the file."""
    path = rates_file(machine, dtype)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format_version": _FORMAT_VERSION, "rates": rates}, indent=2), encoding="utf-8")
    return path


def saved_rates(machine: str, dtype: str) -> dict[str, float]:
    """Return the fields of `Rates` that were stored, if any were."""
    path = rates_file(machine, dtype)
    if not path.is_file():
        return {}
    names = {field.name for field in fields(Rates)}
    try:
        content = json.loads(path.read_bytes())
        rates = {name: float(rate) for name, rate in content["rates"].items()}
        is_valid = content["format_version"] == _FORMAT_VERSION and rates.keys() <= names
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        is_valid = False
    if not (is_valid and all(0 < rate < 1e30 for rate in rates.values())):
        raise UserError(f"{path} does not hold a machine's rates. Delete it, or run `longstraw doctor` again.")
    return rates
