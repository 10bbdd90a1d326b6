"""Finding the rows that repeat a prompt or share a document, from a few hashes of each row."""

import hashlib
import math
from array import array
from typing import Self

import numpy as np
from numpy.typing import NDArray

from longstraw.data.row import Row

_LONG_PROMPT_CHARACTERS = 2000
_END_CHARACTERS = 1000
_LONG_LINE_CHARACTERS = 500
_MOST_OF_A_PROMPT = 0.8  # a shared start or end is a document if it is about this share of the prompt, or more
_LEAST_OF_A_PROMPT = 0.6
_GRID_RATIO = 1.15  # starts and ends are hashed at lengths of this series, so that prompts of unequal length compare
_MOST_JOINED = 8  # text that more documents than this have in common is an instruction

# The columns of a row's keys. An *edge* key is of a part that may be a document, but may be an instruction too.
_PROMPT = 0
_EDGES = range(1, 4)
_BULK = range(4, 9)
_KEYS_PER_ROW = _BULK.stop


class Fingerprints:
    """The hashes of a data set's rows, in row order."""

    def __init__(self, parser_version: int = 2) -> None:
        self._trusts_edges = parser_version == 1
        self._keys = array("q")
        self._documents: NDArray[np.int64] | None = None

    def add(self, row: Row) -> None:
        """Hash the next row. A long prompt that marks no document is known by its parts."""
        whole = "\0".join(row.texts)
        prompt_key = _hash(whole)
        text = max(row.texts, key=len)
        if row.context and row.context.strip():
            document_keys = [_hash(row.context.strip())] * (_KEYS_PER_ROW - 1)
        elif len(text) < _LONG_PROMPT_CHARACTERS:
            document_keys = [prompt_key] * (_KEYS_PER_ROW - 1)
        else:
            line = max(text.splitlines(), key=len)
            line_key = _hash(line) if len(line) >= _LONG_LINE_CHARACTERS else prompt_key
            edge_keys = [_hash(text[:_END_CHARACTERS]), _hash(text[-_END_CHARACTERS:]), line_key]
            document_keys = [*edge_keys, *_bulk_keys(whole, line)]
        self._keys.extend((prompt_key, *document_keys))
        self._documents = None

    def repeats(self) -> int:
        """Count the rows that have the prompt of an earlier row."""
        prompt_keys = self._table()[:, _PROMPT]
        return len(prompt_keys) - len(np.unique(prompt_keys))

    def documents(self) -> NDArray[np.int64]:
        """Label each row with the first row that it shares a document with, directly or through other rows."""
        if self._documents is None:
            self._documents = self._find_documents()
        return self._documents

    def shared_with(self, other: Self) -> int:
        """Count the rows whose prompt or marked document also occurs in `other`."""
        ours, theirs = self._table(), other._table()
        shares_prompt = np.isin(ours[:, _PROMPT], theirs[:, _PROMPT])
        marks_document = (ours[:, _EDGES] == ours[:, [_EDGES.start]]).all(axis=1)
        shares_document = marks_document & np.isin(ours[:, _EDGES.start], theirs[:, _EDGES.start])
        return int((shares_prompt | shares_document).sum())

    def _find_documents(self) -> NDArray[np.int64]:
        table = self._table()
        if self._trusts_edges:
            return _connected_components([table[:, [column]] for column in (_PROMPT, *_EDGES)])
        certain = [table[:, [_PROMPT]], table[:, _BULK]]
        labels = _connected_components(certain)
        edges = [_without_instructions(table[:, column], labels)[:, None] for column in _EDGES]
        return _connected_components([*certain, *edges])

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


def _bulk_keys(text: str, longest_line: str) -> list[int]:
    """Hash the parts that are most of a prompt: its start and its end, each at two lengths, and its middle."""
    step = math.floor(math.log(_MOST_OF_A_PROMPT * len(text), _GRID_RATIO))
    lengths = [int(_GRID_RATIO**power) for power in (step, step - 1)]
    inner_lines = text[text.find("\n") + 1 : text.rfind("\n")]
    middles = [part for part in (longest_line, inner_lines) if len(part) >= _LEAST_OF_A_PROMPT * len(text)]
    keys = [_hash(middles[0] if middles else text)]
    for length in lengths:
        keys += [_hash(text[:length]), _hash(text[-length:])]
    return keys


def _without_instructions(keys: NDArray[np.int64], labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """Put the rows' own labels in place of each key that joins many documents, or most of them."""
    _, groups = np.unique(keys, return_inverse=True)
    joined = np.bincount(np.unique(np.column_stack([groups, labels]), axis=0)[:, 0])
    is_instruction = joined > min(_MOST_JOINED, len(np.unique(labels)) / 2)
    return np.where(is_instruction[groups], labels, keys)


def _connected_components(key_sets: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Give each row the smallest label among the rows that share a key with it, until nothing changes.

    Each set is [rows, keys]. Keys are compared within a set, whatever their columns.
    """
    rows = len(key_sets[0])
    groupings = [np.unique(keys, return_inverse=True)[1].reshape(keys.shape) for keys in key_sets]
    labels = np.arange(rows)
    while True:
        previous = labels
        for groups in groupings:
            smallest = np.full(groups.size, rows)
            np.minimum.at(smallest, groups, labels[:, None])
            labels = labels[smallest[groups].min(axis=1)]
        if np.array_equal(labels, previous):
            return labels


def _hash(text: str) -> int:
    hashed = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8)
    return int.from_bytes(hashed.digest(), signed=True)
