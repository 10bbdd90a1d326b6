"""The two kinds of `Memory` that the engine hands to layers: for a run of new tokens, and for decoding."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from longstraw.plan.tiles import DECODE_GROWTH
from longstraw.state.pages import Boundary, Page, Tensors, accumulation_dtype


class History(Protocol):
    """A span, as the tokens in it or after it see it."""

    stop: int

    def pages(self, layer: int, since: int, before: int) -> Iterable[Page]: ...

    def boundary(self, layer: int, position: int) -> Boundary | None: ...


@dataclass(frozen=True)
class LayerState:
    layer: int
    tensors: Tensors
    paged: bool  # or else it is carried


class SpanMemory:
    """For tokens from `start` on: a chunk of the span, whose state goes to `record`, or responses after it."""

    def __init__(
        self, span: History, layer: int, start: int, record: Callable[[LayerState], None] = lambda state: None
    ) -> None:
        self._span, self._layer, self.start, self._record = span, layer, start, record

    def keep(self, *tensors: Tensor) -> Tensors:
        self._record(LayerState(self._layer, tensors, paged=True))
        return tensors

    def pages(self, since: int = 0) -> Iterable[Page]:
        return self._span.pages(self._layer, since, self.start)

    def recall(self, *sources: Tensor) -> Tensors | None:
        boundary = self._span.boundary(self._layer, min(self.start, self._span.stop))
        if boundary is None:
            return None
        return _Fork.apply(boundary, *sources)

    def carry(self, *tensors: Tensor) -> None:
        self._record(LayerState(self._layer, tensors, paged=False))


class DecodeMemory(SpanMemory):
    """For one token a row after another, with no gradient. It holds the state of the rows' own tokens."""

    _own: Tensors = ()  # kept: each [rows, heads, capacity, width]; carried: each [rows, ...]

    def keep(self, *tensors: Tensor) -> Tensors:
        length = self.start - self._span.stop
        if length % DECODE_GROWTH == 0:
            full = self._own or [tensor[:, :, :0] for tensor in tensors]
            self._own = tuple(pad(held, (0, 0, 0, DECODE_GROWTH)) for held in full)
        own = tuple(held[:, :, : length + 1] for held in self._own)
        for held, tensor in zip(own, tensors, strict=True):
            held[:, :, -1:] = tensor
        return own

    def recall(self, *sources: Tensor) -> Tensors | None:
        return self._own or super().recall(*sources)

    def carry(self, *tensors: Tensor) -> None:
        self._own = tensors

    def keep_rows(self, rows: Tensor) -> None:
        self._own = tuple(held.index_select(0, rows) for held in self._own)


class _Fork(torch.autograd.Function):
    """A boundary's state for each row. The rows' gradients are added to the boundary's.

    `sources` only tie this node into the graph: a boundary depends on the weights that they depend on.
    """

    @staticmethod
    def forward(ctx: Any, boundary: Boundary, *sources: Tensor) -> Tensors:
        forks = tuple(tensor.expand(sources[0].size(0), *tensor.shape[1:]) for tensor in boundary.tensors)
        ctx.add_gradient, ctx.sources = boundary.add_gradient, len(sources)
        if boundary.add_gradient is None:
            ctx.mark_non_differentiable(*forks)
        return forks

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        ctx.add_gradient([rows.sum(0, keepdim=True, dtype=accumulation_dtype(rows.dtype)) for rows in gradients])
        return (None,) * (1 + ctx.sources)
