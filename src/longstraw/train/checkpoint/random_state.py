"""The global generators of Python, numpy and torch. The engine uses none of them, but a reward may."""

import random
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def random_state(device: torch.device) -> dict[str, Any]:
    """As JSON."""
    legacy: Any = np.random.get_state()
    found = {
        "python": random.getstate(),
        "numpy": [legacy[0], legacy[1].tolist(), *legacy[2:]],
        "cpu": _as_text(torch.get_rng_state()),
    }
    return found | ({"cuda": _as_text(torch.cuda.get_rng_state(device))} if device.type == "cuda" else {})


def restore_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words), spare))
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(_as_tensor(state["cpu"]))
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(_as_tensor(state["cuda"]), device)


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    state = random_state(device)
    try:
        yield
    finally:
        restore_random_state(state, device)


def _as_text(state: torch.Tensor) -> str:
    return b64encode(state.numpy().tobytes()).decode()


def _as_tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(b64decode(text)), dtype=torch.uint8)
