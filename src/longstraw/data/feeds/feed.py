"""The interface of a feed, and one batch's share of it."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

from longstraw.data.batches import Batches
from longstraw.data.examples import Example, Examples
from longstraw.data.timetable import Timetable


class Feed(ABC):
    """A sequence of examples that depends only on the settings and the data. One thread at a time may use it."""

    def __init__(self, timetable: Timetable) -> None:
        self._timetable = timetable
        self._config = timetable.config

    def batch_size(self, first_step: int) -> int:
        epoch, _ = self._timetable.locate(first_step - 1)
        return self._timetable.rows(epoch) * self._config.steps_per_generation

    @abstractmethod
    def take(self, step: int, count: int) -> list[Example]:
        """Return the next examples, for the batch that begins at `step`."""

    @property
    def position(self) -> Any:
        """Where it stands, as JSON."""
        return None

    def seek(self, position: Any) -> bool:
        """Go to the position that an earlier process had. Return whether the same examples follow as did then."""
        return True

    def note_change(self, how: str) -> None:  # noqa: B027
        """Take note that it has given other examples than to an earlier process, and raise if it should not have."""

    def close(self) -> None:  # noqa: B027
        """Stop its threads."""


class EpochFeed(Feed):
    """The examples that follow from the step alone. The last batch of an epoch may have fewer than were asked for."""

    def __init__(self, timetable: Timetable, examples: Examples) -> None:
        super().__init__(timetable)
        self._batches = Batches(timetable.config, examples)

    def take(self, step: int, count: int) -> list[Example]:
        return self._batches.take(step)

    def close(self) -> None:
        self._batches.close()


@dataclass
class BatchRows:
    """The examples of the batch that begins at `first_step`, by their numbers, with replacements after the others."""

    feed: Feed
    first_step: int
    start: Any  # the feed's position before them
    end: Any = None  # and after them
    size: int = 0  # how many there were at first
    examples: list[Example] = field(default_factory=list)

    @classmethod
    def take(cls, feed: Feed, first_step: int) -> Self:
        """Take the first examples of a new batch."""
        rows = cls(feed, first_step, feed.position)
        rows.extend_to(feed.batch_size(first_step))
        rows.size = len(rows.examples)
        return rows

    def extend_to(self, count: int) -> None:
        """Take further examples, unless there are so many already."""
        if count <= len(self.examples):
            return
        seen = Counter(example.row.index for example in self.examples)
        for example in self.feed.take(self.first_step, count - len(self.examples)):
            self.examples.append(replace(example, repeat=seen[example.row.index]))
            seen[example.row.index] += 1
        self.end = self.feed.position
