"""The `Memory` through which a layer stores the state of new tokens, and sees that of earlier ones."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import hardshrink

from longstraw.parallel.context_parallel import SequenceShard
from longstraw.state.memory import Past
from longstraw.state.pages import Boundary, Page, Tensors, accumulation_dtype

# A state's gradient decays from chunk to chunk. This far down it is taken as zero, since its products would be
# subnormal numbers, on which a CPU is many times slower.
_UNDERFLOW = 1e-30


class History(Protocol):
    """The part of a span that the tokens in it, or after it, can see."""

    stop: int
    rope_length: int

    def pages(self, layer: int, since: int, before: int) -> Iterable[Page]: ...

    def boundary(self, layer: int, position: int) -> Boundary | None: ...


@dataclass(frozen=True)
class LayerState:
    """The state that one layer produced for one chunk."""

    layer: int
    tensors: Tensors
    paged: bool  # it has an entry for each token, or else it is a recurrent state
    stride: int = 1  # the tokens that each entry stands for


class KeptResults(Protocol):
    """Where one chunk's costly results wait between its read and its sweep."""

    def __call__(self, layer: int, compute: Callable[[], Tensors]) -> Tensors: ...


class SpanMemory:
    """One layer's memory for tokens from `start` on: a chunk, whose state goes to `record`, or responses.

    A layer that is recomputed in the backward pass gets the same memory again. It then records and attends no more.
    """

    decoding = None

    def __init__(
        self,
        span: History,
        layer: int,
        start: int,
        shard: SequenceShard,
        record: Callable[[LayerState], None] | None = None,
        kept_results: KeptResults | None = None,
    ) -> None:
        self._span = span
        self._layer = layer
        self.start = start
        self.share = shard
        self._unused_record = record
        self._kept_results = kept_results
        self._result: Tensors | None = None

    def keep(self, *tensors: Tensor, stride: int = 1) -> Tensors:
        if stride == 1:
            tensors = tuple(self.share.trim(tensor, 2) for tensor in tensors)
        self._record(LayerState(self._layer, tensors, paged=True, stride=stride))
        return tensors

    def reuse(self, compute: Callable[[], Tensors]) -> Tensors:
        if self._result is None:
            self._result = self._kept_results(self._layer, compute) if self._kept_results else compute()
        return tuple(tensor.detach() for tensor in self._result)  # autograd ties what a layer returns to its graph

    def pages(self, since: int = 0) -> Iterable[Page]:
        return self._span.pages(self._layer, since, self.start)

    def branches(self) -> Sequence[tuple[slice, Past]]:
        return [(slice(None), self)]

    def shared_pages(self, q: Tensor, scale: float) -> Iterable[tuple[slice, Page]]:
        return ((slice(0, q.size(0)), page) for page in self.pages())

    def recall(self, *sources: Tensor) -> Tensors | None:
        boundary = self._span.boundary(self._layer, min(self.start, self._span.stop))
        if boundary is None:
            return None
        return _Fork.apply(boundary, *sources)

    def carry(self, *tensors: Tensor) -> None:
        self._record(LayerState(self._layer, tensors, paged=False))

    def _record(self, state: LayerState) -> None:
        record, self._unused_record = self._unused_record, None
        if record:
            record(state)


class _Fork(torch.autograd.Function):
    """Gives each row a boundary's state. The rows' gradients are added to the boundary's.

    `sources` only tie this node into the graph: a boundary depends on the weights that they depend on.
    """

    @staticmethod
    def forward(ctx: Any, boundary: Boundary, *sources: Tensor) -> Tensors:
        forks = tuple(tensor.expand(sources[0].size(0), *tensor.shape[1:]) for tensor in boundary.tensors)
        ctx.add_gradient = boundary.add_gradient
        ctx.sources = len(sources)
        if boundary.add_gradient is None:
            ctx.mark_non_differentiable(*forks)
        return forks

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        totals = [rows.sum(0, keepdim=True, dtype=accumulation_dtype(rows.dtype)) for rows in gradients]
        ctx.add_gradient([hardshrink(total, _UNDERFLOW) if total.is_cpu else total for total in totals])
        return (None,) * (1 + ctx.sources)
