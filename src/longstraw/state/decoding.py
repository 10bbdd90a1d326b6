"""What a layer sees while decoding: tables that say where each row's earlier tokens lie.

The tables are tensors on the device. A step's operators and shapes depend on the tables' shapes alone, and never on
their values, so a step needs no synchronisation with the host and can be recorded as a CUDA graph.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from torch import Tensor

from longstraw.state.pages import Page, Tensors, positions_tensor

T = TypeVar("T")

NO_BLOCK = -1


@dataclass(frozen=True)
class SpanRows:
    """The rows of the batch that follow one span, and so attend to its pages together."""

    rows: Tensor  # [queries]. Any entries past the last real one are padding.
    places: Tensor  # [batch]: each row's index in `rows`, or -1 if it does not follow the span


@dataclass(frozen=True)
class BatchTables:
    """Describes a batch of rows, each of which is about to read one token."""

    block_tokens: int
    scratch_block: int
    starts: Tensor  # [batch]: the position of each row's first own token
    lengths: Tensor  # [batch]: how many tokens of its own each row has before the new one
    blocks: Tensor  # [batch, most blocks]: the pool's blocks that hold them, padded with NO_BLOCK
    owners: Tensor  # [extent]: the row of each block at the front of the pool
    block_starts: Tensor  # [extent]: how many of its row's tokens come before each block
    spans: tuple[SpanRows, ...]
    longest_span: int = 0  # in tokens
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return what `compute` gives, computing it once in each step, for all layers."""
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]

    def begin_step(self) -> None:
        self._derived.clear()

    @property
    def positions(self) -> Tensor:
        """The position of each row's new token."""
        return self.once("positions", lambda: self.starts + self.lengths)

    @property
    def write_places(self) -> tuple[Tensor, Tensor]:
        """The block and the offset of each row's new token. A row that has no block on this rank gets the scratch."""

        def compute() -> tuple[Tensor, Tensor]:
            blocks = self.blocks.gather(1, (self.lengths // self.block_tokens).unsqueeze(1)).squeeze(1)
            return blocks.masked_fill(blocks == NO_BLOCK, self.scratch_block), self.lengths % self.block_tokens

        return self.once("write_places", compute)

    def locate(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the block and the offset of `[batch, count]` of the rows' own tokens, and whether each exists here."""
        within = tokens.clamp(min=0)
        blocks = self.blocks.gather(1, within // self.block_tokens)
        exists = (tokens >= 0) & (tokens <= self.lengths.unsqueeze(1)) & (blocks != NO_BLOCK)
        return blocks.clamp(min=0), within % self.block_tokens, exists

    def positions_in(self, span: int, page: Page) -> Tensor:
        """Return the positions of the tokens of one of a span's pages."""
        key = ("positions", span, page.local_range, page.stride)
        return self.once(key, lambda: positions_tensor(page.runs, self.starts.device))


class Decoding(Protocol):
    """One layer's state while decoding, once `Memory.keep` has stored the new tokens'."""

    @property
    def tables(self) -> BatchTables: ...

    @property
    def compiles(self) -> bool:
        """Whether to use the CPU's compiled kernel. All pages are then on the device, and none is left out."""
        ...

    @property
    def pool(self) -> Tensors:
        """The blocks at the front of the pool, each tensor `[extent, heads, block_tokens, width]`."""
        ...

    def span_pages(
        self, window: int | None = None, queries: Callable[[int], Tensor] | None = None
    ) -> Iterable[tuple[int, Page]]:
        """Yield the prompts' pages, each after the index of its span in the tables.

        Those of a span that lie together on the device come as one page. With a `window`, those that no row can see
        are left out. Sparse sampling chooses among them by the scaled `queries` of a span's rows, if those are given.
        """
        ...


def gather_tokens(pool: Tensor, blocks: Tensor, offsets: Tensor) -> Tensor:
    """Return the `[batch, count]` tokens at these places in the pool, as `[batch, heads, count, width]`."""
    return pool[blocks, :, offsets].transpose(1, 2)
