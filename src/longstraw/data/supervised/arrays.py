"""Examples that are arrays, whatever they were read from."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from longstraw.data.fingerprints import held_out

Arrays = dict[str, NDArray[Any]]  # one example


class ArraySet(ABC):
    """Any thread may take an example. Each has its "index", which keys its random draws."""

    largest_id: int

    def __init__(self, location: str, lengths: Sequence[int], digests: Sequence[int], warnings: list[str]) -> None:
        self.location, self.warnings = location, warnings
        self.indices, self.lengths = np.arange(len(lengths)), np.array(lengths, np.int64)
        self.digests = np.array(digests, np.int64)

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    @property
    def is_plain_text(self) -> bool:
        """Whether no row went through the chat template."""
        return True

    def documents(self) -> NDArray[np.int64]:
        """For each example, a label that those share which must be held out together."""
        return self.digests

    def held_out(self, share: float, seed: int) -> NDArray[np.bool_]:
        return held_out(self.documents(), share, seed)

    def source(self, place: int) -> str:
        return self._source(int(self.indices[place]))

    def only(self, chosen: NDArray[Any]) -> Self:
        """Those at these places, or where this mask is true."""
        part = copy.copy(self)
        part.indices, part.lengths, part.digests = self.indices[chosen], self.lengths[chosen], self.digests[chosen]
        return part

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, place: int) -> Arrays:
        index = int(self.indices[place])
        return {**self._load(index), "index": np.array([index])}

    def __iter__(self) -> Iterator[Arrays]:
        return (self[place] for place in range(len(self)))

    @property
    @abstractmethod
    def layout(self) -> str: ...

    @abstractmethod
    def _load(self, index: int) -> Arrays: ...

    @abstractmethod
    def _source(self, index: int) -> str: ...
