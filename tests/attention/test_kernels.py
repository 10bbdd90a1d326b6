from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

import longstraw
from longstraw.attention.dense import select, shifted
from longstraw.attention.dense.cpu import CpuFlash
from longstraw.attention.dense.cuda import CudaEfficient, CudaFlash
from longstraw.attention.dense.shifted import Shifted
from longstraw.attention.dense.tiled import Tiled
from longstraw.kernels.registry import Case, Registry

CPU = torch.device("cpu")


def by_formula(q, k, v, causal=False):
    k, v = (t.repeat_interleave(q.size(1) // k.size(1), 1) for t in (k, v))
    scores = 0.3 * q @ k.mT
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


@pytest.mark.parametrize("kernel", [CpuFlash(), Tiled(scores_per_tile=500)], ids=lambda kernel: type(kernel).__name__)
@given(
    batch=st.integers(1, 2),
    key_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    queries=st.sampled_from([1, 5, 64, 130]),
    keys=st.none() | st.integers(1, 40),
)
def test_kernel_equals_the_formula(kernel, batch, key_heads, group, queries, keys):
    torch.manual_seed(0)
    causal = keys is None
    q, grad = torch.randn(2, batch, key_heads * group, queries, 8, dtype=torch.float64)
    k, v = torch.randn(2, batch, key_heads, keys or queries, 8, dtype=torch.float64)
    out, lse = kernel.forward(q, k, v, causal, 0.3)
    gradients = kernel.backward(grad, q, k, v, out, lse, causal, 0.3)

    leaves = [t.clone().requires_grad_() for t in (q, k, v)]
    wanted_out, wanted_lse = by_formula(*leaves, causal)
    torch.testing.assert_close(
        (out, lse, *gradients), (wanted_out, wanted_lse, *torch.autograd.grad(wanted_out, leaves, grad))
    )


@given(
    batch=st.integers(1, 2),
    key_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    queries=st.sampled_from([7, 64, 70]),
    keys=st.none() | st.integers(2, 90),
    offset=st.sampled_from([0, 12, -12]),
)
def test_the_shifted_kernel_is_within_bfloat16s_rounding(batch, key_heads, group, queries, keys, offset):
    """The offset moves all scores by 43 either way, where rounding one unshifted would cost 5% of its weight."""
    torch.manual_seed(0)
    causal, kernel = keys is None, Shifted(None)
    q, grad = torch.randn(2, batch, key_heads * group, queries, 16).bfloat16()
    k, v = torch.randn(2, batch, key_heads, keys or queries, 16).bfloat16()
    q[..., 0], k[..., 0] = abs(offset), offset
    leaves = [t.double().requires_grad_() for t in (q, k, v)]
    wanted_out, wanted_lse = by_formula(*leaves, causal)
    wanted = torch.autograd.grad(wanted_out, leaves, grad.double())
    small = {"_LEAST_FORWARD": (0, 0), "_LEAST_BACKWARD": (0, 0), "_KEYS_PER_TILE": {False: 32, True: 16}}
    with patch.multiple(shifted, **small, _SCORES_PER_THREAD=3000):
        out, lse = kernel.forward(q, k, v, causal, 0.3)
        found = kernel.backward(grad, q, k, v, out, lse, causal, 0.3)
    assert (lse - wanted_lse).abs().max() < 0.02
    for own, right in zip((out, *found), (wanted_out, *wanted), strict=True):
        assert (own - right)[..., 1:].norm() < 0.012 * right[..., 1:].norm()


@pytest.mark.parametrize(("kernel", "dtype"), [(CudaFlash(), torch.bfloat16), (CudaEfficient(), torch.float32)])
@pytest.mark.parametrize(("queries", "keys", "causal"), [(37, 37, True), (1, 50, False), (64, 9, False)])
def test_cuda_calls_have_the_right_shapes_and_types(kernel, dtype, queries, keys, causal):
    # Torch's shape functions for these ops are the same on every device, and `meta` needs no CUDA build.
    with FakeTensorMode():
        q, k = (torch.empty(2, heads, n, 64, dtype=dtype, device="meta") for heads, n in ((6, queries), (2, keys)))
        out, lse = kernel.forward(q, k, k, causal, 0.1)
        dq, dk, dv = kernel.backward(out, q, k, k, out, lse, causal, 0.1)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (q.shape, dtype, q.shape[:3], torch.float32)
    assert (dq.shape, dk.shape, dv.shape) == (q.shape, k.shape, k.shape)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("units", [(), ("avx512_bf16",), ("avx512_bf16", "amx_bf16")], ids=len)
def test_a_cpu_gets_the_fused_kernel_unless_that_would_idle_its_units(dtype, units, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(units, True))
    wanted = Shifted if (dtype, len(units)) == (torch.bfloat16, 1) else CpuFlash
    assert type(Registry().choose(select.ATTENTION, Case(CPU, dtype, 64, 64)).kernel) is wanted


def test_the_tiled_kernel_takes_what_the_fused_one_rejects():
    with pytest.warns(UserWarning, match="tiled"):
        assert isinstance(Registry().choose(select.ATTENTION, Case(CPU, torch.float32, 24, 16)).kernel, Tiled)


def test_a_kernel_that_runs_but_is_wrong_is_not_used(monkeypatch):
    class BaseTwo(CpuFlash):
        def forward(self, *arguments):
            out, lse = super().forward(*arguments)
            return out, lse * 1.4427

    monkeypatch.setattr(select, "CpuFlash", BaseTwo)
    with pytest.warns(UserWarning, match="its result is wrong"):
        assert isinstance(Registry().choose(select.ATTENTION, Case(CPU, torch.float16, 16, 16)).kernel, Tiled)


@given(cut=st.integers(1, 19), size=st.sampled_from([1.0, 300.0]))
def test_merging_two_parts_equals_attention_over_both(cut, size):
    torch.manual_seed(cut)
    q, k, v = size * torch.randn(3, 1, 2, 20, 8, dtype=torch.float64)
    parts = (*by_formula(q, k[:, :, :cut], v[:, :, :cut]), *by_formula(q, k[:, :, cut:], v[:, :, cut:]))
    torch.testing.assert_close(longstraw.merge_lse(*parts), by_formula(q, k, v))


def test_merging_with_an_empty_part_changes_nothing():
    part, empty = (torch.randn(3, 4), torch.randn(3)), (torch.zeros(3, 4), torch.full((3,), -torch.inf))
    torch.testing.assert_close(longstraw.merge_lse(*empty, *part), part)
    torch.testing.assert_close(longstraw.merge_lse(*part, *empty), part)
    torch.testing.assert_close(longstraw.merge_lse(*empty, *empty), empty)
