"""Linear layers while decoding, when a few rows meet each weight and the number of operators matters.

Layers that take the same input, such as the projections of queries, keys and values, are computed together.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from longstraw.compat.autograd import edit_count
from longstraw.compat.packed_linear import can_pack, pack_weight, packed_linear
from longstraw.compat.registries import child_slots
from longstraw.kernels.probing import are_close, seeded_normal
from longstraw.kernels.registry import Candidate, Case, FastPath, Trial
from longstraw.models.code import is_custom
from longstraw.models.fused.interface import Forward, is_untouched
from longstraw.models.fused.lora import FusedLora

# It takes a weight, a bias and about how many rows will come, and returns the product with that weight.
Preparation = Callable[[Tensor, Tensor | None, int], Callable[[Tensor], Tensor]]

_SAME_INPUT = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)


@dataclass(frozen=True)
class _Projection:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    lora: FusedLora | None = None


def decoding_projections(
    modules: Sequence[nn.Module], fused: Mapping[nn.Module, Forward], rows: int, copies_weights: bool
) -> Iterator[tuple[nn.Module, Forward]]:
    """Yield the linear layers among `modules` that have a faster forward for about so many rows, with that forward.

    With `copies_weights`, it may use a copy of the weights: with LoRA merged in, and packed on a CPU.
    """
    projections = {module: found for module in modules if (found := _projection_of(module, fused))}
    for members in _groups(modules, projections):
        group = [projections[member] for member in members]
        if copies_weights and _gains_from_copy(group):
            product = _from_copy(group, rows)
        elif any(projection.lora for projection in group):
            product = _from_own_weights(group)
        else:
            continue
        joint = _JointProjection(product, [len(projection.weight) for projection in group])
        for index, member in enumerate(members):
            yield member, partial(joint.output, index)


def is_stock_linear(module: Any) -> bool:
    """Return whether the module is torch's own linear layer, unchanged and with a plain weight."""
    is_plain = type(module) is nn.Linear and type(module.weight) is nn.Parameter
    return is_plain and is_untouched(module) and not is_custom(nn.Linear.forward)


def _projection_of(module: Any, fused: Mapping[nn.Module, Forward]) -> _Projection | None:
    forward = fused.get(module)
    if isinstance(forward, FusedLora):
        return _Projection(forward.weight, forward.base.bias, forward)
    return _Projection(module.weight, module.bias) if is_stock_linear(module) else None


def _groups(modules: Sequence[nn.Module], projections: Mapping[nn.Module, _Projection]) -> Iterator[list[nn.Module]]:
    """Yield each projection once, with those that take the same input. An adapted layer's own parts are left out."""
    done: set[nn.Module] = set()
    for module in modules:  # parents come before their children
        if module in done:
            continue
        if module in projections:
            done.update(module.modules())
            yield [module]
            continue
        children = child_slots(module)
        for names in _SAME_INPUT:
            members = [child for name in names if (child := children.get(name)) is not None and child in projections]
            kinds = {(projections[member].weight.size(1), projections[member].weight.dtype) for member in members}
            if len(members) > 1 and len(kinds) == 1:
                done.update(part for member in members for part in member.modules())
                yield members


class _JointProjection:
    """Computes a group's outputs when one member is called, and hands the others theirs if they get that input."""

    def __init__(self, product: Callable[[Tensor], Tensor], widths: Sequence[int]) -> None:
        self._product = product
        self._widths = widths
        self._input: tuple[Tensor, int] | None = None  # with its count of edits
        self._unclaimed: dict[int, Tensor] = {}

    def output(self, index: int, x: Tensor) -> Tensor:
        if len(self._widths) == 1:
            return self._product(x)
        edits = 0 if x.is_inference() else edit_count(x)
        if not (index in self._unclaimed and self._input and self._input[0] is x and self._input[1] == edits):
            self._input = (x, edits)
            self._unclaimed = dict(enumerate(self._product(x).split_with_sizes(self._widths, dim=-1)))
        out = self._unclaimed.pop(index)
        if not self._unclaimed:
            self._input = None
        return out


def _from_own_weights(group: Sequence[_Projection]) -> Callable[[Tensor], Tensor]:
    """Return the joint product that copies only the adapters. It starts from their update, and adds each layer's."""
    down, up = _joint_adapter(group)
    bias = _joint_bias(group)
    edges = accumulate((len(projection.weight) for projection in group), initial=0)
    parts = [(slice(*columns), each.weight.t()) for columns, each in zip(pairwise(edges), group, strict=True)]

    def product(x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.size(-1))
        out = linear(linear(rows, down), up, bias)
        for columns, weight in parts:
            out[:, columns].addmm_(rows, weight)
        return out.view(*x.shape[:-1], -1)

    return product


def _gains_from_copy(group: Sequence[_Projection]) -> bool:
    weight = group[0].weight
    can_merge = weight.element_size() >= 4 and any(projection.lora for projection in group)
    return can_merge or (weight.is_cpu and _preparation_for(weight) is _packed)


def _from_copy(group: Sequence[_Projection], rows: int) -> Callable[[Tensor], Tensor]:
    """Return the joint product over one copy of the group's weights.

    Merged into a 16-bit weight, a small update would round away. There the adapters' first matrices are joined to the
    weights instead, and their second ones take one more product.
    """
    weights = [projection.weight for projection in group]
    bias = _joint_bias(group)
    if not any(projection.lora for projection in group):
        return _product_with(weights[0] if len(weights) == 1 else torch.cat(weights), bias, rows)
    down, up = _joint_adapter(group)
    if down.element_size() >= 4:
        return _product_with(torch.cat(weights).addmm_(up, down), bias, rows)

    if bias is not None:
        bias = torch.cat([bias, bias.new_zeros(len(down))])
    with_adapter = _product_with(torch.cat([*weights, down]), bias, rows)
    widths, up = [len(up), len(down)], up.t()

    def product(x: Tensor) -> Tensor:
        out, narrow = with_adapter(x.reshape(-1, x.size(-1))).split_with_sizes(widths, dim=1)
        return torch.addmm(out, narrow, up).view(*x.shape[:-1], -1)

    return product


def _product_with(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    return (_preparation_for(weight) if weight.is_cpu else _plain)(weight, bias, rows)


def _joint_adapter(group: Sequence[_Projection]) -> tuple[Tensor, Tensor]:
    """Return the two matrices of one adapter that gives the updates of the whole group, in the weights' type."""
    dtype = group[0].weight.dtype
    downs, ups = [], []
    for projection in group:
        if projection.lora:
            downs.append(projection.lora.down.to(dtype))
            ups.append((projection.lora.up * projection.lora.scaling).to(dtype))
        else:
            ups.append(projection.weight.new_zeros(len(projection.weight), 0))
    return torch.cat(downs), torch.block_diag(*ups)


def _joint_bias(group: Sequence[_Projection]) -> Tensor | None:
    if all(projection.bias is None for projection in group):
        return None
    return torch.cat([each.weight.new_zeros(len(each.weight)) if each.bias is None else each.bias for each in group])


def _preparation_for(weight: Tensor) -> Preparation:
    return PRODUCTS_OF_FEW_ROWS.choose(Case(weight.device, weight.dtype))


def _plain(weight: Tensor, bias: Tensor | None, _rows: int) -> Callable[[Tensor], Tensor]:
    return partial(linear, weight=weight, bias=bias)


def _packed(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    return partial(packed_linear, packed=pack_weight(weight.contiguous(), rows), bias=bias)


def _suits_packing(case: Case) -> bool:
    """Return whether oneDNN has a product in this type for this processor."""
    return case.on_cpu and can_pack(case.dtype)


def _agrees(prepare: Preparation, case: Case) -> bool:
    draw = seeded_normal(case.device, case.dtype)
    x, weight, bias = draw(3, 1, 40), draw(24, 40), draw(24)
    return are_close([prepare(weight, bias, 3)(x)], [linear(x, weight, bias)], 8 * torch.finfo(case.dtype).eps)


def _trial(prepare: Preparation, case: Case) -> Trial:
    draw = seeded_normal(case.device, case.dtype)
    x, weight = draw(8, 2048), draw(8192, 2048)
    return Trial(weight.nbytes, "B", partial(prepare(weight, None, len(x)), x))


PRODUCTS_OF_FEW_ROWS = FastPath[Preparation](
    "products of a few rows",
    [Candidate("oneDNN, packed", lambda _: _packed, _suits_packing)],
    Candidate("torch's operators", lambda _: _plain),
    _agrees,
    _trial,
)
