"""The state of the global generators of Python, numpy and torch. The engine uses none of them, but a reward may."""

import random
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def random_state(device: torch.device) -> dict[str, Any]:
    """Return the state of all global generators, as JSON."""
    numpy_state: Any = np.random.get_state()
    algorithm, keys, *rest = numpy_state
    state = {
        "python": random.getstate(),
        "numpy": [algorithm, keys.tolist(), *rest],
        "cpu": _as_text(torch.get_rng_state()),
    }
    if device.type == "cuda":
        state["cuda"] = _as_text(torch.cuda.get_rng_state(device))
    return state


def restore_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    version, words, next_gaussian = state["python"]
    random.setstate((version, tuple(words), next_gaussian))
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(_as_tensor(state["cpu"]))
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(_as_tensor(state["cuda"]), device)


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """Undo whatever the block draws from the global generators."""
    state = random_state(device)
    try:
        yield
    finally:
        restore_random_state(state, device)


def _as_text(state: torch.Tensor) -> str:
    return b64encode(state.numpy().tobytes()).decode()


def _as_tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(b64decode(text)), dtype=torch.uint8)
