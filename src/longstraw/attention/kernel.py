"""The interfaces of attention kernels, and the handling of grouped-query heads that kernels share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from longstraw.state.pages import Page, accumulating, accumulation_dtype

Gradients = tuple[Tensor, Tensor, Tensor]  # the gradients of the query, key and value
Attended = tuple[Tensor, Tensor]  # an output, and the log-sum-exp (LSE) of its scores


@dataclass(frozen=True)
class Scoring:
    """How a layer turns the products of queries and keys into scores."""

    scale: float
    window: int | None = None  # how many keys a query sees, its own among them
    softcap: float | None = None  # a score s becomes softcap * tanh(s / softcap)
    is_chunked: bool = False  # the window does not slide: it begins at each multiple of its size
    stride: int = 1  # only the last token of each block of so many has a key

    @property
    def visibility(self) -> tuple[int | None, bool, int]:
        """All that decides which keys a query sees."""
        return self.window, self.is_chunked, self.stride

    def oldest_key(self, query: int) -> int:
        """Return the position of the first key that the query at this position sees."""
        if not self.window:
            return 0
        return query - query % self.window if self.is_chunked else max(0, query - self.window + 1)


@dataclass(frozen=True)
class KeyRun:
    """A page's tokens at consecutive positions. They lie among the queries' positions, or before all of them."""

    page: Page
    tokens: slice
    positions: range

    @property
    def keys_and_values(self) -> tuple[Tensor, Tensor]:
        return self.page.tensors[0][:, :, self.tokens], self.page.tensors[-1][:, :, self.tokens]

    def part(self, tokens: slice) -> "KeyRun":
        """Return a part of the run, whose `tokens` count from the run's first."""
        positions = self.positions[tokens]
        first = self.tokens.start + positions.start - self.positions.start
        return KeyRun(self.page, slice(first, first + len(positions)), positions)

    def add_gradient(self, dk: Tensor, dv: Tensor) -> None:
        if len(self.page.tensors) == 1:  # one tensor is both keys and values
            self.page.add_gradient(self.tokens, dk.to(accumulation_dtype(dk.dtype)) + dv)
        else:
            self.page.add_gradient(self.tokens, dk, dv)

    @contextmanager
    def gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the tensors to which a kernel adds the gradients of the keys and of the values."""
        with accumulating(self.page, self.tokens) as totals:
            yield totals[0], totals[-1]


class Backward(NamedTuple):
    """The queries' side of a backward pass. Each tensor has the tokens as its third axis."""

    grad: Tensor
    q: Tensor
    out: Tensor  # over all keys, as is `lse`
    lse: Tensor
    dq: Tensor  # the sum so far, in fp32 or wider
    positions: range
    keys_need_gradient: bool

    def at(self, rows: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return views of `grad`, `q`, `out` and `lse` for some of the queries."""
        return self.grad[:, :, rows], self.q[:, :, rows], self.out[:, :, rows], self.lse[:, :, rows]


class PageKernel(Protocol):
    """A page kernel takes one run of keys after another into a chunk's causal attention.

    Tensors are `[batch, heads, tokens, width]`, and the LSE is `[batch, heads, queries]`. Keys and values may have
    fewer heads than queries, and one batch row for all.
    """

    def attend(self, q: Tensor, positions: range, run: KeyRun, scoring: Scoring, so_far: Attended | None) -> Attended:
        """Return the attention over `run` and over the keys `so_far`, whose tensors it may overwrite."""
        ...

    def add_gradients(self, queries: Backward, run: KeyRun, scoring: Scoring) -> None:
        """Add the run's contribution to `queries.dq`, and its own gradient to its page."""
        ...


class Kernel(Protocol):
    """A kernel computes attention with no mask or a causal one, as libraries do. `ByRegions` makes it a page kernel.

    `causal` is only asked for with as many queries as keys.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Attended:
        """Return the output and the LSE."""
        ...

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Gradients:
        """Return these keys' contribution to the gradient. `out` and `lse` may cover more keys than `k` holds."""
        ...


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    """Return keys or values with one head for each of `heads` query heads, as transformers' `repeat_kv` does."""
    if tensor.size(1) == heads:
        return tensor
    return tensor.repeat_interleave(heads // tensor.size(1), dim=1)


def sum_heads(gradient: Tensor, heads: int) -> Tensor:
    """Sum the gradient of what `repeat_heads` returned back to `heads` key heads."""
    if gradient.size(1) == heads:
        return gradient
    return gradient.unflatten(1, (heads, -1)).sum(2, dtype=accumulation_dtype(gradient.dtype))
