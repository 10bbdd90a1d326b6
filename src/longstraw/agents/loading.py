"""Loading the harness that the settings name, or that the caller passed in Python."""

import os
from collections.abc import Mapping
from typing import Any

from longstraw.agents.agent import Agent
from longstraw.agents.harness import Harness
from longstraw.agents.rollout_func import RolloutFunction
from longstraw.agents.tool_loop import ToolLoop
from longstraw.config.settings import LongStrawConfig
from longstraw.config.table import settings_with
from longstraw.config.traits import Trait
from longstraw.data.tables.find import FROM_PYTHON as ROWS_FROM_PYTHON
from longstraw.errors import UserError, brief, did_you_mean
from longstraw.rewards.scoring import Scorer
from longstraw.rewards.user_code import FROM_PYTHON, UserModules, name_of

_SETTINGS = settings_with(Trait.HARNESS)


def split_harness(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return settings in which names stand for any tools or agent that were passed in Python, and those objects."""
    settings, given = dict(arguments), {}
    for setting in _SETTINGS:
        entries = _entries(setting, arguments[setting]) if arguments.get(setting) is not None else []
        if not all(isinstance(each, str | os.PathLike) for each in entries):
            given[setting] = arguments[setting]
            names = [each if isinstance(each, str) else FROM_PYTHON + name_of(each) for each in entries]
            settings[setting] = names if setting == "tools" else names[0]
        elif setting in arguments and not entries:
            settings[setting] = None
    return settings, given


def with_implied_rows(config: LongStrawConfig, datasets: dict[str, Any]) -> tuple[LongStrawConfig, dict[str, Any]]:
    """Give an environment that makes its own tasks a step's worth of empty rows, as TRL does.

    `datasets` has the rows that were passed in Python, by their setting.
    """
    has_rows = "train_data" in datasets or config.train_data not in (None, ROWS_FROM_PYTHON)
    if has_rows or not config.environment_factory:
        return config, datasets
    if not config.num_steps:
        if config.eval_data:
            return config, datasets
        raise UserError("With environment_factory and no train_data, set num_steps.")
    rows = [{"prompt": [{"role": "user", "content": ""}]}] * config.prompts_per_step
    return config.updated({"train_data": ROWS_FROM_PYTHON}), {**datasets, "train_data": rows}


def load_harness(
    config: LongStrawConfig, given: Mapping[str, Any], modules: UserModules, scorer: Scorer
) -> tuple[Harness, dict[str, Any]]:
    """Return the harness, and its settings with their files' full paths. `given` has what was passed in Python."""
    found: dict[str, list[Any]] = {}
    settings: dict[str, Any] = {}
    for setting in _SETTINGS:
        texts = _entries(setting, getattr(config, setting)) if getattr(config, setting) else []
        passed = iter([each for each in _entries(setting, given.get(setting, [])) if not isinstance(each, str)])
        loaded = []
        for text in texts:
            is_passed = text.startswith(FROM_PYTHON) and setting in given
            loaded.append((next(passed), text) if is_passed else _load(setting, text, modules))
        found[setting] = [value for value, _ in loaded]
        if loaded:
            settings[setting] = [text for _, text in loaded] if setting == "tools" else loaded[0][1]

    for setting in ("rollout_func", "agent"):
        if found[setting] and not callable(found[setting][0]):
            raise UserError(f"{setting} must be a function, not a {type(found[setting][0]).__name__}.")
    if found["agent"]:
        return Agent(found["agent"][0], name_of(found["agent"][0]), config, scorer.loop), settings
    if found["rollout_func"]:
        return RolloutFunction(found["rollout_func"][0], name_of(found["rollout_func"][0]), scorer.state), settings
    tools = [tool for value in found["tools"] for tool in _entries("tools", value)]
    return ToolLoop(tools, next(iter(found["environment_factory"]), None), config, scorer), settings


def _entries(setting: str, value: Any) -> list[Any]:
    return list(value) if setting == "tools" and isinstance(value, list | tuple) else [value]


def _load(setting: str, text: str, modules: UserModules) -> tuple[Any, str]:
    if text.startswith(FROM_PYTHON):
        raise UserError(
            f"That run's {setting} was passed in Python, as {text.removeprefix(FROM_PYTHON)}. Pass it again, or name "
            f"it with --{setting} file.py:name."
        )
    location, _, name = text.rpartition(":")
    found = modules.find(location, setting) if name.isidentifier() else None
    if found is None:
        raise UserError(f"{setting} is {brief(text)}. Give it as file.py:name or module:name.")
    module, location = found
    if not hasattr(module, name):
        raise UserError(f"{location} has nothing called {brief(name)}.{did_you_mean(name, list(vars(module)))}")
    return getattr(module, name), f"{location}:{name}"
