"""The order of the examples: which of them each step trains on."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from longstraw.config.settings import LongStrawConfig
from longstraw.data.timetable import Timetable


@dataclass
class Order:
    """The batch sampler. It depends only on the settings and the data, so a checkpoint needs no state from it."""

    config: LongStrawConfig
    documents: Sequence[int]  # for each example, the label of its document
    _cached_epoch: int | None = field(default=None, init=False)
    _cached_order: list[int] = field(default_factory=list, init=False)

    @property
    def timetable(self) -> Timetable:
        return Timetable(self.config, len(self.documents))

    def batch(self, done: int) -> list[int]:
        """Return the positions of the examples for the step that follows `done` steps."""
        epoch, steps_in_epoch = self.timetable.locate(done)
        batch_size = self.timetable.rows(epoch)
        start = steps_in_epoch // self.config.num_iterations * batch_size
        return self.of_epoch(epoch)[start : start + batch_size]

    def of_epoch(self, epoch: int) -> list[int]:
        """Return the positions of all examples, in this epoch's order."""
        if epoch != self._cached_epoch:
            self._cached_order = self._epoch_order(epoch)
            self._cached_epoch = epoch
        return self._cached_order

    def _epoch_order(self, epoch: int) -> list[int]:
        """Order all examples, in bundles of `questions_per_document` that share a document.

        What each document has left over is bundled with the leftovers of others.
        """
        rng = random.Random(f"{self.config.seed}/{epoch}")
        rows = self._shuffled(range(len(self.documents)), rng)
        size = self.config.questions_per_document
        if size == 1:
            return rows
        in_whole_bundles: list[int] = []
        leftovers: list[int] = []
        for questions in by_document(rows, self.documents):
            boundary = len(questions) - len(questions) % size
            in_whole_bundles += questions[:boundary]
            leftovers += questions[boundary:]
        rows = in_whole_bundles + leftovers
        end_of_bundles = len(rows) - len(rows) % size
        order: list[int] = []
        for start in self._shuffled(range(0, end_of_bundles, size), rng):
            order += rows[start : start + size]
        return order + rows[end_of_bundles:]

    def _shuffled(self, items: range, rng: random.Random) -> list[int]:
        if not self.config.shuffle_dataset:
            return list(items)
        # Unlike shuffle(), random() is promised to give the same numbers in every version of Python.
        return sorted(items, key=lambda item: rng.random())


def by_document(rows: Sequence[int], documents: Sequence[int]) -> list[list[int]]:
    """Group rows by their document. The groups come in the order of their first rows."""
    groups = defaultdict(list)
    for row in rows:
        groups[documents[row]].append(row)
    return list(groups.values())
