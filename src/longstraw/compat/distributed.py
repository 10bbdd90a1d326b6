"""The private parts of torch.distributed: a DTensor's own storage, and aborting NCCL."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from longstraw.compat.lookup import find, require


def local_shard(tensor: DTensor) -> Tensor:
    """Return this rank's part of `tensor` itself. `to_local` would return a new tensor with a graph."""
    return require(tensor, "_local_tensor", "shard_weights or expert_parallel")


def abort_process_groups() -> None:
    """End all process groups without waiting for their collectives, which a dead rank would never finish.

    If this torch cannot abort them, they are destroyed, which does wait.
    """
    abort = find(dist, "distributed_c10d._abort_process_group") or dist.destroy_process_group
    abort()
