"""The code offers all that each release did. It may add optional arguments, members, flags, settings and keys."""

import json
from pathlib import Path

import pytest

from tests.release.snapshot import COMMANDS, PARTS, parse

RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("*.json"))}
# Defaults that have changed since a release. Each changes only the speed, and the earlier value is still accepted.
NEW_DEFAULTS = {"0.1.0 > cuda_graphs > default was False and is 'auto'"}
# It takes a list now, and the arguments that may follow it are still found (`tests/train/test_recipes.py`).
WIDENED = {"0.1.0 > setting flags > --train_data was None and is +"}


def breaks(released, found, path=()):
    """Yield a sentence for each thing in `released` that `found` has lost or changed, or newly requires."""
    where = " > ".join(path)
    if isinstance(released, dict) and isinstance(found, dict):
        for key, value in released.items():
            if key in found:
                yield from breaks(value, found[key], (*path, key))
            else:
                yield f"{where}: {key} is gone"
    elif isinstance(released, list) and isinstance(found, list):
        if path[-1] == "required":
            yield from (f"{where}: {name} is new" for name in found if name not in released)
        else:
            yield from (f"{where}: {name} is gone" for name in released if name not in found)
    elif released != found:
        yield f"{where} was {released} and is {found}"


@pytest.mark.parametrize("part", PARTS)
def test_nothing_that_was_released_is_gone_moved_or_has_another_default(part):
    assert RELEASES
    found = PARTS[part]()
    problems = []
    for version, released in RELEASES.items():
        problems += sorted(set(breaks(released.get(part, {}), found, (version,))) - NEW_DEFAULTS - WIDENED)
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("separator", ["_", "-"], ids=["underscores", "hyphens"])
@pytest.mark.parametrize("command", COMMANDS)
def test_every_released_flag_is_parsed(command, separator):
    for release in RELEASES.values():
        released = release["commands"].get(command, {})
        argv = [command, *COMMANDS[command]]
        for flag, facts in released.get("flags", {}).items():
            if flag == "--help":
                continue
            argv.append(flag.replace("_", separator))
            if facts["nargs"] != 0:
                argv.append(example_value(flag, facts))
        setting_flags = release["commands"]["setting flags"] if released.get("takes_settings") else {}
        for flag in setting_flags:
            argv += [flag.replace("_", separator), f"value of {flag}"]

        _, parsed = parse(*argv)

        for flag in setting_flags:
            assert getattr(parsed, flag.removeprefix("--")) in (f"value of {flag}", [f"value of {flag}"])


def example_value(flag, facts):
    if "choices" in facts:
        return facts["choices"][0]
    if flag.endswith(("mtbf", "_time", "interval")):
        return "1h"
    return "1"
