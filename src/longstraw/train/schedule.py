"""The learning rate at each step."""

import math
from collections.abc import Callable

from longstraw.config.settings import LongStrawConfig

# From the share of the steps after warm-up that is done, to the share of the way from the floor to the peak.
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "constant_with_warmup": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def learning_rate(config: LongStrawConfig, step: int) -> float:
    """For step number `step`, from 1. As in transformers, warm-up starts from 0."""
    assert config.num_steps is not None
    finished = step - 1
    warmup = config.steps_of(config.warmup_steps)
    if finished < warmup:
        return config.learning_rate * finished / warmup
    share = _DECAYS[config.lr_scheduler_type]((finished - warmup) / (config.num_steps - warmup))
    return config.min_learning_rate + (config.learning_rate - config.min_learning_rate) * share
