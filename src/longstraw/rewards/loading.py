"""Finding a reward function from its name."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from longstraw.errors import UserError, brief, did_you_mean
from longstraw.rewards.builtin import BUILTIN_REWARDS

RewardFunction = Callable[..., Any]

_FROM_PYTHON = "<python>:"


@dataclass(frozen=True)
class Reward:
    name: str  # in metrics and messages
    setting: str  # as `config.yaml` records it
    function: RewardFunction


def load_rewards(entries: Sequence[str | RewardFunction]) -> list[Reward]:
    """Names are made unique. A file that several entries name is run once."""
    modules: dict[Path, ModuleType] = {}
    rewards: list[Reward] = []
    for entry in entries:
        reward = _from_text(entry, modules) if isinstance(entry, str) else _from_function(entry)
        name, copies = reward.name, 1
        while any(name == other.name for other in rewards):
            copies += 1
            name = f"{reward.name}_{copies}"
        rewards.append(Reward(name, reward.setting, reward.function))
    return rewards


def _from_function(function: RewardFunction) -> Reward:
    if not callable(function) or hasattr(function, "state_dict"):
        raise UserError(f"A reward must be a function or a name, not a {type(function).__name__}.")
    named = function.func if isinstance(function, partial) else function
    name = getattr(named, "__name__", type(named).__name__)
    return Reward(name, _FROM_PYTHON + name, function)


def _from_text(text: str, modules: dict[Path, ModuleType]) -> Reward:
    if (builtin := text.lower()) in BUILTIN_REWARDS:
        return Reward(builtin, builtin, BUILTIN_REWARDS[builtin])
    if text.startswith(_FROM_PYTHON):
        raise UserError(
            f"The reward {text.removeprefix(_FROM_PYTHON)} was passed to that run as a Python function. "
            "Name it with --reward file.py:function."
        )
    file, _, name = text.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UserError(
            f"Unknown reward {brief(text)}.{did_you_mean(text, BUILTIN_REWARDS)} "
            f"Give {', '.join(BUILTIN_REWARDS)} or file.py:function."
        )
    path = Path(file).expanduser().resolve()
    if path not in modules:
        modules[path] = _import_file(path)
    function = getattr(modules[path], name, None)
    if not callable(function):
        functions = [key for key, value in vars(modules[path]).items() if callable(value)]
        raise UserError(f"{path} has no function {brief(name)}.{did_you_mean(name, functions)}")
    return Reward(name, f"{path}:{name}", function)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(f"The reward file {path} does not exist.")
    # As for a script, its neighbours can be imported. It keeps its own name where that name is its own, so
    # that its functions can be pickled for a process pool; a file called math.py must not replace `math`.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    rival = importlib.util.find_spec(path.stem) if path.stem.isidentifier() and path.stem not in sys.modules else None
    own = rival is not None and rival.origin == str(path)
    name = path.stem if own else f"longstraw_reward_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise UserError(f"Cannot import the reward file {path}: {type(error).__name__}: {error}") from error
    return module
