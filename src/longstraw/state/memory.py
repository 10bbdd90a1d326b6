"""All that a layer knows of the engine: its memory of the tokens before the new ones."""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor

from longstraw.state.pages import Page, Tensors


class Memory(Protocol):
    """Serves one call of one layer, the same way in every phase.

    A layer with state for each token uses `keep` and `pages`. A layer with state of a fixed size uses `recall`
    and `carry`. Either of `keep` and `carry` may end the forward pass by raising, once no more state is needed.
    """

    @property
    def start(self) -> int:
        """The position of the first new token."""
        ...

    def keep(self, *tensors: Tensor) -> Tensors:
        """Take the new tokens' state, each `[batch, heads, tokens, width]`.

        Returns that of all tokens that are in no page, the new ones last. Only in decoding are there others.
        """
        ...

    def pages(self, since: int = 0) -> Iterable[Page]:
        """The state of the earlier tokens, which all rows share, leaving out pages that end before `since`."""
        ...

    def recall(self, *sources: Tensor) -> Tensors | None:
        """The state that the earlier tokens left, each `[batch, ...]`, or None before the first token.

        `sources` are what the next state is computed from. If any has a gradient, so has the recalled state.
        """
        ...

    def carry(self, *tensors: Tensor) -> None:
        """Take the state that the new tokens leave."""
        ...
