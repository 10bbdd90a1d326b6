"""Weights of which each rank holds a run of rows. Each is a DTensor over all ranks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from longstraw.compat.distributed import local_shard
from longstraw.parallel.groups import RankGroup

_GRADIENT = "_longstraw_gradient"


def is_shard(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def held(tensor: Tensor) -> Tensor:
    """What this rank holds of a weight, whether that is all of it or not."""
    return local_shard(tensor) if isinstance(tensor, DTensor) else tensor


def can_shard(weight: Tensor, ranks: int) -> bool:
    """A matrix, of which torch's way of cutting leaves the last rank some."""
    return weight.ndim >= 2 and _rows(len(weight), ranks) * (ranks - 1) < len(weight)


def blank_shard(weight: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    """On the meta device."""
    own = torch.empty_like(weight.detach().chunk(mesh.size())[mesh.get_local_rank()], device="meta")
    return nn.Parameter(as_shard(own, mesh, weight.shape), weight.requires_grad)


def as_shard(own: Tensor, mesh: DeviceMesh, shape: Any, axis: int = 0) -> DTensor:
    """With no copy."""
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(own, mesh, [Shard(axis)], shape=whole.shape, stride=whole.stride())


def gradient_of(weight: Tensor) -> Tensor:
    """The sum over all ranks for this rank's rows, in fp32. `.grad` would have the weight's own type."""
    if _GRADIENT not in vars(weight):
        vars(weight)[_GRADIENT] = torch.zeros_like(held(weight), dtype=torch.float32, requires_grad=False)
    return vars(weight)[_GRADIENT]


def add_gradient(weight: Tensor, partial: Tensor | None, world_group: RankGroup) -> None:
    """Reduce and scatter each rank's gradient for the whole weight."""
    own = gradient_of(weight)
    padded = own.new_zeros(_rows(len(weight), world_group.size) * world_group.size, *own.shape[1:])
    if partial is not None:
        padded[: len(partial)] = partial
    own += world_group.all_to_all(padded.unflatten(0, (world_group.size, -1))).sum(0)[: len(own)]


def gather_on_rank0(own: Tensor, rows: int, world_group: RankGroup) -> Tensor:
    """All `rows` rows, in host memory. The other ranks get none."""
    nobody, most = [0] * world_group.size, _rows(rows, world_group.size)
    counts = [min(most, rows - rank * most) for rank in range(world_group.size)]
    return world_group.all_to_all(own, [len(own), *nobody[1:]], nobody if world_group.rank else counts).cpu()


def _rows(rows: int, ranks: int) -> int:
    return -(-rows // ranks)
