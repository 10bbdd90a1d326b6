"""The base class of the supervised data sets, whose examples are dicts of arrays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstraw.data.conversation.columns import Conversation
from longstraw.data.fingerprints import held_out
from longstraw.data.selection import Selection

Arrays = dict[str, NDArray[Any]]  # one example


class ArraySet(Selection[Arrays], ABC):
    """A supervised data set. Any thread may take an example. Each has an "index", which seeds its random draws."""

    largest_id: int  # the largest token id in any example

    def __init__(self, location: str, lengths: Sequence[int], digests: Sequence[int], warnings: list[str]) -> None:
        self.location = location
        self.warnings = warnings
        super().__init__(range(len(lengths)), lengths, digests)

    @property
    def is_plain_text(self) -> bool:
        """Whether no row went through the chat template."""
        return self.first_conversation is None

    @property
    def first_conversation(self) -> Conversation | None:
        """The first row that went through the chat template, or None."""
        return None

    def documents(self) -> NDArray[np.int64]:
        """Return a label for each example. Examples with the same label must be held out together."""
        return self.digests

    def held_out(self, fraction: float, seed: int) -> NDArray[np.bool_]:
        """Return a mask of the examples to hold out for `eval_fraction`."""
        return held_out(self.documents(), fraction, seed)

    def source(self, position: int) -> str:
        """Name where an example came from, for a message."""
        return self._source(int(self.indices[position]))

    def __getitem__(self, position: int) -> Arrays:
        index = int(self.indices[position])
        return {**self._load(index), "index": np.array([index])}

    @property
    @abstractmethod
    def layout(self) -> str:
        """The columns that the rows were read from, in words."""

    @abstractmethod
    def _load(self, index: int) -> Arrays:
        """Read the example with this index in the whole data set."""

    @abstractmethod
    def _source(self, index: int) -> str:
        """Name where the example with this index in the whole data set came from."""
