"""Examples that are arrays, whatever they were read from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstraw.data.fingerprints import held_out
from longstraw.data.selection import Selection

Arrays = dict[str, NDArray[Any]]  # one example


class ArraySet(Selection[Arrays], ABC):
    """Any thread may take an example. Each has its "index", which keys its random draws."""

    largest_id: int

    def __init__(self, location: str, lengths: Sequence[int], digests: Sequence[int], warnings: list[str]) -> None:
        self.location, self.warnings = location, warnings
        super().__init__(range(len(lengths)), lengths, digests)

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

    def __getitem__(self, place: int) -> Arrays:
        index = int(self.indices[place])
        return {**self._load(index), "index": np.array([index])}

    @property
    @abstractmethod
    def layout(self) -> str: ...

    @abstractmethod
    def _load(self, index: int) -> Arrays: ...

    @abstractmethod
    def _source(self, index: int) -> str: ...
