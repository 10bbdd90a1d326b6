"""Decoding steps as CUDA graphs, which spare the launch of each small kernel.

Only the layers that keep state see a shape that changes from step to step. So a step is recorded as one graph for each
stretch between two of their calls, and those calls are made anew each time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from longstraw.models.attach import AttachedModel, Memories
from longstraw.models.layers.masks import never_packed


class CudaGraphs:
    """The graphs of one step. They share a pool of memory, which is safe while they replay in order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def stream(self) -> Iterator[None]:
        """Run on a side stream, as the default one cannot be captured."""
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def end(self) -> Callable[[], None]:
        self._graph.capture_end()
        return self._graph.replay


class CapturedSteps:
    """A decoding step as graphs. They keep the rows that they were recorded with, and finished rows are padding."""

    def __init__(self, model: AttachedModel, memories: Memories, rows: int) -> None:
        self._model = model
        self._memories = memories
        self._graphs = CudaGraphs(model.device)
        self._ids = torch.zeros(rows, 1, dtype=torch.long, device=model.device)
        self._starts = torch.zeros_like(self._ids)
        self.rows = rows
        self._live = rows  # the first so many rows are still decoding
        self._actions: list[Callable[[], object]] = []
        self._logits: Tensor | None = None

    def __call__(self, ids: Tensor, starts: Tensor) -> Tensor:
        """Return the logits, which the next call overwrites."""
        self._live = len(ids)
        with self._graphs.stream():
            self._ids[: self._live] = ids
            self._starts[: self._live] = starts
            if self._actions:
                with self._model.remembering(self._memories):
                    for action in self._actions:
                        action()
            elif self._logits is None:  # libraries set themselves up at a first call, which cannot be recorded
                self._logits = self._model.next_logits(ids, starts, self._memories)
            else:
                self._record()
        assert self._logits is not None
        return self._logits[: self._live]

    def _record(self) -> None:
        self._graphs.begin()
        try:
            with self._model.wrapping_layers(self._between_graphs), never_packed():
                self._logits = self._model.next_logits(self._ids, self._starts, self._memories)
        except BaseException:
            with suppress(RuntimeError):  # it is not capturing, or the failure has spoiled the capture
                self._graphs.end()
            raise
        self._end_graph()

    def _end_graph(self) -> None:
        self._actions.append(self._graphs.end())
        self._actions[-1]()  # recording computes nothing

    def _between_graphs(self, layer: Callable[..., Tensor], *given: Any, **named: Any) -> Tensor:
        """End the graph before a stateful layer, run the layer on the live rows, and begin the next graph."""

        def call() -> Tensor:
            return layer(*map(self._live_rows, given), **{name: self._live_rows(one) for name, one in named.items()})

        self._end_graph()
        result = call()
        padded = result.new_zeros(self.rows, *result.shape[1:])
        padded[: self._live] = result
        self._actions.append(lambda: padded[: self._live].copy_(call()))
        self._graphs.begin()
        return padded

    def _live_rows(self, argument: Any) -> Any:
        has_rows = isinstance(argument, Tensor) and argument.ndim >= 3 and argument.numel()
        return argument[: self._live] if has_rows else argument

    def close(self) -> None:
        self._actions.clear()  # they refer to this object
