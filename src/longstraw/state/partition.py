"""Works out which of a span's tokens one rank holds: the run of each chunk that it computes itself."""

from dataclasses import dataclass

from longstraw.specs.parallel_layout import part_of


@dataclass(frozen=True)
class TokenPartition:
    """Maps the positions from `start` to `stop` to one rank's local indices.

    A token's local index counts the tokens before it on its rank. On a single rank, that is its position.
    """

    start: int
    stop: int
    chunk_size: int
    rank: int = 0
    ranks: int = 1
    first_index: int = 0  # how many tokens of the span's ancestors this rank holds

    def local_index(self, position: int) -> int:
        """Return the local index of this rank's first token from `position` on."""
        earlier_chunks, offset = divmod(position - self.start, self.chunk_size)
        in_earlier_chunks = earlier_chunks * len(part_of(self.chunk_size, self.rank, self.ranks))
        own = self._own_run(position - offset)
        in_this_chunk = min(max(0, position - own.start), len(own))
        return self.first_index + in_earlier_chunks + in_this_chunk

    def local_range(self, start: int, stop: int) -> range:
        """Return the local indices of this rank's tokens between two positions."""
        return range(self.local_index(start), self.local_index(stop))

    def runs(self, start: int, stop: int) -> list[range]:
        """Return this rank's positions between two chunk boundaries."""
        if self.ranks == 1:
            return [range(start, stop)]
        runs = [self._own_run(chunk_start) for chunk_start in range(start, stop, self.chunk_size)]
        return [run for run in runs if run]

    def _own_run(self, chunk_start: int) -> range:
        """Return this rank's positions in one chunk."""
        chunk_tokens = min(self.chunk_size, self.stop - chunk_start)
        own = part_of(chunk_tokens, self.rank, self.ranks)
        return range(chunk_start + own.start, chunk_start + own.stop)
