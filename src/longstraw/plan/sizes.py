"""The sizes that set a step's memory. They change its result only by rounding."""

from dataclasses import dataclass, replace
from typing import Self

from longstraw.plan.placement import Room, whole_chunks

# Both are indexed by "on a GPU". A CPU is fastest while a chunk's tensors stay in its cache; a GPU needs
# thousands of tokens to hide the launch of each kernel.
LARGEST_CHUNK = {False: 512, True: 8192}
PAGE_SIZE = {False: 4096, True: 32768}
SMALLEST_CHUNK = 64  # that is planned
_SMALLEST_SHRUNK_CHUNK = 8
_MOST_CHUNKS_PER_PAGE = 16  # so that the pages in transit shrink with the chunk


@dataclass(frozen=True)
class Sizes:
    chunk_size: int
    replay_batch_size: int
    sample_batch_size: int
    room: Room
    on_gpu: bool

    @property
    def page_size(self) -> int:
        return min(whole_chunks(PAGE_SIZE[self.on_gpu], self.chunk_size), _MOST_CHUNKS_PER_PAGE * self.chunk_size)

    @property
    def settings(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("chunk_size", "replay_batch_size", "sample_batch_size")}

    def halved(self) -> Self:
        return replace(
            self,
            chunk_size=max(self.chunk_size // 2, min(self.chunk_size, _SMALLEST_SHRUNK_CHUNK)),
            replay_batch_size=-(-self.replay_batch_size // 2),
            sample_batch_size=-(-self.sample_batch_size // 2),
            room=replace(self.room, capsule_bytes=(self.room.capsule_bytes or 0) // 2),
        )

    def with_less_on_host(self, held_bytes: int) -> Self:
        """For a GPU's host, whose tier held `held_bytes` when memory ran short."""
        return (
            replace(self, room=replace(self.room, host_bytes=min(held_bytes, self.room.host_bytes) // 2))
            if held_bytes
            else self
        )
