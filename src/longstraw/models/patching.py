"""Changing a model for a while."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from longstraw.compat.pretrained import attention_implementation


@contextmanager
def replaced(attributes: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    absent = name not in attributes
    original = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if absent:
            del attributes[name]
        else:
            attributes[name] = original


@contextmanager
def repeatable(modules: Sequence[nn.Module], attention: str) -> Iterator[None]:
    """Make a model a plain function with a gradient, whose attention is the implementation of that name.

    Evaluation mode turns off dropout, router noise and the model's own checkpointing.
    """
    configs = {id(c): c for module in modules if isinstance(c := vars(module).get("config"), PreTrainedConfig)}
    with ExitStack() as undo:
        for config in configs.values():
            undo.enter_context(attention_implementation(config, attention))
        for module in modules:
            if module.training:
                undo.enter_context(replaced(vars(module), "training", False))
            # In evaluation mode bitsandbytes would repack its weights for a CPU kernel that has no gradient.
            if vars(module).get("support_avx512bf16_for_cpu"):
                undo.enter_context(replaced(vars(module), "support_avx512bf16_for_cpu", False))
        yield
