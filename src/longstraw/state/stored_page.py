"""A page whose tensors and gradients are slabs in the tiers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from longstraw.state.pages import Tensors
from longstraw.state.partition import TokenPartition
from longstraw.state.tiers.base import DeviceSlab, RowIndex, Slab

_GradientSlabs = Callable[[], Sequence[Slab]]  # allocates them at its first call


@dataclass(frozen=True)
class StoredPage:
    """A `Page` in a tier. Nothing is fetched until `tensors` or `gather` asks for it."""

    local_range: range
    positions: range  # the positions of the page's tokens on all ranks
    partition: TokenPartition
    slabs: Sequence[Slab]
    load: Callable[[], Tensors]
    gradient_slabs: _GradientSlabs | None = None  # None where the gradient is dropped
    first_row: int = 0  # of the slabs

    @property
    def runs(self) -> list[range]:
        return self.partition.runs(self.positions.start, self.positions.stop)

    @property
    def stride(self) -> int:
        return self.partition.stride

    @cached_property
    def tensors(self) -> Tensors:
        return self.load()

    def gather(self, tokens: Tensor) -> Tensors:
        return read_by_head(self.slabs, tokens + self.first_row if self.first_row else tokens)

    def part(self, tokens: range) -> list["StoredPage"]:
        """Return the page's tokens at these positions as a list of one page, or of none. A part takes no gradient."""
        positions = range(max(tokens.start, self.positions.start), min(tokens.stop, self.positions.stop))
        if positions == self.positions:
            return [self]
        indices = self.partition.local_range(positions.start, positions.stop) if positions else range(0)
        if not indices:
            return []
        rows = slice(indices.start - self.local_range.start, indices.stop - self.local_range.start)

        def load() -> Tensors:
            return tuple(tensor[:, :, rows] for tensor in self.tensors)

        return [StoredPage(indices, positions, self.partition, self.slabs, load, first_row=rows.start)]

    def add_gradient(self, tokens: RowIndex, *gradients: Tensor) -> None:
        if self.gradient_slabs:
            add_rows(self.gradient_slabs, tokens, [by_token(gradient) for gradient in gradients])

    def device_gradients(self) -> Tensors:
        slabs = self.gradient_slabs() if self.gradient_slabs else ()
        return tuple(by_head(slab.tensor) for slab in slabs if isinstance(slab, DeviceSlab))


def add_rows(slabs: _GradientSlabs, rows: RowIndex, gradients: Sequence[Tensor]) -> None:
    for slab, gradient in zip(slabs(), gradients, strict=True):
        slab.add(rows, gradient)


def read_rows(slabs: Sequence[Slab], rows: RowIndex) -> Tensors:
    """Return the same rows of each slab. All reads are started before any is waited for."""
    fetches = [slab.read(rows) for slab in slabs]
    return tuple(fetch() for fetch in fetches)


def read_by_head(slabs: Sequence[Slab], tokens: RowIndex) -> Tensors:
    return tuple(by_head(rows) for rows in read_rows(slabs, tokens))


def by_token(tensor: Tensor) -> Tensor:
    """View `[1, heads, tokens, width]` as `[tokens, heads, width]`, in which a tier keeps a run of tokens together."""
    return tensor[0].transpose(0, 1)


def by_head(rows: Tensor) -> Tensor:
    """Undo `by_token`."""
    return rows.transpose(0, 1).unsqueeze(0)
