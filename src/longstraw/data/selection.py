"""What every objective's examples have in common: some of a data set's rows, each with its length and its digest."""

import copy
from collections.abc import Iterator
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")


class Selection(Generic[Item]):
    def __init__(self, indices: Any, lengths: Any, digests: Any) -> None:
        self.indices, self.lengths, self.digests = (np.array(own, np.int64) for own in (indices, lengths, digests))

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    def only(self, chosen: NDArray[Any]) -> Self:
        """Those at these places, or where this mask is true."""
        part = copy.copy(self)
        part.indices, part.lengths, part.digests = self.indices[chosen], self.lengths[chosen], self.digests[chosen]
        return part

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, place: int) -> Item:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Item]:
        return (self[place] for place in range(len(self)))
