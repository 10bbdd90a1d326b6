"""A private name that only an optional feature needs must not stop training when a release removes it."""

import ast
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import longstraw
from longstraw.compat import attention_ops, autograd
from longstraw.kernels import registry
from tests.tiny import random_ids, tiny_model

DCP_EXTENSION = "torch.distributed.checkpoint._extension"


def choosing_kernels_afresh():
    return patch.object(registry, "REGISTRY", registry.Registry())


def gradient():
    model, ids = tiny_model(), random_ids(20)
    with longstraw.read(model, ids, 8) as prompt:
        prompt.logprobs(ids[:5]).sum().backward()
        prompt.backward()
    return [weight.grad for weight in model.parameters()]


def test_without_the_compression_extension_only_compression_is_refused(train, monkeypatch):
    monkeypatch.setitem(sys.modules, DCP_EXTENSION, None)  # which makes importing it fail
    train(num_steps=1, save_steps=1, output_dir="plain")
    assert list(Path("plain").rglob("*.distcp"))
    with pytest.raises(longstraw.UserError, match=r"compress_checkpoints needs torch's .*_extension"):
        train(num_steps=1, compress_checkpoints=True, output_dir="compressed")


def test_the_compression_extension_is_not_imported_with_longstraw():
    for path in Path(longstraw.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            assert not (isinstance(node, ast.Import | ast.ImportFrom) and "checkpoint._extension" in ast.unparse(node))


def test_without_is_checkpoint_valid_the_gradient_is_the_same_and_a_partial_one_is_still_refused(monkeypatch):
    wanted = gradient()
    monkeypatch.delattr(torch.autograd, "_is_checkpoint_valid")
    torch.testing.assert_close(gradient(), wanted, rtol=0, atol=0)
    model, ids = tiny_model(), random_ids(20)
    with longstraw.read(model, ids, 8) as prompt, pytest.raises(longstraw.UserError, match="prompt's share"):
        torch.autograd.grad(prompt.logprobs(ids[:5]).sum(), list(model.parameters()))


def test_if_torch_cannot_tell_how_backward_was_called_the_gradient_is_the_same_with_a_warning(monkeypatch):
    wanted = gradient()
    monkeypatch.setattr(autograd, "torch", SimpleNamespace(autograd=SimpleNamespace()))
    with pytest.warns(UserWarning, match="cannot tell how backward was called"):
        torch.testing.assert_close(gradient(), wanted, rtol=0, atol=0)


def test_without_backward_callbacks_the_error_names_the_setting(monkeypatch):
    monkeypatch.setattr(autograd, "torch", SimpleNamespace(autograd=SimpleNamespace()))
    with pytest.raises(longstraw.UserError, match=r"shard_weights needs torch's .*queue_callback"):
        autograd.call_after_backward(print)


@pytest.mark.parametrize("kept", [[], ["_scaled_dot_product_flash_attention_for_cpu"]], ids=["both", "backward"])
def test_without_the_fused_operators_the_tiled_kernel_gives_the_same_gradient(kept, monkeypatch):
    wanted = gradient()
    aten = SimpleNamespace(**{name: getattr(torch.ops.aten, name) for name in kept})
    monkeypatch.setattr(attention_ops, "torch", SimpleNamespace(ops=SimpleNamespace(aten=aten)))
    with choosing_kernels_afresh(), pytest.warns(UserWarning, match="tiled.*AttributeError"):
        torch.testing.assert_close(gradient(), wanted)
