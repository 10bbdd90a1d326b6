"""Loading rewards from what the user gives: a built-in name, `file.py:function`, `module:function`, or a function."""

import hashlib
import importlib.util
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

from longstraw.errors import UserError, brief, did_you_mean
from longstraw.rewards.builtin import BUILTIN_REWARDS
from longstraw.rewards.code_digests import CodeDigests, digests_of_callable, digests_of_module
from longstraw.rewards.conventions import USUAL, VERL_NAME, Builtin, Format, Reward, RewardFunction, from_function

_FROM_PYTHON = "<python>:"  # how the settings record a function that was passed in Python
_FORMAT = "format"
_BUILTIN_NAMES = (*BUILTIN_REWARDS, _FORMAT, USUAL)


def load_rewards(entries: Sequence[str | RewardFunction], format_pattern: str | None = None) -> list[Reward]:
    """Load each entry. A repeated name gets a numeric suffix, and a file that several entries name is run once."""
    modules: dict[Path, ModuleType] = {}
    rewards: list[Reward] = []
    for entry in entries:
        reward = _from_text(entry, modules, format_pattern) if isinstance(entry, str) else _from_callable(entry)
        reward.name = _unique_name(reward.name, {other.name for other in rewards})
        rewards.append(reward)
    return rewards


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
    if not callable(function) or hasattr(function, "state_dict"):  # TRL takes a reward model here, and we do not
        raise UserError(f"A reward must be a function or a name, not a {type(function).__name__}.")
    unwrapped = function.func if isinstance(function, partial) else function
    name = getattr(unwrapped, "__name__", type(unwrapped).__name__)
    reward = from_function(name, _FROM_PYTHON + name, function)
    reward.code = digests_of_callable(function)
    return reward


def _from_text(text: str, modules: dict[Path, ModuleType], format_pattern: str | None) -> Reward:
    normalized = text.lower().replace("-", "_")
    if normalized == _FORMAT:
        return Format(normalized, normalized, format_pattern)
    if normalized in _BUILTIN_NAMES:
        return Builtin(normalized, normalized)
    if text.startswith(_FROM_PYTHON):
        raise UserError(
            f"The reward {text.removeprefix(_FROM_PYTHON)} was passed to that run as a Python function. "
            "Name it with --reward file.py:function."
        )
    if text.endswith(".py"):  # a file alone means verl's function
        location, name = text, VERL_NAME
    else:
        location, _, name = text.rpartition(":")
    if name and location.endswith(".py"):
        path = Path(location).expanduser().resolve()
        if path not in modules:
            modules[path] = _import_file(path)
        return _from_module(modules[path], str(path), name)
    if name and all(part.isidentifier() for part in location.split(".")):
        return _from_module(_import_module(location), location, name)
    raise UserError(
        f"Unknown reward {brief(text)}.{did_you_mean(text, _BUILTIN_NAMES)} "
        f"Give file.py:function, module:function, or one of {', '.join(_BUILTIN_NAMES)}."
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


def _import_module(name: str) -> ModuleType:
    """Import a module by name. The working directory is searched too, as `python -m` would."""
    _add_to_import_path(Path.cwd())
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot import the reward's module {name}: {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> ModuleType:
    """Run a file as a module. As with a script, it can import the files beside it."""
    if not path.is_file():
        raise UserError(f"The reward file {path} does not exist.")
    _add_to_import_path(path.parent)
    name = _module_name(path)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise UserError(f"Cannot import the reward file {path}: {type(error).__name__}: {error}") from error
    return module


def _module_name(path: Path) -> str:
    """Choose the name of a reward file's module.

    It is the file's stem if importing that would find this file, so that its functions can be pickled for a process
    pool. Otherwise it is a name of its own: a file called math.py must not replace `math`.
    """
    if path.stem.isidentifier() and path.stem not in sys.modules:
        spec = importlib.util.find_spec(path.stem)
        if spec is not None and spec.origin == str(path):
            return path.stem
    return f"longstraw_reward_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def _add_to_import_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
