"""torch's cache of pinned host memory."""

import torch

from longstraw.compat.lookup import find


def empty_pinned_cache() -> None:
    """Return unused pinned memory to the system. If this torch has no call for that, it stays cached."""
    empty = find(torch, "_C._host_emptyCache") or find(torch, "accelerator.empty_host_cache")
    if empty is not None:
        empty()
