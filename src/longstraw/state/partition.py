"""Which of a span's tokens one rank holds: the run of each chunk that it computes itself."""

from dataclasses import dataclass

from longstraw.specs.parallel_layout import part_of


@dataclass(frozen=True)
class TokenPartition:
    """A token's place counts the tokens before it on its rank. On one rank alone, that is its position."""

    start: int
    stop: int
    chunk_size: int
    rank: int = 0
    ranks: int = 1
    first_index: int = 0

    def local_index(self, position: int) -> int:
        """Of this rank's first token from `position` on."""
        chunks, offset = divmod(position - self.start, self.chunk_size)
        own, earlier = self._run(position - offset), chunks * len(part_of(self.chunk_size, self.rank, self.ranks))
        return self.first_index + earlier + min(max(0, position - own.start), len(own))

    def local_range(self, start: int, stop: int) -> range:
        return range(self.local_index(start), self.local_index(stop))

    def runs(self, start: int, stop: int) -> list[range]:
        """This rank's positions between two chunk boundaries."""
        if self.ranks == 1:
            return [range(start, stop)]
        return [run for first in range(start, stop, self.chunk_size) if (run := self._run(first))]

    def _run(self, first: int) -> range:
        own = part_of(min(self.chunk_size, self.stop - first), self.rank, self.ranks)
        return range(first + own.start, first + own.stop)
