import pytest
import torch

from longstraw.compat.pinned_memory import empty_pinned_cache


@pytest.mark.cuda
def test_unused_pinned_memory_is_given_back():
    torch.cuda.init()
    torch.empty(2**24, dtype=torch.uint8, pin_memory=True)
    before = torch.cuda.host_memory_stats()["num_host_free"]
    empty_pinned_cache()
    assert torch.cuda.host_memory_stats()["num_host_free"] > before


def test_nothing_fails_if_torch_has_no_such_call(monkeypatch):
    monkeypatch.delattr(torch._C, "_host_emptyCache", raising=False)
    monkeypatch.delattr(torch.accelerator, "empty_host_cache", raising=False)
    empty_pinned_cache()
