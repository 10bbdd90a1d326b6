"""A decoding step as one CUDA graph, which spares the launch of each of its thousands of small kernels."""

import warnings
from collections.abc import Callable
from weakref import WeakSet

import torch
from torch import Tensor, nn

from longstraw.engine.decode.memory import SlotStates
from longstraw.engine.decode.rows import Batch
from longstraw.kernels.probing import are_close
from longstraw.models.attach import AttachedModel
from longstraw.models.devices import is_out_of_memory

Drawn = tuple[Tensor, Tensor]  # each row's token beside its log-probability, and this rank's logits
Step = Callable[[], Drawn]

_TOLERANCE = 0.02  # between the logits of a replayed step and of a plain one. Kernels may sum in another order.
_UNRECORDABLE: WeakSet[nn.Module] = WeakSet()  # the models whose graph has failed once


def record_graph(step: Step, device: torch.device) -> Step:
    """Record `step` without running it. The result runs it, and returns the same tensors each time."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream()),  # after a failure, `graph` would not return to this stream
        torch.cuda.graph(graph, capture_error_mode="thread_local"),
    ):
        drawn = step()

    def replay() -> Drawn:
        graph.replay()
        return drawn

    return replay


def count_waits(step: Callable[[], object]) -> int:
    """Run `step`, and return how often the host waited for the device. Recording a wait would fail half way."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


class CapturedSteps:
    """Runs a decoder's steps as graphs, and records a new one whenever the batch's shape changes.

    The first graph is compared with a plain step. If it differs, or the model cannot be recorded, plain steps are used.
    """

    def __init__(self, states: SlotStates, model: AttachedModel) -> None:
        self._states = states
        self._lm = model.lm
        self._cp_group = model.cp_group
        self._device = model.device
        self._batch: Batch | None = None  # the one that the graph reads
        self._graph: Step | None = None
        self._is_checked = False

    @property
    def is_usable(self) -> bool:
        return self._lm not in _UNRECORDABLE

    def run(self, batch: Batch, step: Step) -> Drawn:
        if not self._is_checked:
            return self._run_both_ways(batch, step)
        if batch is not self._batch or self._graph is None:
            self._graph = None  # its memory is free for the next one
            self._graph = record_graph(step, self._device)
            self._batch = batch
        return self._graph()

    def _run_both_ways(self, batch: Batch, step: Step) -> Drawn:
        """Run a plain step, in which kernels are also chosen, and then the same step as a graph."""
        self._is_checked = True
        everything = slice(None)
        before = self._states.copy_of(everything, "cpu")
        _, wanted = step()
        self._states.load(everything, before)
        problem = self._on_any_rank("the model waits for the GPU inside a step" if count_waits(step) else None)
        self._states.load(everything, before)
        if not problem:
            try:
                self._graph = record_graph(step, self._device)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                problem = str(error.__context__ or error).partition("\n")[0] or "recording failed"
        problem = self._on_any_rank(problem)
        if self._graph and not problem:
            drawn = self._graph()
            problem = self._on_any_rank(None if are_close([drawn[1]], [wanted], _TOLERANCE) else "its logits differ")
            if not problem:
                self._batch = batch
                return drawn
            self._states.load(everything, before)

        warnings.warn(f"Sampling runs without CUDA graphs, and so is slower: {problem}", stacklevel=2)
        self._graph = None
        _UNRECORDABLE.add(self._lm)
        return step()

    def _on_any_rank(self, problem: str | None) -> str | None:
        return next(filter(None, self._cp_group.all_gather_json(problem)), None)
