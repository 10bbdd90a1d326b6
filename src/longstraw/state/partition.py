"""Works out which of a span's tokens one rank holds: the run of each chunk that it computes itself."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

from longstraw.specs.arithmetic import block_ends
from longstraw.specs.parallel_layout import part_of


@dataclass(frozen=True, eq=False)
class TokenPartition:
    """Maps the positions from `start` to `stop` to one rank's local indices.

    A token's local index counts the tokens before it on its rank. On a single rank, that is its position. With a
    `stride`, only the last token of each block of so many counts, as a layer that compresses blocks stores no other.
    """

    start: int
    stop: int
    chunk_size: int
    rank: int = 0
    ranks: int = 1
    first_index: int = 0  # how many tokens of the span's ancestors this rank holds
    stride: int = 1
    parent: "TokenPartition | None" = field(default=None, repr=False)
    _strided: dict[int, "TokenPartition"] = field(default_factory=dict, init=False, repr=False)

    def strided(self, stride: int) -> "TokenPartition":
        """Return the partition of the same span for a layer with this stride."""
        if stride == self.stride:
            return self
        if stride not in self._strided:
            first_index = self.parent.strided(stride).local_index(self.start) if self.parent else 0
            self._strided[stride] = replace(self, first_index=first_index, stride=stride, parent=None)
        return self._strided[stride]

    def local_index(self, position: int) -> int:
        """Return the local index of this rank's first token from `position` on."""
        earlier_chunks, offset = divmod(position - self.start, self.chunk_size)
        own = self._own_run(position - offset)
        in_this_chunk = len(range(own.start, min(own.stop, position), own.step))
        return self.first_index + self._in_first_chunks(earlier_chunks) + in_this_chunk

    def local_range(self, start: int, stop: int) -> range:
        """Return the local indices of this rank's tokens between two positions."""
        return range(self.local_index(start), self.local_index(stop))

    def runs(self, start: int, stop: int) -> list[range]:
        """Return this rank's positions between two chunk boundaries."""
        if self.ranks == 1:
            return [block_ends(range(start, stop), self.stride)]
        runs = [self._own_run(chunk_start) for chunk_start in range(start, stop, self.chunk_size)]
        return [run for run in runs if run]

    def _in_first_chunks(self, chunks: int) -> int:
        if self.stride == 1:
            return chunks * len(part_of(self.chunk_size, self.rank, self.ranks))
        return self._before_each_chunk[chunks]

    @cached_property
    def _before_each_chunk(self) -> list[int]:
        """Blocks need not line up with chunks, so the count differs from chunk to chunk."""
        counts = (len(self._own_run(start)) for start in range(self.start, self.stop, self.chunk_size))
        return list(accumulate(counts, initial=0))

    def _own_run(self, chunk_start: int) -> range:
        """Return this rank's positions in one chunk."""
        chunk_tokens = min(self.chunk_size, self.stop - chunk_start)
        own = part_of(chunk_tokens, self.rank, self.ranks)
        return block_ends(range(chunk_start + own.start, chunk_start + own.stop), self.stride)
