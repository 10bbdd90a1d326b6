"""Reading and checking a supervised objective's data. None of it needs the model's weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from longstraw.config.settings import LongStrawConfig
from longstraw.data.supervised.arrays import ArraySet
from longstraw.errors import UserError
from longstraw.monitor.interface import Monitor
from longstraw.objectives.sets import (
    HELD_OUT,
    by_short_name,
    limit_eval_rows,
    percent_progress,
    require_vocabulary,
    with_chosen_device,
)
from longstraw.objectives.supervised.objective import ReadingContext, supervised_class


@dataclass(frozen=True)
class SupervisedData:
    config: LongStrawConfig  # the settings, with the data's locations resolved
    train: ArraySet | None
    evals: dict[str, ArraySet]

    @classmethod
    def read(
        cls, config: LongStrawConfig, source: Any, tokenizer: Any, monitor: Monitor, given: Mapping[str, Any], seed: int
    ) -> Self:
        """Read and check the data sets.

        `given` has any data that was passed in Python, by its setting's name. `seed` chooses the rows to score.
        """

        def read_set(location: str, setting: str) -> ArraySet:
            with percent_progress(monitor) as progress:
                reading = ReadingContext(with_chosen_device(config), source, tokenizer, progress)
                examples = supervised_class(config).read(given.get(setting, location), setting, reading)
            if examples.largest_id:
                require_vocabulary(examples.location, examples.largest_id, source.vocabulary)
            for warning in examples.warnings:
                monitor.warn(warning)
            return examples

        if isinstance(config.train_data, list):
            raise UserError(f"For {config.objective}, train_data is one data set. Put several files in one folder.")
        train = read_set(config.train_data, "train_data") if config.train_data else None
        evals = by_short_name([read_set(location, "eval_data") for location in config.eval_data or ()])
        locations = {
            "train_data": train and train.location,
            "eval_data": [examples.location for examples in evals.values()] or None,
        }
        if train:
            for examples in evals.values():
                _warn_of_overlap(train, examples, monitor)
            if config.eval_fraction:
                train, evals[HELD_OUT] = _split(train, config.eval_fraction, seed)
        evals = {name: limit_eval_rows(examples, config, seed) for name, examples in evals.items()}
        return cls(config.updated(locations), train, evals)


def _warn_of_overlap(train: ArraySet, examples: ArraySet, monitor: Monitor) -> None:
    count = int(np.isin(examples.digests, train.digests).sum())
    if count:
        monitor.warn(
            f"{count:,} of {len(examples):,} rows of {examples.location} are in train_data, so the loss on them is not "
            "held out."
        )


def _split(examples: ArraySet, share: float, seed: int) -> tuple[ArraySet, ArraySet]:
    is_held_out = examples.held_out(share, seed)
    if len(set(is_held_out)) < 2:
        raise UserError(f"eval_fraction cannot divide {examples.location}: it has too few rows that differ.")
    return examples.only(~is_held_out), examples.only(is_held_out)
