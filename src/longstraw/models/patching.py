"""Context managers that change a model temporarily."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from longstraw.compat.pretrained import attention_implementation


@contextmanager
def replaced(attributes: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    """Set `attributes[name]` to `value`, and on exit put back what was there, or remove the entry."""
    was_absent = name not in attributes
    original = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if was_absent:
            del attributes[name]
        else:
            attributes[name] = original


@contextmanager
def restoring(modules: Iterable[nn.Module]) -> Iterator[None]:
    """On exit, give each module back the attributes, parameters, buffers, children and hooks that it has now.

    Writes into a tensor are not undone.
    """
    snapshots: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
    for module in modules:
        # torch registers a module's parts and hooks in dictionaries, which are among its attributes.
        registries = [value for value in vars(module).values() if isinstance(value, dict)]
        snapshots.extend((live, dict(live)) for live in (vars(module), *registries))
    try:
        yield
    finally:
        for live, saved in snapshots:
            live.clear()
            live.update(saved)


def configs_of(modules: Iterable[nn.Module]) -> list[PreTrainedConfig]:
    """Return each transformers config that one of the modules holds, once."""
    configs = {}
    for module in modules:
        config = vars(module).get("config")
        if config is not None and isinstance(config, PreTrainedConfig):
            configs[id(config)] = config
    return list(configs.values())


@contextmanager
def repeatable(modules: Sequence[nn.Module], attention: str) -> Iterator[None]:
    """Make a model a deterministic, differentiable function that uses the attention implementation of that name.

    Evaluation mode turns off dropout, router noise and the model's own checkpointing.
    """
    with ExitStack() as undo:
        for config in configs_of(modules):
            undo.enter_context(attention_implementation(config, attention))
        for module in modules:
            if module.training:
                undo.enter_context(replaced(vars(module), "training", False))
            # In evaluation mode bitsandbytes would repack its weights for a CPU kernel that has no gradient.
            if vars(module).get("support_avx512bf16_for_cpu"):
                undo.enter_context(replaced(vars(module), "support_avx512bf16_for_cpu", False))
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Have a GPU's matrix products and convolutions compute fp32 at full precision."""
    backends: Any = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    with ExitStack() as undo:
        for backend in backends:
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


@contextmanager
def probing(device: torch.device) -> Iterator[None]:
    """Set torch up for a numerical check: gradients on, autocast and TF32 off, and the random state put back after."""
    gpus = [device] if device.type == "cuda" else []
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        without_tf32(),
        torch.random.fork_rng(gpus, device_type="cuda"),
    ):
        yield
