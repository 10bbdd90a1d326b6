"""Finding a reward function from its name."""

import hashlib
import importlib.util
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

from longstraw.errors import UserError, brief, did_you_mean
from longstraw.rewards.builtin import BUILTIN_REWARDS
from longstraw.rewards.conventions import USUAL, VERL_NAME, Builtin, Format, Reward, RewardFunction, from_function

_FROM_PYTHON = "<python>:"
_FORMAT = "format"
_NAMES = (*BUILTIN_REWARDS, _FORMAT, USUAL)


def load_rewards(entries: Sequence[str | RewardFunction], format_pattern: str | None = None) -> list[Reward]:
    """Names are made unique. A file that several entries name is run once."""
    modules: dict[Path, ModuleType] = {}
    rewards: list[Reward] = []
    for entry in entries:
        reward = _from_text(entry, modules, format_pattern) if isinstance(entry, str) else _from_function(entry)
        name, copies = reward.name, 1
        while any(reward.name == other.name for other in rewards):
            copies += 1
            reward.name = f"{name}_{copies}"
        rewards.append(reward)
    return rewards


def _from_function(function: RewardFunction) -> Reward:
    if not callable(function) or hasattr(function, "state_dict"):
        raise UserError(f"A reward must be a function or a name, not a {type(function).__name__}.")
    named = function.func if isinstance(function, partial) else function
    name = getattr(named, "__name__", type(named).__name__)
    return from_function(name, _FROM_PYTHON + name, function)


def _from_text(text: str, modules: dict[Path, ModuleType], format_pattern: str | None) -> Reward:
    if (builtin := text.lower().replace("-", "_")) in _NAMES:
        return Format(builtin, builtin, format_pattern) if builtin == _FORMAT else Builtin(builtin, builtin)
    if text.startswith(_FROM_PYTHON):
        raise UserError(
            f"The reward {text.removeprefix(_FROM_PYTHON)} was passed to that run as a Python function. "
            "Name it with --reward file.py:function."
        )
    home, _, name = (text, "", VERL_NAME) if text.endswith(".py") else text.rpartition(":")
    if home.endswith(".py") and name:
        path = Path(home).expanduser().resolve()
        module, home = modules.get(path) or modules.setdefault(path, _import_file(path)), str(path)
    elif name and all(part.isidentifier() for part in home.split(".")):
        module = _import_module(home)
    else:
        raise UserError(
            f"Unknown reward {brief(text)}.{did_you_mean(text, _NAMES)} "
            f"Give file.py:function, module:function, or one of {', '.join(_NAMES)}."
        )
    function = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if callable(value)]
        hint = did_you_mean(name, functions) or " Name one as file.py:function."
        raise UserError(f"{home} has no function {brief(name)}.{hint}")
    return from_function(name, f"{home}:{name}", function)


def _import_module(name: str) -> ModuleType:
    """The working directory is searched too, as `python -m` would."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot import the reward's module {name}: {type(error).__name__}: {error}") from error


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
