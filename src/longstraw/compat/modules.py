"""The private attributes that say what a module runs: its hooks and its config's implementations."""

from typing import Any

from torch import nn

# The key, among a config's attributes, of the name of the function that its routed experts run.
EXPERTS_IMPLEMENTATION_KEY = "_experts_implementation_internal"


def forward_hook_slots(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """Return the live dictionaries of the hooks around the module's forward, by id. No id is ever used twice."""
    return module._forward_pre_hooks, module._forward_hooks


def hook_slots(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """Return the live dictionaries of the module's forward and backward hooks."""
    return (*forward_hook_slots(module), module._backward_pre_hooks, module._backward_hooks)


def attention_implementation_name(config: Any) -> str | None:
    """Return the name of the attention function that the modules which hold `config` call."""
    return getattr(config, "_attn_implementation", None)
