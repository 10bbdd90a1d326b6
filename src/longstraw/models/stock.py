"""Running the stock model as the reference that the engine is compared with."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from longstraw.models.layers.delta_net import GatedDeltaNet
from longstraw.models.layers.indexer import Indexer
from longstraw.models.patching import repeatable, replaced

_NARROW = (torch.bfloat16, torch.float16)
# On a GPU transformers hands these to other packages, whose kernels do not compute in full fp32.
_HANDED_TO_KERNELS = {"torch_chunk_gated_delta_rule", "causal_conv1d_fn"}


@contextmanager
def as_reference(lm: nn.Module) -> Iterator[None]:
    """With eager attention, the only one that has soft-caps and sinks, and the engine's rule for tied keys."""
    modules = list(lm.modules())
    with repeatable(modules, "eager"), ExitStack() as undo:
        for indexer in filter(Indexer.matches, modules):
            undo.enter_context(replaced(vars(indexer), "forward", partial(_with_earliest_ties, indexer.forward)))
        for family in {sys.modules[type(module).__module__] for module in modules if GatedDeltaNet.matches(module)}:
            for name in _HANDED_TO_KERNELS & vars(family).keys():
                undo.enter_context(replaced(vars(family), name, _in_torch(vars(family)[name])))
        yield


@contextmanager
def selecting_at_most(lm: nn.Module, keys: int) -> Iterator[int | None]:
    """Lower `index_topk`, or a short prompt would select every key. Yields it if it was lowered."""
    indexers = [module for module in lm.modules() if Indexer.matches(module) and vars(module)["index_topk"] > keys]
    with ExitStack() as undo:
        for indexer in indexers:
            undo.enter_context(replaced(vars(indexer), "index_topk", keys))
        yield keys if indexers else None


@contextmanager
def in_float32(lm: nn.Module) -> Iterator[None]:
    """Compute in full fp32, with no second copy of the frozen weights: each is widened by the op that uses it."""
    narrow = [p for p in lm.parameters() if p.dtype in _NARROW]
    # PEFT insists that adapted experts keep their type, and bitsandbytes would widen a bias for good.
    adapted_experts = {id(module.get_param()) for module in lm.modules() if isinstance(module, ParamWrapper)}
    copied = [p for p in narrow if p.requires_grad or p.ndim < 2 or id(p) in adapted_experts]
    backends: Any = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    with ExitStack() as undo:
        for backend in backends:  # either may be set to TF32
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        for parameter in copied:
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = parameter.data.float()
        if narrow:
            undo.enter_context(_Widened())
        yield


class _Widened(TorchDispatchMode):
    """Works below autograd, which therefore saves the 16-bit weights and not their copies."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not op.is_view:
            args, kwargs = tree_map(_widen, (args, kwargs))
        return op(*args, **kwargs or {})


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


def _in_torch(function: Any) -> Any:
    """The function as it is written, without the wrappers that choose a kernel for it."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(function.forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def _with_earliest_ties(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with _StableTopK():
        return forward(*args, **kwargs)


class _StableTopK(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return (_stable_topk if function in (torch.topk, Tensor.topk) else function)(*args, **kwargs or {})


def _stable_topk(scores: Tensor, k: int, dim: int = -1, **_order: Any) -> Any:
    values, indices = scores.sort(dim=dim, descending=True, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))
