"""What every objective does with its data sets: naming them, checking their ids, and scoring only some rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from longstraw.config.settings import LongStrawConfig
from longstraw.data.rows import Rows
from longstraw.data.selection import Selection
from longstraw.data.supervised.arrays import ArraySet
from longstraw.errors import UserError
from longstraw.monitor.interface import Monitor

HELD_OUT = "held-out"

Located = TypeVar("Located", Rows, ArraySet)
Numbered = TypeVar("Numbered", bound=Selection[Any])


@contextmanager
def reading(monitor: Monitor, phase: str = "rows") -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share that is done."""
    with monitor.phase(phase, 100, "%") as advance:
        shown = 0

        def progress(share_done: float) -> None:
            nonlocal shown
            if (percent := int(100 * share_done)) > shown:
                advance(percent - shown)
                shown = percent

        yield progress


def by_short_name(sets: Sequence[Located]) -> dict[str, Located]:
    names = [Path(each.location).name for each in sets]
    return {name if names.count(name) == 1 else each.location: each for name, each in zip(names, sets, strict=True)}


def require_vocabulary(location: str, largest_id: int, vocabulary: int) -> None:
    if largest_id >= vocabulary:
        raise UserError(
            f"{location} gives the token id {largest_id:,}, but the model has {vocabulary:,} tokens. "
            "Use the model's own tokenizer, or with init random set vocab_size in config_overrides."
        )


def at_most(examples: Numbered, config: LongStrawConfig, seed: int) -> Numbered:
    if not config.max_eval_samples or len(examples) <= config.max_eval_samples:
        return examples
    # Of numpy's generators, only this one gives the same numbers in every version.
    draws = np.random.RandomState(seed).random_sample(examples.indices.max() + 1)[examples.indices]
    return examples.only(np.sort(np.argsort(draws)[: config.max_eval_samples]))
