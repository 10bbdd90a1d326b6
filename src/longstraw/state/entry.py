"""One stored page or boundary, with its gradient and with what a snapshot has of both."""

from collections.abc import Sequence

from torch import Tensor

from longstraw.snapshots.record import Location, Part
from longstraw.state.tiers.base import Slab
from longstraw.state.tiers.storage import Tiers


class Entry:
    """The tensors of one page or boundary, and their gradient once there is one."""

    def __init__(self, tiers: Tiers, slabs: Sequence[Slab], rows: int, like: Sequence[Tensor]) -> None:
        """Each of `slabs` has `rows` rows like those of one of `like`."""
        self._tiers = tiers
        self.slabs = slabs
        self.shapes_and_dtypes = [((rows, *tensor.shape[1:]), tensor.dtype) for tensor in like]
        self.bytes = sum(rows * tensor[0].nbytes for tensor in like)
        self.gradients: list[Slab] = []
        self._written = slice(0, 0)
        self._part: Part | None = None
        # The gradient as a snapshot has it, until it changes. With no `gradients`, it has yet to be loaded.
        self.saved_gradient: Part | None = None

    @property
    def has_gradient(self) -> bool:
        return bool(self.gradients or self.saved_gradient)

    def write(self, first_row: int, tensors: Sequence[Tensor], saved_at: Location | None = None) -> None:
        """Store rows after those that it has. `saved_at` is where a snapshot has all of them."""
        self._written = slice(0, first_row + len(tensors[0]))
        for slab, tensor in zip(self.slabs, tensors, strict=True):
            slab.write(slice(first_row, self._written.stop), tensor)
        self._part = self._tiers.part_of(self.slabs, self._written, saved_at) if saved_at else None

    def part(self) -> Part:
        self._part = self._part or self._tiers.part_of(self.slabs, self._written)
        return self._part

    def gradient_part(self, group: str) -> Part:
        self.saved_gradient = self.saved_gradient or self._tiers.part_of(self.gradients, slice(None), group=group)
        return self.saved_gradient

    def before_gradient_changes(self) -> None:
        """Let a snapshot that is being written copy the gradient first, so that it is not torn."""
        if self.saved_gradient:
            self.saved_gradient.wait()
            self.saved_gradient = None

    def free_gradient(self) -> None:
        self.gradients = []
        self.saved_gradient = None
