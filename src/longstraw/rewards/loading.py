"""Loading rewards from what the user gives: a built-in name, `file.py:function`, `module:function`, or a function."""

import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError, brief, did_you_mean
from longstraw.rewards.builtin import BUILTIN_REWARDS
from longstraw.rewards.code_digests import CodeDigests, digests_of_callable, digests_of_module
from longstraw.rewards.conventions import USUAL, VERL_NAME, Builtin, Format, Reward, RewardFunction, from_function
from longstraw.rewards.judge import JUDGE, Judge
from longstraw.rewards.user_code import FROM_PYTHON, UserModules, name_of

_FORMAT = "format"
_BUILTIN_NAMES = (*BUILTIN_REWARDS, _FORMAT, JUDGE, USUAL)
_HUB_MODEL = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def load_rewards(
    entries: Sequence[str | RewardFunction | Reward],
    config: LongStrawConfig | None = None,
    modules: UserModules | None = None,
) -> list[Reward]:
    """Load each entry. A repeated name gets a numeric suffix, and a file that several entries name is run once."""
    modules = modules or UserModules()
    rewards: list[Reward] = []
    for entry in entries:
        if isinstance(entry, str):
            reward = _from_text(entry, modules, config or LongStrawConfig())
        else:
            reward = entry if isinstance(entry, Reward) else _from_callable(entry)
        reward.name = _unique_name(reward.name, {other.name for other in rewards})
        rewards.append(reward)
    return rewards


def is_model(entry: Any) -> bool:
    """Return whether a reward is a model, or is named as one: by its folder, or as owner/name."""
    if not isinstance(entry, str):
        return hasattr(entry, "state_dict")
    if entry.endswith(".py") or _normalized(entry) in _BUILTIN_NAMES:
        return False
    return (Path(entry).expanduser() / "config.json").is_file() or bool(_HUB_MODEL.fullmatch(entry))


def reward_code(rewards: Sequence[Reward]) -> dict[str, CodeDigests]:
    """Return the digests of each reward that is a user's function, as a run records them."""
    return {reward.name: reward.code for reward in rewards if reward.code}


def _unique_name(name: str, taken: set[str]) -> str:
    unique = name
    number = 1
    while unique in taken:
        number += 1
        unique = f"{name}_{number}"
    return unique


def _from_callable(function: RewardFunction) -> Reward:
    if not callable(function):
        raise UserError(f"A reward must be a function, a model or a name, not a {type(function).__name__}.")
    name = name_of(function)
    reward = from_function(name, FROM_PYTHON + name, function)
    reward.code = digests_of_callable(function)
    return reward


def _normalized(name: str) -> str:
    return name.lower().replace("-", "_")


def _from_text(text: str, modules: UserModules, config: LongStrawConfig) -> Reward:
    normalized = _normalized(text)
    if normalized == _FORMAT:
        return Format(normalized, normalized, config.format_pattern)
    if normalized == JUDGE:
        return Judge.of(config)
    if normalized in _BUILTIN_NAMES:
        return Builtin(normalized, normalized)
    if text.startswith(FROM_PYTHON):
        raise UserError(
            f"The reward {text.removeprefix(FROM_PYTHON)} was passed to that run as a Python function. "
            "Name it with --reward file.py:function."
        )
    if text.endswith(".py"):  # a file alone means verl's function
        location, name = text, VERL_NAME
    else:
        location, _, name = text.rpartition(":")
    if name and (found := modules.find(location, "reward")):
        return _from_module(*found, name)
    raise UserError(
        f"Unknown reward {brief(text)}.{did_you_mean(text, _BUILTIN_NAMES)} "
        f"Give file.py:function, module:function, a model, or one of {', '.join(_BUILTIN_NAMES)}."
    )


def _from_module(module: ModuleType, location: str, name: str) -> Reward:
    function = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if callable(value)]
        hint = did_you_mean(name, functions) or " Name one as file.py:function."
        raise UserError(f"{location} has no function {brief(name)}.{hint}")
    reward = from_function(name, f"{location}:{name}", function)
    reward.code = digests_of_module(function, module)
    return reward
