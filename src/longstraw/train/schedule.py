"""The learning-rate schedules."""

import math
from collections.abc import Callable

from longstraw.config.views import OptimizerSettings

# Each maps the progress after warm-up, from 0 to 1, to a factor: 1 is `learning_rate` and 0 is `min_learning_rate`.
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "constant_with_warmup": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def learning_rate(settings: OptimizerSettings, step: int) -> float:
    """Return the learning rate of `step`, which counts from 1. As in transformers, warm-up starts from 0."""
    assert settings.num_steps is not None
    steps_done = step - 1
    warmup_steps = settings.num_warmup_steps
    if steps_done < warmup_steps:
        return settings.learning_rate * steps_done / warmup_steps
    progress = (steps_done - warmup_steps) / (settings.num_steps - warmup_steps)
    factor = _DECAYS[settings.lr_scheduler_type](progress)
    return settings.min_learning_rate + (settings.learning_rate - settings.min_learning_rate) * factor


def depends_on_num_steps(settings: OptimizerSettings) -> bool:
    """Return whether another `num_steps` would change the learning rate of some step."""
    decays = not settings.lr_scheduler_type.startswith("constant")
    warmup_is_a_share = 0 < settings.warmup_steps < 1
    return decays or warmup_is_a_share
