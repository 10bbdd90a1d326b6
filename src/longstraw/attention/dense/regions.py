"""Cuts causal attention under a sliding window into regions that a fused kernel takes without a mask."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

# "lower" is causal: query i sees keys up to i. "upper" is a window's edge: query i sees keys from i on.
Shape = Literal["full", "lower", "upper"]


@dataclass(frozen=True)
class Region:
    """A rectangle or a triangle of the attention matrix. Its slices count from the first query and the first key."""

    queries: slice
    keys: slice
    shape: Shape  # a triangle is always square

    def shifted(self, by_queries: int) -> "Region":
        return Region(slice(self.queries.start + by_queries, self.queries.stop + by_queries), self.keys, self.shape)


def regions(queries: range, keys: range, window: int | None) -> Iterator[Region]:
    """Yield regions that cover each visible pair of positions once.

    A query sees itself and the `window - 1` keys before it. `keys` are the queries' own positions, or all come before
    them.
    """
    window = window or max(1, queries.stop - keys.start)

    def region(rows: range, columns: range, shape: Shape) -> Iterator[Region]:
        if rows and columns:
            yield Region(slice_of(rows, queries), slice_of(columns, keys), shape)

    for first in queries[::window]:
        tile = range(first, min(first + window, queries.stop))
        if keys == queries:
            yield from region(tile, tile, "lower")
        earlier_stop = min(keys.stop, tile.start)
        seen_by_all = range(max(keys.start, tile.stop - window), earlier_stop)
        yield from region(tile, seen_by_all, "full")
        # The keys that leave the window during this tile. Key j is last seen by query j + window - 1.
        edge = range(max(keys.start, tile.start - window + 1), min(earlier_stop, tile.stop - window))
        last_viewers = range(edge.start + window - 1, edge.stop + window - 1)
        yield from region(range(tile.start, last_viewers.start), edge, "full")
        yield from region(last_viewers, edge, "upper")


def slice_of(part: range, whole: range) -> slice:
    """Return where some consecutive positions lie among others."""
    return slice(part.start - whole.start, part.stop - whole.start)
