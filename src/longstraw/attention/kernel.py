"""The interface of an attention kernel, and the handling of grouped-query heads that kernels share."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from longstraw.state.pages import accumulation_dtype

Gradients = tuple[Tensor, Tensor, Tensor]  # the gradients of the query, key and value


@dataclass(frozen=True)
class Scoring:
    """How a layer turns the products of queries and keys into scores."""

    scale: float
    window: int | None = None  # how many keys a query sees, its own among them
    softcap: float | None = None  # a score s becomes softcap * tanh(s / softcap)

    def oldest_key(self, query: int) -> int:
        """Return the position of the first key that the query at this position sees."""
        return max(0, query - self.window + 1) if self.window else 0


class Kernel(Protocol):
    """A kernel computes attention over one set of keys, and also returns the log-sum-exp (LSE) of its scores.

    Tensors are `[batch, heads, tokens, width]`, and the LSE is `[batch, heads, queries]`. Keys and values
    may have fewer heads than queries. `causal` is only asked for with as many queries as keys.
    """

    name: str

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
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
