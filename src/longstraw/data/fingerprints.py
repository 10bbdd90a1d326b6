"""Telling which rows repeat a prompt or share a document, from a few numbers for each."""

import hashlib
from array import array
from typing import Self

import numpy as np
from numpy.typing import NDArray

from longstraw.data.row import Row

Numbers = NDArray[np.int64]

_LONG_CHARACTERS, _END_CHARACTERS, _LONG_LINE_CHARACTERS = 2000, 1000, 500
_KEYS = 4  # the prompt's, and three of its document


class Fingerprints:
    def __init__(self) -> None:
        self._keys = array("q")
        self._documents: Numbers | None = None

    def add(self, row: Row) -> None:
        """A long prompt that marks no document is known by its start, its end and its longest line."""
        prompt, text = _hash("\0".join(row.texts)), max(row.texts, key=len)
        if row.context and row.context.strip():
            document = [_hash(row.context.strip())] * 3
        elif len(text) < _LONG_CHARACTERS:
            document = [prompt] * 3
        else:
            line = max(text.splitlines(), key=len)
            middle = _hash(line) if len(line) >= _LONG_LINE_CHARACTERS else prompt
            document = [_hash(text[:_END_CHARACTERS]), _hash(text[-_END_CHARACTERS:]), middle]
        self._keys.extend((prompt, *document))
        self._documents = None

    def repeats(self) -> int:
        """How many rows have the prompt of an earlier one."""
        prompts = self._table()[:, 0]
        return len(prompts) - len(np.unique(prompts))

    def documents(self) -> Numbers:
        """For each row, the first row of those that it is joined to by any key, directly or through others."""
        if self._documents is None:
            self._documents = self._join()
        return self._documents

    def _join(self) -> Numbers:
        table = self._table()
        labels = np.arange(len(table))
        while True:
            before = labels
            for keys in table.T:
                groups = np.unique(keys, return_inverse=True)[1]
                least = np.full(len(table), len(table))
                np.minimum.at(least, groups, labels)
                labels = labels[least[groups]]
            if np.array_equal(labels, before):
                return labels

    def shared_with(self, other: Self) -> int:
        """How many of these rows have a prompt or a marked document that `other` has."""
        ours, theirs = self._table(), other._table()
        is_marked = (ours[:, 1] == ours[:, 2]) & (ours[:, 1] == ours[:, 3])
        return int((np.isin(ours[:, 0], theirs[:, 0]) | (is_marked & np.isin(ours[:, 1], theirs[:, 1]))).sum())

    def _table(self) -> Numbers:
        return np.frombuffer(self._keys, np.int64).reshape(-1, _KEYS)


def held_out(documents: Numbers, share: float, seed: int) -> NDArray[np.bool_]:
    """Whole documents, in an order set by `seed`, until they have `share` of the rows. One is always left."""
    labels, counts = np.unique(documents, return_counts=True)
    order = np.argsort([_hash(f"{seed}/{label}") for label in labels])
    taken = int(np.searchsorted(counts[order].cumsum(), share * len(documents) - 1e-9)) + 1
    return np.isin(documents, labels[order[: min(taken, len(labels) - 1)]])


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), signed=True)
