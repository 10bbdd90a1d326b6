"""Reading a reward function's signature, to pass it only the arguments that it takes."""

import inspect
from collections.abc import Callable
from typing import Any


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """Return the names of all of a function's parameters."""
    return [parameter.name for parameter in _parameters(function)]


def required_names(function: Callable[..., Any]) -> list[str]:
    """Return the names of the parameters that have no default, apart from `*args` and `**kwargs`."""
    names = []
    for parameter in _parameters(function):
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if not is_variadic and parameter.default is parameter.empty:
            names.append(parameter.name)
    return names


def accepted_arguments(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that the function names, or all of them if it takes `**kwargs` or shows no parameters."""
    parameters = _parameters(function)
    if not parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return arguments
    return {parameter.name: arguments[parameter.name] for parameter in parameters if parameter.name in arguments}


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # a compiled function may have no signature
        return []
