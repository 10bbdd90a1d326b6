"""Importing what a setting names as `file.py:name` or `module:name`, and describing an exception in it."""

import asyncio
import hashlib
import importlib.util
import sys
import traceback
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from longstraw.errors import UserError

FROM_PYTHON = "<python>:"  # how the settings record an object that was passed in Python
_CALLERS = (f"{Path(__file__).parents[1]}/", str(Path(asyncio.__file__).parent), "concurrent/futures", "/tenacity/")


class UserModules:
    """Imports users' modules. A file that several settings name is run once."""

    def __init__(self) -> None:
        self._by_path: dict[Path, ModuleType] = {}

    def find(self, location: str, kind: str) -> tuple[ModuleType, str] | None:
        """Return a file's or a name's module with its full location, or None if it is neither. `kind` says whose."""
        if location.endswith(".py"):
            path = Path(location).expanduser().resolve()
            if path not in self._by_path:
                self._by_path[path] = _import_file(path, kind)
            return self._by_path[path], str(path)
        if all(part.isidentifier() for part in location.split(".")):
            return _import_module(location, kind), location
        return None


def name_of(value: Any) -> str:
    """Return the name under which settings and metrics know a function, or any other object, that was passed in."""
    value = value.func if isinstance(value, partial) else value
    return getattr(value, "__name__", type(value).__name__)


def describe_exception(error: BaseException) -> str:
    """Return an exception's type and text, with the deepest line that it passed through in the user's own file."""
    text = f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [frame for frame in frames if not any(caller in frame.filename for caller in _CALLERS)]
    if frames:
        users_file = frames[0].filename
        lines = [frame.lineno for frame in frames if frame.filename == users_file]
        text += f" ({Path(users_file).name}, line {lines[-1]})"
    return text


def _import_module(name: str, kind: str) -> ModuleType:
    """Import a module by name. The working directory is searched too, as `python -m` would."""
    _add_to_import_path(Path.cwd())
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot import the {kind}'s module {name}: {type(error).__name__}: {error}") from error


def _import_file(path: Path, kind: str) -> ModuleType:
    """Run a file as a module. As with a script, it can import the files beside it."""
    if not path.is_file():
        raise UserError(f"The {kind} file {path} does not exist.")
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
        raise UserError(f"Cannot import the {kind} file {path}: {type(error).__name__}: {error}") from error
    return module


def _module_name(path: Path) -> str:
    """Choose the name of a user's file's module.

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
