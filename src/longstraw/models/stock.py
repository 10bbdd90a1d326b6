"""Running the stock model as the reference that the engine is compared with."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from longstraw.compat.dispatch import converting_operands
from longstraw.compat.modules import attention_implementation_name
from longstraw.models.code import attention_function, family_namespaces, is_custom
from longstraw.models.layers.convolution import STOCK_CONVOLUTION
from longstraw.models.layers.find import kind_of
from longstraw.models.patching import repeatable, replaced, without_tf32
from longstraw.models.rope_by_length import LengthDependentRope

_16_BIT_TYPES = (torch.bfloat16, torch.float16)
# On a GPU transformers hands these to other packages, whose kernels do not compute in full fp32.
_HANDED_TO_KERNELS = {
    "torch_chunk_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "mamba2_chunk_scan",
    STOCK_CONVOLUTION,
}


@contextmanager
def as_reference(lm: Any) -> Iterator[None]:
    """Run the stock model deterministically, in plain torch, and with the engine's rule for tied keys."""
    modules = list(lm.modules())
    with repeatable(modules, _reference_attention(lm)), LengthDependentRope(modules).as_new(), ExitStack() as undo:
        for module in modules:
            kind = kind_of(module)
            if kind and kind.selects_keys:
                undo.enter_context(replaced(vars(module), "forward", partial(_with_earliest_ties, module.forward)))
            if not (kind and kind.has_convolution):
                continue
            for namespace in family_namespaces(module):
                for name in _HANDED_TO_KERNELS & namespace.keys():
                    undo.enter_context(replaced(namespace, name, _without_kernel(namespace[name])))
        yield


def _reference_attention(lm: Any) -> str:
    """Return "eager", the only stock attention that has soft-caps and sinks, unless the model uses a custom one."""
    function = attention_function(lm)
    if function is not None and is_custom(function):
        return str(attention_implementation_name(lm.config.get_text_config()))
    return "eager"


@contextmanager
def selecting_at_most(lm: nn.Module, keys: int) -> Iterator[int | None]:
    """Have each indexer select only about so many tokens, since a short prompt would otherwise select all.

    Yields `keys` if any selected more, or else None.
    """
    lowered = None
    with ExitStack() as undo:
        for module in lm.modules():
            kind = kind_of(module)
            settings = kind.selecting_at_most(module, keys) if kind else {}
            for name, value in settings.items():
                if vars(module)[name] > value:
                    undo.enter_context(replaced(vars(module), name, value))
                    lowered = keys
        yield lowered


@contextmanager
def in_float32(lm: nn.Module) -> Iterator[None]:
    """Compute in full fp32, with no second copy of the frozen weights: each is widened by the op that uses it."""
    narrow = [weight for weight in lm.parameters() if weight.dtype in _16_BIT_TYPES]
    adapted_experts = {id(module.get_param()) for module in lm.modules() if isinstance(module, ParamWrapper)}
    with without_tf32(), ExitStack() as undo:
        for weight in narrow:
            # PEFT insists that adapted experts keep their type, and bitsandbytes would widen a bias for good.
            if weight.requires_grad or weight.ndim < 2 or id(weight) in adapted_experts:
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.float()
        if narrow:
            undo.enter_context(converting_operands(_widen))
        yield


def _widen(value: Any) -> Any:
    """Return the fp32 form of a 16-bit tensor or type, and any other value as it is."""
    if isinstance(value, Tensor) and value.dtype in _16_BIT_TYPES:
        return value.float()
    if isinstance(value, torch.dtype) and value in _16_BIT_TYPES:
        return torch.float32
    return value


def _without_kernel(function: Any) -> Any:
    """Return the function without the wrappers that choose a kernel for it, unless a user has wrapped it."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(function.forward).nonlocals.get("func", function)
    return function if is_custom(function) else inspect.unwrap(function)


def _with_earliest_ties(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with _StableTopK():
        return forward(*args, **kwargs)


class _StableTopK(TorchFunctionMode):
    """Makes `topk` prefer the earliest of tied entries."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function in (torch.topk, Tensor.topk):
            function = _stable_topk
        return function(*args, **kwargs or {})


def _stable_topk(scores: Tensor, k: int, dim: int = -1, **_order: Any) -> Any:
    values, indices = scores.sort(dim=dim, descending=True, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))
