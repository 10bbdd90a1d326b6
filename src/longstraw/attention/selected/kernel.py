"""The interface of a kernel of sparse attention."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from longstraw.attention.kernel import Attended
from longstraw.state.pages import Page

NO_KEY = -1  # pads a selection


class SparseBackward(NamedTuple):
    """The queries' side of a backward pass. Each tensor is contiguous, and begins with `[batch, tokens, heads]`."""

    grad: Tensor
    q: Tensor
    expected: Tensor  # grad . out, which is the mean gradient of a query's weights
    lse: Tensor
    keys_need_gradient: bool


class SparseKernel(Protocol):
    """A sparse kernel attends over the latents at the local indices `selection`, which is `[batch, tokens, count]`.

    Queries are `[batch, tokens, heads, width]`. The last of `pages` has a row for each batch row, and may be empty.
    """

    def attend(self, q: Tensor, selection: Tensor, pages: Sequence[Page], value_width: int, scale: float) -> Attended:
        """Return the output and the LSE, which is -inf for a query that has no key here."""
        ...

    def backward(self, queries: SparseBackward, selection: Tensor, pages: Sequence[Page], scale: float) -> Tensor:
        """Return the gradient of the queries, and add that of the latents to their pages."""
        ...
