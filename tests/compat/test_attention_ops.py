from importlib.util import find_spec

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from longstraw.compat import attention_ops as ops

SCALE = 0.3
CPU_FLASH = (ops.cpu_flash_forward, ops.cpu_flash_backward)
CUDA_FLASH = (ops.cuda_flash_forward, ops.cuda_flash_backward)
CUDA_EFFICIENT = (ops.cuda_efficient_forward, ops.cuda_efficient_backward)
CUDNN = (ops.cudnn_forward, ops.cudnn_backward)
FLASH_3 = (ops.flash3_forward, ops.flash3_backward)
needs_flash_3 = pytest.mark.skipif(not find_spec("flash_attn_interface"), reason="FlashAttention 3 is not installed")

every_operator = pytest.mark.parametrize(
    ("forward", "backward", "device", "dtype", "tolerance"),
    [
        pytest.param(*CPU_FLASH, "cpu", torch.float64, 1e-10, id="cpu flash"),
        pytest.param(*CUDA_FLASH, "cuda", torch.bfloat16, 3e-2, id="cuda flash", marks=pytest.mark.cuda),
        pytest.param(*CUDA_EFFICIENT, "cuda", torch.float32, 2e-3, id="cuda efficient", marks=pytest.mark.cuda),
        pytest.param(*CUDNN, "cuda", torch.bfloat16, 3e-2, id="cudnn", marks=pytest.mark.cuda),
        pytest.param(*FLASH_3, "cuda", torch.bfloat16, 3e-2, id="flash 3", marks=[pytest.mark.cuda, needs_flash_3]),
    ],
)


def draw(device, dtype, *token_counts):
    torch.manual_seed(0)
    return [torch.randn(2, 3, tokens, 16, dtype=dtype, device=device) for tokens in token_counts]


def by_formula(grad, q, k, v, causal):
    """Return the output, the LSE in natural logarithms, and the three gradients."""
    q, k, v = (tensor.double().requires_grad_() for tensor in (q, k, v))
    scores = SCALE * q @ k.mT
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    out = scores.softmax(-1) @ v
    return out, scores.logsumexp(-1), *torch.autograd.grad(out, (q, k, v), grad.double())


def assert_near(found, wanted, tolerance):
    for result, reference in zip(found, wanted, strict=True):
        assert result.shape == reference.shape
        assert (result - reference).norm() <= tolerance * reference.norm()


@every_operator
@pytest.mark.parametrize("causal", [False, True])
def test_an_operator_equals_the_formula(forward, backward, device, dtype, tolerance, causal):
    grad, q, k, v = draw(device, dtype, 37, 37, 37, 37)
    out, lse = forward(q, k, v, causal, SCALE)
    gradients = backward(grad, q, k, v, out, lse, causal, SCALE)
    assert_near((out, lse, *gradients), by_formula(grad, q, k, v, causal), tolerance)


@every_operator
def test_backward_over_some_keys_gives_their_part_of_the_gradient(forward, backward, device, dtype, tolerance):
    """Paged attention rests on this: the operator uses the output and LSE that it is given, and recomputes neither."""
    grad, q, k, v = draw(device, dtype, 9, 9, 40, 40)
    out, lse = forward(q, k, v, False, SCALE)
    first, second = (
        backward(grad, q, k[:, :, keys], v[:, :, keys], out, lse, False, SCALE) for keys in (slice(24), slice(24, 40))
    )
    found = first[0] + second[0], torch.cat([first[1], second[1]], 2), torch.cat([first[2], second[2]], 2)
    assert_near(found, by_formula(grad, q, k, v, False)[2:], tolerance)


@pytest.mark.parametrize(
    ("forward", "backward"), [CUDA_FLASH, CUDA_EFFICIENT, CUDNN], ids=["flash", "efficient", "cudnn"]
)
def test_the_cuda_operators_take_our_arguments_even_without_a_gpu(forward, backward):
    with FakeTensorMode():
        q, k = (torch.empty(2, 3, tokens, 64, dtype=torch.bfloat16, device="meta") for tokens in (37, 50))
        out, lse = forward(q, k, k, False, SCALE)
        gradients = backward(out, q, k, k, out, lse, False, SCALE)
    assert [tensor.shape for tensor in (out, lse, *gradients)] == [q.shape, q.shape[:3], q.shape, k.shape, k.shape]
