"""Sharded weights. Each is a DTensor over all ranks, of which every rank holds a run of rows."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from longstraw.compat.distributed import local_shard
from longstraw.parallel.groups import RankGroup
from longstraw.specs.arithmetic import ceil_div

_GRADIENT = "_longstraw_gradient"  # the attribute of a sharded weight that holds its gradient


def is_shard(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local_tensor(tensor: Tensor) -> Tensor:
    """Return what this rank holds of a weight: its own rows if the weight is sharded, or else all of it."""
    return local_shard(tensor) if isinstance(tensor, DTensor) else tensor


def can_shard(weight: Tensor, ranks: int) -> bool:
    """Return whether `weight` is a matrix of which torch's way of chunking leaves the last rank some rows."""
    return weight.ndim >= 2 and rows_per_rank(len(weight), ranks) * (ranks - 1) < len(weight)


def meta_shard(weight: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    """Return a sharded parameter of the shape of `weight`, on the meta device."""
    rows = weight.detach().chunk(mesh.size())[mesh.get_local_rank()]
    local = torch.empty_like(rows, device="meta")
    return nn.Parameter(as_shard(local, mesh, weight.shape), weight.requires_grad)


def as_shard(local: Tensor, mesh: DeviceMesh, shape: Any, axis: int = 0) -> DTensor:
    """Wrap `local`, without copying it, as this rank's part of a tensor of `shape` that is sharded along `axis`."""
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, [Shard(axis)], shape=whole.shape, stride=whole.stride())


def local_gradient(weight: Tensor) -> Tensor:
    """Return the fp32 gradient of this rank's rows, summed over all ranks. `.grad` would have the weight's dtype."""
    if _GRADIENT not in vars(weight):
        vars(weight)[_GRADIENT] = torch.zeros_like(local_tensor(weight), dtype=torch.float32, requires_grad=False)
    return vars(weight)[_GRADIENT]


def reduce_scatter_gradient(weight: Tensor, whole_gradient: Tensor | None, world_group: RankGroup) -> None:
    """Sum all ranks' gradients of the whole weight, and add this rank's rows of the sum to its `local_gradient`."""
    local = local_gradient(weight)
    ranks = world_group.size
    padded = local.new_zeros(rows_per_rank(len(weight), ranks) * ranks, *local.shape[1:])
    if whole_gradient is not None:
        padded[: len(whole_gradient)] = whole_gradient
    local += world_group.all_to_all(padded.unflatten(0, (ranks, -1))).sum(0)[: len(local)]


def gather_on_rank0(local: Tensor, rows: int, world_group: RankGroup) -> Tensor:
    """Return all `rows` rows of a sharded tensor on rank 0, in host memory. The other ranks get no rows."""
    ranks = world_group.size
    sent = [len(local)] + [0] * (ranks - 1)
    received = [0] * ranks
    if world_group.rank == 0:
        most = rows_per_rank(rows, ranks)
        received = [min(most, rows - rank * most) for rank in range(ranks)]
    return world_group.all_to_all(local, sent, received).cpu()


def rows_per_rank(rows: int, ranks: int) -> int:
    """Return the rows of a shard. The last rank may have fewer."""
    return ceil_div(rows, ranks)
