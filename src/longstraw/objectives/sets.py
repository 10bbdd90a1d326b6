"""What every objective does with its data sets: naming, checking, sampling and describing them."""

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
from longstraw.models.devices import choose_device
from longstraw.monitor.interface import Monitor

HELD_OUT = "held-out"  # the name of the set that `eval_fraction` makes
SHOWN_TOKENS = 100  # from each end of a long example

Located = TypeVar("Located", Rows, ArraySet)
Numbered = TypeVar("Numbered", bound=Selection[Any])


def with_chosen_device(config: LongStrawConfig) -> LongStrawConfig:
    """Return the settings to read rows with. Whether the rows count against `memory_budget` depends on the device."""
    if config.device != "auto":
        return config
    return config.updated({"device": choose_device(config.device).type})


@contextmanager
def percent_progress(monitor: Monitor, phase: str = "rows") -> Iterator[Callable[[float], None]]:
    """Show a phase in percent. Yields a function that takes the share that is done."""
    with monitor.phase(phase, 100, "%") as advance:
        shown = 0

        def progress(share_done: float) -> None:
            nonlocal shown
            percent = int(100 * share_done)
            if percent > shown:
                advance(percent - shown)
                shown = percent

        yield progress


def by_short_name(sets: Sequence[Located]) -> dict[str, Located]:
    """Return each set by its file's name, or by its whole location where two share a name."""
    names = [Path(each.location).name for each in sets]
    by_name = {}
    for name, each in zip(names, sets, strict=True):
        by_name[name if names.count(name) == 1 else each.location] = each
    return by_name


def require_vocabulary(location: str, largest_id: int, vocabulary: int) -> None:
    if largest_id >= vocabulary:
        raise UserError(
            f"{location} gives the token id {largest_id:,}, but the model has {vocabulary:,} tokens. "
            "Use the model's own tokenizer, or with init random set vocab_size in config_overrides."
        )


def limit_eval_rows(examples: Numbered, config: LongStrawConfig, seed: int) -> Numbered:
    """Return at most `max_eval_samples` of the examples, chosen by `seed`."""
    if not config.max_eval_samples or len(examples) <= config.max_eval_samples:
        return examples
    # Of numpy's generators, only this one gives the same numbers in every version.
    draws = np.random.RandomState(seed).random_sample(examples.indices.max() + 1)[examples.indices]
    return examples.only(np.sort(np.argsort(draws)[: config.max_eval_samples]))


def describe_lengths(lengths: np.ndarray, longest: int) -> dict[str, Any]:
    """Return the longest length, and how many lengths there are up to each power of two."""
    powers, counts = np.unique(np.ceil(np.log2(lengths)).astype(int), return_counts=True)
    histogram = {str(2 ** int(power)): int(count) for power, count in zip(powers, counts, strict=True)}
    return {"longest": longest, "histogram": histogram}


def decode_ends(ids: list[int], tokenizer: Any) -> str:
    """Return the text of `ids`, without its middle if it is long."""
    if len(ids) <= 3 * SHOWN_TOKENS:
        return tokenizer.decode(ids)
    start = tokenizer.decode(ids[:SHOWN_TOKENS])
    end = tokenizer.decode(ids[-SHOWN_TOKENS:])
    return f"{start} [... {len(ids) - 2 * SHOWN_TOKENS:,} tokens ...] {end}"
