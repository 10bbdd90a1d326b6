"""The journal, as rollouts use it."""

from collections.abc import Mapping
from typing import Any, Protocol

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


def responses_key(number: int, drawn: int) -> str:
    """Return the key of the trajectories that prompt `number` drew when it had `drawn` already."""
    return f"responses/{number}/{drawn}"


def scores_key(number: int, drawn: int) -> str:
    """Return the key of those trajectories' scores."""
    return f"{SCORES_PREFIX}{number}/{drawn}"
