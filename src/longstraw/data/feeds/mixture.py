"""The feed that runs on from epoch to epoch, mixes data sets by weight, and follows `length_schedule`."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from longstraw.config.fields import MAX_CONTEXT_LENGTH
from longstraw.config.settings import LongStrawConfig
from longstraw.data.examples import Example, Examples
from longstraw.data.feeds.feed import Feed
from longstraw.data.order import Order
from longstraw.data.timetable import Timetable
from longstraw.errors import UserError


def prompt_limit(config: LongStrawConfig, steps_done: int) -> int:
    """Return the most tokens that `length_schedule` allows in a prompt after so many steps."""
    schedule = {0: MAX_CONTEXT_LENGTH, **(config.length_schedule or {})}
    return schedule[max(start for start in schedule if start <= steps_done)]


@dataclass
class _Cursor:
    """Where one data set stands."""

    epoch: int = 0
    offset: int = 0
    bundles: int = 0  # that it has given under the present limit


class Mixture(Feed):
    """Gives bundles of `questions_per_document` rows, each from the data set that is furthest behind its share.

    Each data set has epochs of its own. When the limit on a prompt's length changes, each begins a new one.
    """

    def __init__(self, timetable: Timetable, examples: Examples) -> None:
        super().__init__(timetable)
        config = self._config
        self._examples = examples
        self._weights = [Fraction(weight) for weight in config.data_weights or [1]]
        self._sets = examples.sets() if config.data_weights else np.zeros(len(examples), int)
        self._cursors = [_Cursor() for _ in self._weights]
        self._present = 0  # the data set of the bundle that is being given
        self._left_in_bundle = 0
        self._set_limit(prompt_limit(config, 0))

    def take(self, step: int, count: int) -> list[Example]:
        limit = prompt_limit(self._config, step - 1)
        if limit != self._limit:
            self._set_limit(limit)
            self._cursors = [_Cursor(cursor.epoch + 1) for cursor in self._cursors]
            self._left_in_bundle = 0
        positions = [self._next_position() for _ in range(count)]
        if not self._config.num_workers:
            return [self._examples[position] for position in positions]
        with ThreadPoolExecutor(self._config.num_workers, "longstraw-loader") as threads:
            return list(threads.map(self._examples.__getitem__, positions))

    @property
    def position(self) -> dict[str, Any]:
        cursors = [asdict(cursor) for cursor in self._cursors]
        return {"limit": self._limit, "sets": cursors, "present": self._present, "left": self._left_in_bundle}

    def seek(self, position: Any) -> bool:
        self._set_limit(position["limit"])
        self._cursors = [_Cursor(**cursor) for cursor in position["sets"]]
        self._present, self._left_in_bundle = position["present"], position["left"]
        return True

    def _set_limit(self, limit: int) -> None:
        self._limit = limit
        documents = self._examples.documents()
        self._usable: dict[int, tuple[np.ndarray, Order]] = {}  # by data set, its positions and their order
        for number, weight in enumerate(self._weights):
            positions = np.flatnonzero((self._sets == number) & (self._examples.lengths <= limit))
            if weight and len(positions):
                self._usable[number] = (positions, Order(self._config, documents[positions].tolist()))

    def _next_position(self) -> int:
        if not self._left_in_bundle:
            self._present = min(self._usable, key=lambda n: (2 * self._cursors[n].bundles + 1) / self._weights[n])
            self._cursors[self._present].bundles += 1
            self._left_in_bundle = self._config.questions_per_document
        self._left_in_bundle -= 1
        cursor = self._cursors[self._present]
        positions, order = self._usable[self._present]
        position = int(positions[order.of_epoch(cursor.epoch)[cursor.offset]])
        cursor.offset += 1
        if cursor.offset == len(positions):
            cursor.epoch, cursor.offset = cursor.epoch + 1, 0
        return position


def check_weights(config: LongStrawConfig) -> None:
    sets = len(config.train_data) if isinstance(config.train_data, list) else 1
    if config.data_weights is not None and len(config.data_weights) != sets:
        raise UserError(f"train_data has {sets} data sets, and data_weights {len(config.data_weights)}. Give one each.")
    if config.data_weights is not None and not any(config.data_weights):
        raise UserError("Every one of data_weights is 0.")


def check_stages(config: LongStrawConfig, examples: Examples) -> Iterator[str]:
    """Raise if some stage of the run would have no rows, and yield a warning for rows that a stage leaves out."""
    weights = config.data_weights or [1.0] * len(examples.rows.locations)
    stages = sorted({0, *(config.length_schedule or ())})
    sets = examples.sets()
    for start in stages:
        limit = prompt_limit(config, start)
        present = set(sets[examples.lengths <= limit].tolist())
        absent = [number for number, weight in enumerate(weights) if weight and number not in present]
        problem = " and ".join(examples.rows.locations[number] for number in absent) + " has no row to train on"
        if limit < MAX_CONTEXT_LENGTH:
            problem += f" of up to {limit:,} tokens, which length_schedule allows after {start:,} steps"
        if len(absent) == sum(map(bool, weights)):
            raise UserError(f"{problem}.")
        if absent:
            yield f"{problem}. The other data sets take its share."
    most = max(prompt_limit(config, start) for start in stages)
    if never := int((examples.lengths > most).sum()):
        yield f"{never:,} of {len(examples):,} prompts are past length_schedule's {most:,} tokens, and are not used."
