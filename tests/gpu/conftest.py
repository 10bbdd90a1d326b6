import pytest
import torch

from longstraw.kernels import registry
from longstraw.kernels.registry import Registry
from tests.gpu.stand_in import standing_in


@pytest.fixture(scope="package")
def _stand_ins_registry():
    return Registry()


@pytest.fixture
def stand_in(_stand_ins_registry, monkeypatch):
    """Make it seem that there is a GPU. Nothing is timed, so the first kernel that is right is chosen."""
    if torch.cuda.is_available():
        pytest.skip("there is a real GPU")
    pytest.importorskip("triton")
    monkeypatch.setattr(registry.REGISTRY, "__dict__", vars(_stand_ins_registry))
    monkeypatch.setattr(registry, "timed", lambda _path, verdict, _case: verdict)
    with standing_in() as gpu:
        yield gpu
