"""Where a sweep stands, and choosing the chunks that a sampled sweep visits.

A chunk is drawn with a probability p that depends only on what came before in the sweep, and its gradient is divided
by p. So, given all that, its expected part in the weights and in earlier chunks is the exact one.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

# A chunk's least probability, as a share of the mean. No chunk's weight can exceed the inverse of this.
_FLOOR = 0.25
_BISECTIONS = 50


@dataclass(frozen=True)
class SweepSampling:
    share: float  # the share of the chunks that is visited, on average; a span gets at least one visit
    seed: int


@dataclass
class SweepCursor:
    """All that a sweep has between two chunks, beside the gradients."""

    chunks_left: int
    visited_tokens: int = 0
    sampler: "ChunkSampler | None" = None

    def as_json(self) -> list[Any]:
        return [self.chunks_left, self.visited_tokens, self.sampler.as_json() if self.sampler else None]

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> Self:
        chunks_left, visited_tokens, sampler = stored
        return cls(chunks_left, visited_tokens, ChunkSampler.from_json(sampler) if sampler else None)


class ChunkSampler:
    """Divides a span's visits among its chunks, in proportion to the norms of their gradients."""

    def __init__(self, sweep_sampling: SweepSampling, sizes: Sequence[float]) -> None:
        """`sizes` are the norms before the sweep. They stand in for the chunks that it has yet to reach."""
        self._sweep_sampling = sweep_sampling
        self._first_sizes = list(sizes)
        self._draws: list[tuple[int, float]] = []
        self._random = random.Random(sweep_sampling.seed)
        self._left = max(1.0, sweep_sampling.share * len(sizes))  # expected visits still to spend
        self._floor = _FLOOR * self._left / len(sizes)
        self._certain_size = self._size_that_spends_all(np.array(sizes))
        # For each chunk, the visits that the chunks before it are expected to take.
        self._earlier = np.cumsum([0, *self._chances(np.array(sizes), self._certain_size)]).tolist()

    def draw(self, chunk: int, size: float) -> float:
        """Return the weight of chunk number `chunk`, whose gradient now has this norm, or 0 if it is left out."""
        self._draws.append((chunk, size))
        chance = 1.0
        if self._certain_size and np.isfinite(size):  # or a gradient that is not finite might go unseen
            wanted = size / self._certain_size
            scale = self._left / (min(max(wanted, self._floor), 1) + self._earlier[chunk])
            chance = min(max(wanted * scale, self._floor), 1)
        self._left -= chance
        return 1 / chance if self._random.random() < chance else 0.0

    def as_json(self) -> list[Any]:
        """Return all that it was given, from which `from_json` repeats its draws."""
        return [self._sweep_sampling.share, self._sweep_sampling.seed, self._first_sizes, list(self._draws)]

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> Self:
        share, seed, sizes, draws = stored
        sampler = cls(SweepSampling(share, seed), sizes)
        for chunk, size in draws:
            sampler.draw(chunk, size)
        return sampler

    def _chances(self, sizes: np.ndarray, certain_size: float) -> np.ndarray:
        if not certain_size:
            return np.ones(len(sizes))
        return np.clip(sizes / certain_size, self._floor, 1)

    def _size_that_spends_all(self, sizes: np.ndarray) -> float:
        """Return the norm from which a visit is certain, such that all visits are spent; 0 if every chunk gets one."""
        if self._left >= len(sizes) or not 0 < sizes.max() < np.inf:
            return 0.0
        low = sizes[sizes > 0].min()
        high = sizes.max() / self._floor
        for _ in range(_BISECTIONS):
            middle = np.sqrt(low * high)
            if self._chances(sizes, middle).sum() > self._left:
                low = middle
            else:
                high = middle
        return float(high)
