"""A stand-in for a CUDA device, so that the code for a GPU runs where there is none. It is no GPU, and times nothing.

Its tensors are the CPU's, with a mark on their storage. It raises where CUDA would for a mix of devices, and counts
launches and the host's waits. Streams run in order, so it cannot show a race. Triton's kernels are interpreted.
"""

import sys
import warnings
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.gpu.answers import ANSWERS
from tests.kernels.interpreter import quick_device_calls
from tests.operators import FREE, WAITING

aten = torch.ops.aten
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
H100 = SimpleNamespace(
    name="stand-in",
    major=9,
    minor=0,
    total_memory=8 * 2**30,
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    shared_memory_per_block_optin=227 * 1024,
)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_ALSO_WAITING = (aten.bincount, aten.unique_dim)
_Generator = torch.Generator


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return not tensor.is_meta and hasattr(tensor.untyped_storage(), "is_on_gpu")


def _tensors(*nested):
    """This runs several times for each operator, and torch's own `tree_leaves` is slow."""
    found = []
    for value in nested:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors(*value)
        elif isinstance(value, dict):
            found += _tensors(*value.values())
    return found


def _as_device(value):
    return torch.device("cuda", value) if isinstance(value, int) else torch.device(value)


class StandIn:
    def __init__(self):
        self.launches = 0
        self.syncs = []  # the name of each operation for which the host waited
        self.allocated = self.peak = 0
        self.makes_on_gpu = False  # where the tensors belong that torch makes inside the present call
        self.graph = None  # the one that is being recorded
        self.sync_debug_mode = 0
        self.fraction = 1.0

    def mark(self, results):
        with torch._C.DisableTorchFunction():
            for tensor in _tensors(results):
                if not (tensor.is_meta or is_on_gpu(tensor)):
                    storage = tensor.untyped_storage()
                    storage.is_on_gpu = True
                    self._count_bytes(storage.nbytes())
                    weakref.finalize(storage, self._count_bytes, -storage.nbytes())
        return results

    def wait(self, name):
        if self.graph:
            raise RuntimeError(f"{name}: operation not permitted when stream is capturing")
        if self.sync_debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        self.syncs.append(name)

    def _count_bytes(self, count):
        self.allocated += count
        self.peak = max(self.peak, self.allocated)


class _Functions(TorchFunctionMode):
    """Answers questions about a tensor's device, and turns each mention of the GPU into the CPU and a mark."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, _types, given=(), named=None):
        named, name = dict(named or {}), getattr(function, "__name__", "")
        if name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            asked = getattr(function.__self__, "__name__", None)
            return answers[asked] if asked in answers and is_on_gpu(given[0]) else function(*given)
        if name in ("to", "cuda", "cpu"):
            return self._moved(name, *given, **named)
        if name == "pin_memory":
            return given[0]
        if name in ("tolist", "numpy") and is_on_gpu(given[0]):
            if name == "numpy":
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            self.gpu.wait(name)
        named.pop("pin_memory", None)
        on_gpu = any(map(is_on_gpu, _tensors(given, named)))
        is_placed = named.get("device") is not None and not isinstance(function, OpOverload)  # which C++ calls
        if is_placed:
            on_gpu = _as_device(named["device"]).type == "cuda"
            named["device"] = CPU if on_gpu else named["device"]
            if getattr(named.get("generator"), "device", None) not in (None, GPU if on_gpu else CPU):
                raise RuntimeError("Expected a generator on the same device as the tensor")
        if name in ("tensor", "as_tensor", "new_tensor") and on_gpu and not _tensors(given[-1]):
            self.gpu.wait(name)  # for a copy from memory that is not pinned
        before, self.gpu.makes_on_gpu = self.gpu.makes_on_gpu, on_gpu  # `patch` would take longer than the call
        try:
            result = function(*given, **named)
        finally:
            self.gpu.makes_on_gpu = before
        if name == "as_tensor" and is_placed:
            return (
                self._moved("to", result, GPU if on_gpu else CPU) if result is given[0] else self._put(result, on_gpu)
            )
        return self._put(result, on_gpu) if is_placed or name == "new_tensor" else result

    def _put(self, result, on_gpu):
        if on_gpu:
            return self.gpu.mark(result)
        for tensor in filter(is_on_gpu, _tensors(result)):
            del tensor.untyped_storage().is_on_gpu
        return result

    def _moved(self, name, tensor, *given, copy=False, **named):
        if name != "to":
            given = (name,)
        if given and isinstance(given[0], Tensor):
            given = (GPU if is_on_gpu(given[0]) else given[0].device, given[0].dtype, *given[1:])
        if named.get("device") is None:
            named.pop("device", None)
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*given, **named)
        options = {"dtype": dtype or tensor.dtype, "memory_format": memory_format or torch.preserve_format}
        if device is not None and device.type == "meta":
            return tensor.to(device, **options)
        if device is None or (device.type == "cuda") == is_on_gpu(tensor):
            return tensor.to(**options, copy=copy)
        if not non_blocking:
            self.gpu.wait("a copy between the devices")
        return _Transfer.apply(tensor.to(**options), self)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, functions):
        ctx.functions = functions
        return functions._put(tensor.clone(), not is_on_gpu(tensor))

    @staticmethod
    def backward(ctx, gradient):
        return ctx.functions._put(gradient.clone(), not is_on_gpu(gradient)), None


class _Operators(TorchDispatchMode):
    """Checks the devices of each operator's inputs, counts it, and marks its results."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, op, _types, given=(), named=None):
        with torch._C.DisableTorchFunction():
            return self._run(op, given, named or {})

    def _run(self, op, given, named):
        gpu, packet, inputs = self.gpu, op.overloadpacket, _tensors(given, named)
        if not any(map(is_on_gpu, inputs)) and (inputs or not gpu.makes_on_gpu):
            return op(*given, **named)
        on_host = [tensor for tensor in inputs if tensor.ndim and not (is_on_gpu(tensor) or tensor.is_meta)]
        if packet is aten.copy_ and is_on_gpu(given[0]) != is_on_gpu(given[1]):
            if not (given[2:] and given[2]) and given[1].ndim + is_on_gpu(given[1]):
                gpu.wait("a copy between the devices")
            return op(*given, **named)
        if packet in _INDEXING:
            if not is_on_gpu(given[0]) or (given[2:] and any(tensor is given[2] for tensor in on_host)):
                raise RuntimeError(f"{op}: indices and values should be on the same device as the indexed tensor")
            has_mask = any(index is not None and index.dtype == torch.bool for index in given[1])
            if on_host or (has_mask and not (given[2:] and given[2].numel() == 1)):
                gpu.wait(str(op))
        elif on_host:
            raise RuntimeError(f"{op}: Expected all tensors to be on the same device, but found cuda:0 and cpu")
        if packet in WAITING or packet in _ALSO_WAITING or (op is aten.repeat_interleave.Tensor and not named):
            gpu.wait(str(op))
        if op.is_view:
            return op(*given, **named)
        run = partial(ANSWERS.get(packet, op), *given, **named)
        if packet in FREE:
            return gpu.mark(run())
        gpu.launches += 1
        return gpu.mark(gpu.graph.record(run, given[0] if op._schema.is_mutable else None) if gpu.graph else run())


class _Graph:
    """As a CUDA graph does, it changes nothing while it is recorded, and later repeats the work on the same memory."""

    def __init__(self, gpu):
        self.gpu, self.calls, self.overwritten = gpu, [], []

    def record(self, run, target=None):
        self.overwritten += [(tensor, tensor.clone()) for tensor in _tensors(target)]
        self.calls.append((run, run()))
        return self.calls[-1][1]

    @contextmanager
    def recording(self, **_options):
        try:
            with patch.object(self.gpu, "graph", self):
                yield
        finally:
            with _as_the_cpu():
                for tensor, before in reversed(self.overwritten):
                    tensor.copy_(before)

    def replay(self):
        self.gpu.launches += 1
        with _as_the_cpu():
            for run, result in self.calls:
                for old, new in zip(_tensors(result), _tensors(run()), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def _as_the_cpu():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


class _AnyGenerator(_Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = GPU if torch.device(device).type == "cuda" else CPU

    device = property(lambda self: self._device)


def _cuda_functions(gpu):
    """Return what stands in for each function of `torch.cuda` that is called."""

    def nothing(*_given, **_named):
        return None

    event = SimpleNamespace(synchronize=partial(gpu.wait, "an event"))
    stream = SimpleNamespace(
        synchronize=partial(gpu.wait, "a stream"), wait_stream=nothing, wait_event=nothing, record_event=lambda: event
    )
    return {
        # A library would remember the answer, or load its own kernels for CUDA.
        "is_available": lambda: sys._getframe(1).f_globals["__name__"].startswith("longstraw"),
        "is_bf16_supported": lambda *_given, **_named: True,
        "is_current_stream_capturing": lambda: gpu.graph is not None,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device": lambda *_: nullcontext(),
        "get_device_name": lambda *_: H100.name,
        "get_device_capability": lambda *_given, **_named: (H100.major, H100.minor),
        "get_device_properties": lambda *_: H100,
        "synchronize": lambda *_: gpu.wait("synchronize"),
        "Stream": lambda *_: stream,
        "current_stream": lambda *_: stream,
        "stream": lambda *_: nullcontext(),
        "CUDAGraph": lambda: _Graph(gpu),
        "graph": _Graph.recording,
        "memory_allocated": lambda *_: gpu.allocated,
        "memory_reserved": lambda *_: gpu.allocated,
        "max_memory_allocated": lambda *_: gpu.peak,
        "reset_peak_memory_stats": lambda *_: setattr(gpu, "peak", gpu.allocated),
        "mem_get_info": lambda *_: (H100.total_memory - gpu.allocated, H100.total_memory),
        "get_per_process_memory_fraction": lambda *_: gpu.fraction,
        "set_per_process_memory_fraction": lambda fraction, *_: setattr(gpu, "fraction", fraction),
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": partial(setattr, gpu, "sync_debug_mode"),
        "get_rng_state": lambda *_: torch.get_rng_state(),
        **dict.fromkeys(["empty_cache", "set_rng_state", "manual_seed_all", "set_device"], nothing),
    }


def _interpreting(gpu):
    """Have each launch of a Triton kernel checked, counted and recorded as an operator is."""
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def launch(kernel, *given, **named):
        if not all(map(is_on_gpu, _tensors(given, named))):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        gpu.launches += 1
        run = partial(interpret, kernel, *given, **named)
        with _as_the_cpu():
            return gpu.graph.record(run) if gpu.graph else run()

    return patch.object(InterpretedFunction, "run", launch)


@contextmanager
def standing_in():
    """Make it seem that there is one GPU, and yield its `StandIn`."""
    gpu = StandIn()
    functions, run_backward = _Functions(gpu), torch.autograd._engine_run_backward

    def backward(roots, *given, **named):  # torch has left the mode, to call the function that begins the pass
        with functions, patch.object(gpu, "makes_on_gpu", any(map(is_on_gpu, _tensors(roots)))):
            return run_backward(roots, *given, **named)

    with ExitStack() as undo:
        undo.enter_context(patch.multiple(torch.cuda, **_cuda_functions(gpu)))
        undo.enter_context(patch("longstraw.state.gauges.empty_pinned_cache"))
        undo.enter_context(patch.object(Tensor, "record_stream", lambda *_: None))
        undo.enter_context(patch.object(torch, "Generator", _AnyGenerator))
        undo.enter_context(patch.object(torch.autograd, "_engine_run_backward", backward))
        undo.enter_context(patch.dict("os.environ", HF_DEACTIVATE_ASYNC_LOAD="1"))  # other threads have no modes
        if find_spec("triton"):
            undo.enter_context(quick_device_calls())
            undo.enter_context(_interpreting(gpu))
        undo.enter_context(functions)
        undo.enter_context(_Operators(gpu))
        yield gpu
