"""Telling which code a model's modules run, without reading that code.

Two modules with equal signatures compute the same function of their weights, so a numerical check of one holds for
both. A model whose code fingerprint is unchanged needs no second check.
"""

import sys
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from longstraw.compat.modules import attention_implementation_name, hook_slots
from longstraw.compat.registries import child_slots, parameter_slots

_LIBRARIES = frozenset({"torch", "transformers", "peft", "bitsandbytes", "accelerate", "kernels", "longstraw"})
# Methods that load, save or move a model. Replacing one does not change what the model computes.
_HOUSEKEEPING = frozenset(dir(PreTrainedModel)) - {"forward", "__call__"}
# The attributes in which torch registers a module's parts and hooks, and those that say where in the model it lies.
_NOT_SETTINGS = frozenset({*vars(nn.Module()), "layer_idx", "target_name"})
_PLAIN_TYPES = frozenset({bool, int, float, str, type(None)})


def is_custom(function: Any) -> bool:
    """Return whether `function`, or one that it wraps, was written outside torch, transformers and their kin."""
    if package_of(function) not in _LIBRARIES:
        return True
    return hasattr(function, "__wrapped__") and is_custom(function.__wrapped__)


def package_of(function: Any) -> str:
    """Return the name of the top-level package in which `function` was written."""
    if isinstance(function, partial):
        return package_of(function.func)
    # `functools.wraps` copies `__module__` from the wrapped function, but it cannot copy the globals.
    home: str = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    return home.partition(".")[0]


def custom_hook_ids(module: nn.Module) -> tuple[int, ...]:
    """Return the ids of the module's hooks, except those that longstraw and transformers add to observe it."""
    ids = []
    for hooks in hook_slots(module):
        for hook_id, hook in hooks.items():
            if package_of(hook) not in ("longstraw", "transformers"):
                ids.append(hook_id)
    return tuple(ids)


def family_namespaces(module: nn.Module) -> list[dict[str, Any]]:
    """Return the globals of each of transformers' modeling files that defines the module's class or a base of it."""
    homes = dict.fromkeys(base.__module__ for base in type(module).__mro__)
    return [vars(sys.modules[home]) for home in homes if home.startswith("transformers.models.")]


def attention_function(lm: Any) -> Any:
    """Return the registered attention function that the model is set to call, or None if it uses its own eager one."""
    return ALL_ATTENTION_FUNCTIONS.get(attention_implementation_name(lm.config.get_text_config()))


@dataclass(frozen=True)
class _ClassCode:
    method_names: frozenset[str]
    identity: Hashable  # identifies its methods, and the functions in its family's file, which those methods call
    is_custom: bool


class CodeIndex:
    """Describes the code of modules as it is now. It remembers each answer, so make a new one after any change."""

    def __init__(self) -> None:
        self._classes: dict[type, _ClassCode] = {}
        self._namespaces: dict[int, Hashable] = {}
        self._signatures: dict[nn.Module, Hashable] = {}

    def is_custom(self, module: nn.Module) -> bool:
        """Return whether the module's own forward, or a method that is set on the instance, is a user's code."""
        return self._class_code(module).is_custom or any(map(is_custom, self._overrides(module).values()))

    def signature(self, module: nn.Module) -> Hashable:
        """Return a value that is equal for two modules only if they have the same code, settings and shapes."""
        if module not in self._signatures:
            self._signatures[module] = self._compute_signature(module)
        return self._signatures[module]

    def _compute_signature(self, module: nn.Module) -> Hashable:
        if self.is_custom(module):  # a user's code may depend on anything, such as the layer's number
            return id(module)
        shapes = []
        for name, weight in parameter_slots(module).items():
            if weight is not None:
                shapes.append((name, weight.shape, weight.dtype))
        children = []
        for name, child in child_slots(module).items():
            if child is not None:
                children.append((name, self.signature(child)))
        return self._own_code(module), custom_hook_ids(module), _settings(module), tuple(shapes), tuple(children)

    def fingerprint(self, model: nn.Module, lm: Any) -> list[Hashable]:
        """Return a value that changes when a module, a method or a hook is added, removed or replaced.

        `lm` is the transformers model inside `model`. The fingerprint keeps no part of either alive.
        """
        embedding = lm.get_input_embeddings()
        parts = [_identity(attention_function(lm))]
        for module in model.modules():
            parts.append(self._own_code(module))
            if module is not embedding:  # libraries hook it and unhook it as they go, for instance to add noise
                parts.append(custom_hook_ids(module))
            if self.is_custom(module):
                parts.append(_settings(module))
        parts.extend(code.identity for code in self._classes.values())
        return parts

    def _own_code(self, module: nn.Module) -> tuple[Any, ...]:
        overrides = self._overrides(module)
        return type(module), *overrides, *map(_identity, overrides.values())

    def _overrides(self, module: nn.Module) -> dict[str, Any]:
        """Return the attributes of the instance that hide methods of its class."""
        attributes, method_names = vars(module), self._class_code(module).method_names
        if method_names.isdisjoint(attributes):  # a fast test, which is true of nearly every module
            return {}
        return {name: value for name, value in attributes.items() if name in method_names}

    def _class_code(self, module: nn.Module) -> _ClassCode:
        cls = type(module)
        if cls not in self._classes:
            names, identities = set(), []
            for base in cls.__mro__:
                for name, value in vars(base).items():
                    if name not in _HOUSEKEEPING and (name == "forward" or isinstance(value, FunctionType)):
                        names.add(name)
                        identities.append(_identity(value))
            identities.extend(map(self._functions_in, family_namespaces(module)))
            self._classes[cls] = _ClassCode(frozenset(names), tuple(identities), is_custom(cls.forward))
        return self._classes[cls]

    def _functions_in(self, namespace: dict[str, Any]) -> Hashable:
        if id(namespace) not in self._namespaces:
            self._namespaces[id(namespace)] = tuple(_identity(value) for value in namespace.values() if callable(value))
        return self._namespaces[id(namespace)]


def _settings(module: nn.Module) -> Hashable:
    """Return the module's plain attributes, such as a norm's epsilon, except those that say where it lies."""
    return _comparable(vars(module))


def _comparable(value: Any) -> Any:
    """Return a hashable value that is equal for two attributes if they are the same setting."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, dict):
        return tuple([(key, _comparable(item)) for key, item in value.items() if key not in _NOT_SETTINGS])
    if isinstance(value, list | tuple | set):
        return tuple(map(_comparable, value))
    if isinstance(value, PreTrainedConfig):
        return id(value)
    if isinstance(value, nn.Module):  # transformers wraps a function in a module, for each layer that calls it
        return _identity(vars(value).get("forward", type(value).forward))
    if callable(value):
        return _identity(value)
    return type(value)  # it is data, such as a tensor


def _identity(value: Any) -> Hashable:
    """Return a weak reference where one is possible, since a new function often gets the `id` of a deleted one."""
    try:
        reference = weakref.ref(value)
        hash(reference)
    except TypeError:
        return id(value)
    return reference
