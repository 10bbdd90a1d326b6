"""Telling whether a module does what its class says, and nothing more."""

from typing import Any

from torch import nn


def is_untouched(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return "forward" not in vars(module) and not any(hooks)


def runs_the_code_of(module: nn.Module, model_class: Any) -> bool:
    """transformers copies a layer's source from family to family. Any change to it rules a copy out."""
    ours, theirs = (getattr(kind.forward, "__code__", None) for kind in (type(module), model_class))
    parts = ("co_code", "co_names", "co_consts", "co_argcount")
    is_same = ours is not None and all(getattr(ours, part) == getattr(theirs, part) for part in parts)
    return is_same and not hasattr(type(module).forward, "__wrapped__") and "forward" not in vars(module)
