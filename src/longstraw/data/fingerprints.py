"""Finding the rows that repeat a prompt or share a document, from four hashes of each row."""

import hashlib
from array import array
from typing import Self

import numpy as np
from numpy.typing import NDArray

from longstraw.data.row import Row

_LONG_PROMPT_CHARACTERS = 2000
_END_CHARACTERS = 1000
_LONG_LINE_CHARACTERS = 500
_KEYS_PER_ROW = 4  # one hash of the prompt, and three of its document


class Fingerprints:
    """The hashes of a data set's rows, in row order."""

    def __init__(self) -> None:
        self._keys = array("q")
        self._documents: NDArray[np.int64] | None = None

    def add(self, row: Row) -> None:
        """Hash the next row. A long prompt that marks no document is known by its start, end and longest line."""
        prompt_key = _hash("\0".join(row.texts))
        text = max(row.texts, key=len)
        if row.context and row.context.strip():
            document_keys = [_hash(row.context.strip())] * 3
        elif len(text) < _LONG_PROMPT_CHARACTERS:
            document_keys = [prompt_key] * 3
        else:
            line = max(text.splitlines(), key=len)
            line_key = _hash(line) if len(line) >= _LONG_LINE_CHARACTERS else prompt_key
            document_keys = [_hash(text[:_END_CHARACTERS]), _hash(text[-_END_CHARACTERS:]), line_key]
        self._keys.extend((prompt_key, *document_keys))
        self._documents = None

    def repeats(self) -> int:
        """Count the rows that have the prompt of an earlier row."""
        prompt_keys = self._table()[:, 0]
        return len(prompt_keys) - len(np.unique(prompt_keys))

    def documents(self) -> NDArray[np.int64]:
        """Label each row with the first row that it shares any hash with, directly or through other rows."""
        if self._documents is None:
            self._documents = self._connected_components()
        return self._documents

    def shared_with(self, other: Self) -> int:
        """Count the rows whose prompt or marked document also occurs in `other`."""
        ours, theirs = self._table(), other._table()
        shares_prompt = np.isin(ours[:, 0], theirs[:, 0])
        marks_document = (ours[:, 1] == ours[:, 2]) & (ours[:, 1] == ours[:, 3])
        shares_document = marks_document & np.isin(ours[:, 1], theirs[:, 1])
        return int((shares_prompt | shares_document).sum())

    def _connected_components(self) -> NDArray[np.int64]:
        """Give each row the smallest label among the rows that share a key with it, until nothing changes."""
        table = self._table()
        labels = np.arange(len(table))
        while True:
            previous = labels
            for keys in table.T:
                _, groups = np.unique(keys, return_inverse=True)
                smallest = np.full(len(table), len(table))
                np.minimum.at(smallest, groups, labels)
                labels = labels[smallest[groups]]
            if np.array_equal(labels, previous):
                return labels

    def _table(self) -> NDArray[np.int64]:
        return np.frombuffer(self._keys, np.int64).reshape(-1, _KEYS_PER_ROW)


def held_out(documents: NDArray[np.int64], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Return a mask of the rows to hold out, given each row's document label.

    Whole documents are taken, in an order set by `seed`, until they have `fraction` of the rows. One is always left.
    """
    labels, counts = np.unique(documents, return_counts=True)
    order = np.argsort([_hash(f"{seed}/{label}") for label in labels])
    needed = int(np.searchsorted(counts[order].cumsum(), fraction * len(documents) - 1e-9)) + 1
    taken = min(needed, len(labels) - 1)
    return np.isin(documents, labels[order[:taken]])


def _hash(text: str) -> int:
    hashed = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8)
    return int.from_bytes(hashed.digest(), signed=True)
