"""The base class of every objective's examples."""

import copy
from collections.abc import Iterator
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")


class Selection(Generic[Item]):
    """Some of a data set's rows, each with its length in tokens and its digest.

    A *position* counts the selected examples from 0. `indices` maps it to the row's index in the whole data set.
    """

    def __init__(self, indices: Any, lengths: Any, digests: Any) -> None:
        self.indices = np.array(indices, np.int64)
        self.lengths = np.array(lengths, np.int64)
        self.digests = np.array(digests, np.int64)

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    def only(self, chosen: NDArray[Any]) -> Self:
        """Return the subset at these positions, or where this mask is true. It shares the underlying data."""
        subset = copy.copy(self)
        subset.indices = self.indices[chosen]
        subset.lengths = self.lengths[chosen]
        subset.digests = self.digests[chosen]
        return subset

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Item:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Item]:
        return (self[position] for position in range(len(self)))
