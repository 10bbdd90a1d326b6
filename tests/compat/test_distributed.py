import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from longstraw.compat.distributed import abort_process_groups, local_shard


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def test_the_local_shard_is_the_weights_own_storage_and_has_no_graph(one_rank):
    weight = torch.nn.Parameter(DTensor.from_local(torch.zeros(3, 2), init_device_mesh("cpu", (1,)), [Shard(0)]))
    shard = local_shard(weight)
    assert type(shard) is torch.Tensor
    assert shard is local_shard(weight)
    assert shard.grad_fn is None
    shard.detach().add_(1)
    assert weight.full_tensor().eq(1).all()


@pytest.mark.parametrize("can_abort", [True, False])
def test_aborting_leaves_no_process_group(can_abort, one_rank, monkeypatch):
    if can_abort:
        monkeypatch.setattr(dist, "destroy_process_group", lambda: pytest.fail("This would wait for a dead rank."))
    else:
        monkeypatch.delattr(dist.distributed_c10d, "_abort_process_group")
    abort_process_groups()
    assert not dist.is_initialized()
