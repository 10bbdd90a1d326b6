"""Digests of a reward's code, by which a resumed run notices that the scores it has kept are out of date.

They are the same in every process, and ignore comments, docstrings and where a file is.
"""

import dis
import inspect
import re
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from longstraw.data.digests import digest
from longstraw.rewards.sources import is_installed, source_trees

CodeDigests = dict[str, str]  # by the name of a part of one reward

_MOST_ITEMS = 1000  # of a larger collection, only the length and this many items count
_MAX_DEPTH = 12


def digests_of_module(function: Callable[..., Any], module: ModuleType) -> CodeDigests:
    """Digest a reward that is named in the settings, by the source of its module and of the files that it imports."""
    return {"function": _text(_Walk(function).describe(function)), "source": _text(source_trees(module))}


def digests_of_callable(function: Callable[..., Any]) -> CodeDigests:
    """Digest a reward that is passed in Python, by the functions, classes and values that it refers to.

    Its file would not do: a notebook has none, and a training script changes for other reasons.
    """
    walk = _Walk(function)
    digests = {"function": _text(walk.describe(function))}
    for name, descriptions in walk.named_values().items():
        digests[name] = _text(sorted(map(digest, descriptions)))
    return digests


def changed_rewards(old: Mapping[str, CodeDigests] | None, new: Mapping[str, CodeDigests] | None) -> list[str]:
    """Return the names of the rewards whose code differs. A part that only one side has is not compared."""
    changed = []
    for name, new_parts in (new or {}).items():
        old_parts = (old or {}).get(name, {})
        if any(old_parts[part] != new_parts[part] for part in old_parts.keys() & new_parts.keys()):
            changed.append(name)
    return changed


class _Walk:
    """Visits what a callable refers to. Of installed packages other than the callable's own, it skips the inside."""

    def __init__(self, root: Callable[..., Any]) -> None:
        while isinstance(root, partial):
            root = root.func
        self._root_package = str(getattr(root, "__module__", "")).partition(".")[0]
        self._seen: dict[int, Any] = {}  # it holds each object, so that no other gets its id
        self._unvisited: list[Any] = []

    def named_values(self) -> dict[str, list[Any]]:
        """Describe the variables and attributes of all that was described so far, and of all that those lead to."""
        values = defaultdict(list)
        while self._unvisited:
            for name, value in self._members(self._unvisited.pop()):
                # An empty collection is a log or a cache, which a reward that has been called has filled.
                if not isinstance(value, list | dict | set) or value:
                    values[name].append(self.describe(value))
        return values

    def describe(self, value: Any, outer: tuple[int, ...] = ()) -> Any:
        """Return plain data that stands for a value. A function, class or object is also noted for a visit.

        `outer` has the ids of the values that this one is a part of.
        """
        if value is None or isinstance(value, str | bytes | Number | Enum):
            return value
        if len(outer) == _MAX_DEPTH or id(value) in outer:
            return None
        outer = (*outer, id(value))
        if isinstance(value, set | frozenset):
            return sorted(digest(self.describe(item, outer)) for item in value)
        if (parts := _parts(value)) is not None:
            return [self.describe(part, outer) for part in parts]
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            self._unvisited.append(value)
        if isinstance(value, FunctionType):
            return self.describe([value.__code__, value.__defaults__, value.__kwdefaults__], outer)
        if isinstance(value, type):
            methods = [name for name, member in vars(value).items() if inspect.isroutine(member)]
            return [value.__name__, sorted(methods) if self._is_own(value.__module__) else []]
        if inspect.isbuiltin(value):
            return value.__name__
        return self.describe(type(value), outer)

    def _members(self, owner: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(owner, FunctionType):
            yield from _closure(owner)
            if self._is_own(owner.__module__):
                yield from self._globals(owner)
        elif isinstance(owner, type):
            if self._is_own(owner.__module__):
                yield f"{owner.__name__}.__bases__", owner.__bases__
                yield from _named(owner.__name__, _class_members(owner))
        elif self._is_own(type(owner).__module__):
            # None marks what is made on first use, such as a client.
            attributes = {name: value for name, value in _attributes(owner).items() if value is not None}
            yield from _named(f"{type(owner).__name__}()", attributes)
        elif (wrapped := _attributes(owner).get("__wrapped__")) is not None:  # as by functools.cache
            yield f"{getattr(wrapped, '__qualname__', '')}.__wrapped__", wrapped

    def _globals(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        """Yield the globals that a function names, and what it names of the user's modules among them."""
        names = set(_names_in(function.__code__))
        namespaces = [function.__globals__]
        for namespace in namespaces:  # it grows
            for name in sorted(names & namespace.keys()):
                value = namespace[name]
                if not isinstance(value, ModuleType):
                    if not name.startswith("__"):
                        yield f"{function.__qualname__}:{name}", value
                elif self._is_own(value.__name__) and not any(vars(value) is other for other in namespaces):
                    namespaces.append(vars(value))

    def _is_own(self, module_name: str | None) -> bool:
        package = str(module_name).partition(".")[0]
        if package in sys.stdlib_module_names or package == "longstraw":
            return False
        return package == self._root_package or not is_installed(sys.modules.get(package))


def _parts(value: Any) -> list[Any] | None:
    """Return the values that a collection, a wrapper or a piece of code consists of, or None if it is none of these."""
    if isinstance(value, list | tuple):
        return [len(value), *value[:_MOST_ITEMS]]
    if isinstance(value, dict):  # its order may come from a set of strings, and then differs between processes
        items = sorted(value.items(), key=lambda item: item[0] if isinstance(item[0], str) else "")
        return [len(value), *items[:_MOST_ITEMS]]
    if isinstance(value, CodeType):
        return [value.co_varnames, *_instructions(value)]
    if isinstance(value, partial):
        return [value.func, *value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, SimpleNamespace | Namespace):
        return [vars(value)]
    return None


def _instructions(code: CodeType) -> Iterator[Any]:
    """Yield each operation and its argument. Unlike the raw bytecode, these do not depend on a docstring."""
    for instruction in dis.get_instructions(code):
        yield instruction.opname
        if instruction.opcode in dis.hasconst:
            yield code.co_consts[instruction.arg or 0]
        else:
            yield instruction.argval if instruction.opcode in dis.hasname else instruction.arg


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _closure(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the variables that a function has from the one that made it, apart from those that are None or unset."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            if cell.cell_contents is not None:
                yield f"{function.__qualname__}:{name}", cell.cell_contents


def _class_members(cls: type) -> dict[str, Any]:
    """Return a class's methods and constants, without what Python adds, such as its line number."""
    return {name: value for name, value in vars(cls).items() if inspect.isroutine(value) or not name.startswith("__")}


def _attributes(instance: Any) -> dict[str, Any]:
    """Return an object's attributes, also those in slots, without running any of its code."""
    attributes = {}
    with suppress(AttributeError):
        attributes.update(object.__getattribute__(instance, "__dict__"))
    for cls in type(instance).__mro__:
        for name, slot in vars(cls).items():
            if inspect.ismemberdescriptor(slot):
                with suppress(AttributeError):
                    attributes[name] = slot.__get__(instance)
    return attributes


def _named(owner: str, members: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(f"{owner}.{name}", value) for name, value in members.items()]


def _text(description: Any) -> str:
    return digest(description).to_bytes(8, signed=True).hex()
