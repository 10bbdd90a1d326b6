"""A supervised objective's data, read and checked. None of it needs the model's weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from longstraw.config.settings import LongStrawConfig
from longstraw.data.supervised.arrays import ArraySet
from longstraw.errors import UserError
from longstraw.monitor.interface import Monitor
from longstraw.objectives.sets import HELD_OUT, at_most, by_short_name, reading, require_vocabulary
from longstraw.objectives.supervised.objective import Reading
from longstraw.objectives.supervised.table import SUPERVISED


@dataclass(frozen=True)
class SupervisedData:
    config: LongStrawConfig  # with the data's locations resolved
    train: ArraySet | None
    evals: dict[str, ArraySet]

    @classmethod
    def read(
        cls, config: LongStrawConfig, source: Any, tokenizer: Any, monitor: Monitor, given: Mapping[str, Any], seed: int
    ) -> Self:
        """`given` has any data that was passed in Python, by its setting's name. `seed` chooses the rows to score."""

        def examples_of(data: Any, setting: str) -> ArraySet:
            with reading(monitor) as progress:
                how = Reading(config, source, tokenizer, progress)
                found = SUPERVISED[config.objective].read(given.get(setting, data), setting, how)
            if found.largest_id:
                require_vocabulary(found.location, found.largest_id, source.vocabulary)
            for warning in found.warnings:
                monitor.warn(warning)
            return found

        train = examples_of(config.train_data, "train_data") if config.train_data else None
        evals = by_short_name([examples_of(data, "eval_data") for data in config.eval_data or ()])
        places = {"train_data": train and train.location, "eval_data": [one.location for one in evals.values()] or None}
        for one in evals.values() if train else ():
            if train and (count := int(np.isin(one.digests, train.digests).sum())):
                monitor.warn(
                    f"{count:,} of {len(one):,} rows of {one.location} are in train_data, so the loss on them is not "
                    "held out."
                )
        if train and config.eval_fraction:
            if len(set(is_held_out := train.held_out(config.eval_fraction, seed))) < 2:
                raise UserError(f"eval_fraction cannot divide {train.location}: it has too few rows that differ.")
            train, evals[HELD_OUT] = train.only(~is_held_out), train.only(is_held_out)
        return cls(config.updated(places), train, {name: at_most(one, config, seed) for name, one in evals.items()})
