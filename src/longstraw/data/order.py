"""Which examples each step holds."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from longstraw.config.settings import LongStrawConfig
from longstraw.data.timetable import Timetable


@dataclass
class Order:
    """A function of the settings and the data alone, with no state to save."""

    config: LongStrawConfig
    documents: Sequence[int]  # a label for each example
    _pass: tuple[int, list[int]] | None = None

    @property
    def timetable(self) -> Timetable:
        return Timetable(self.config, len(self.documents))

    def batch(self, done: int) -> list[int]:
        """For the step that follows so many."""
        epoch, steps = self.timetable.place(done)
        size, place = self.timetable.rows(epoch), steps // self.config.num_iterations
        if self._pass is None or self._pass[0] != epoch:
            self._pass = epoch, self._arranged(epoch)
        return self._pass[1][place * size : (place + 1) * size]

    def _arranged(self, epoch: int) -> list[int]:
        """In bundles of one document's rows. What each document has left over is bundled with that of others."""
        # Of `random`, only random() is promised to give the same numbers in every version of Python.
        draw = random.Random(f"{self.config.seed}/{epoch}").random
        shuffles, size = self.config.shuffle_dataset, self.config.questions_per_document
        rows = sorted(range(len(self.documents)), key=lambda row: draw() if shuffles else row)
        if size == 1:
            return rows
        questions = by_document(rows, self.documents)
        whole = [row for own in questions for row in own[: len(own) - len(own) % size]]
        rows = whole + [row for own in questions for row in own[len(own) - len(own) % size :]]
        starts = range(0, len(rows) - size + 1, size)
        bundles = (rows[start : start + size] for start in sorted(starts, key=lambda n: draw() if shuffles else n))
        return [*chain.from_iterable(bundles), *rows[len(starts) * size :]]


def by_document(rows: Sequence[int], documents: Sequence[int]) -> list[list[int]]:
    """Documents come in the order of their first rows."""
    found = defaultdict(list)
    for row in rows:
        found[documents[row]].append(row)
    return list(found.values())
