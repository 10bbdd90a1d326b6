"""The journal, as rollouts and episodes use it. `train/checkpoint/journal.py` writes its files."""

from collections import deque
from collections.abc import Mapping
from typing import Any, Protocol

RESPONSES_PREFIX = "responses/"
SCORES_PREFIX = "scores/"


class Journal(Protocol):
    """Results of the current step that outlast the process, so that a resumed run does not compute them again.

    All values are JSON.
    """

    def recall(self, key: str) -> Any:
        """Return the value kept under `key`, or None."""
        ...

    def entries(self, prefix: str) -> dict[str, Any]:
        """Return the entries whose keys start with `prefix`, without marking them as used."""
        ...

    def keep(self, entries: Mapping[str, Any]) -> None:
        """Write all of `entries`, or none of them."""
        ...


class RunJournal(Journal, Protocol):
    """The journal of a whole run."""

    def stored(self, step: int) -> dict[str, Any]:
        """Return the entries that an earlier process kept for a step that may be yet to come."""
        ...

    def clear(self) -> None:
        """Drop the entries of the current step and of all later ones."""
        ...


class BufferedJournal:
    """A journal in memory, for a step that is collected before it begins."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._entries = dict(stored)
        self._added: deque[Mapping[str, Any]] = deque()

    def recall(self, key: str) -> Any:
        return self._entries.get(key)

    def entries(self, prefix: str) -> dict[str, Any]:
        return {key: value for key, value in self._entries.items() if key.startswith(prefix)}

    def keep(self, entries: Mapping[str, Any]) -> None:
        self._entries |= entries
        self._added.append(entries)

    def take_added(self) -> dict[str, Any]:
        """Return the entries that were kept since the last call. Another thread may make it."""
        added: dict[str, Any] = {}
        while self._added:
            added |= self._added.popleft()
        return added


def responses_key(label: str, drawn: int) -> str:
    """Return the key of the trajectories that the prompt with this label drew when it had `drawn` already."""
    return f"{RESPONSES_PREFIX}{label}/{drawn}"


def scores_key(label: str, drawn: int) -> str:
    """Return the key of those trajectories' scores."""
    return f"{SCORES_PREFIX}{label}/{drawn}"
