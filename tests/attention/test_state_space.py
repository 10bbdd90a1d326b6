import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.mamba2 import modeling_mamba2

from longstraw.attention import state_space
from longstraw.kernels.registry import Case


def token_by_token(x, dt, a, b, c, d, state):
    b, c = (each.repeat_interleave(x.size(2) // each.size(2), dim=2) for each in (b, c))
    outputs = []
    for t in range(x.size(1)):
        written = torch.einsum("bh,bhw,bhn->bhwn", dt[:, t], x[:, t], b[:, t])
        state = state * (dt[:, t] * a).exp()[..., None, None] + written
        outputs.append(torch.einsum("bhwn,bhn->bhw", state, c[:, t]) + d[:, None] * x[:, t])
    return torch.stack(outputs, 1), state


@settings(max_examples=12)
@given(
    tokens=st.sampled_from([1, 2, 63, 64, 65, 130]),
    groups=st.sampled_from([1, 2, 4]),
    forgetting=st.sampled_from([0.0, 0.02, 40.0]),
)
def test_equals_the_recurrence(tokens, groups, forgetting):
    torch.manual_seed(tokens)
    shapes = [(2, tokens, 4, 3), (2, tokens, 4), (4,), *[(2, tokens, groups, 5)] * 2, (4,), (2, 4, 3, 5)]
    x, dt, a, *rest = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    inputs = [each.requires_grad_() for each in (x, dt.sigmoid(), -forgetting * a.sigmoid(), *rest)]
    found, wanted = state_space.scan(*inputs), token_by_token(*inputs)
    seeds = [torch.randn_like(each) for each in wanted]
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(found, inputs, seeds), torch.autograd.grad(wanted, inputs, seeds))
    if tokens == 1:
        torch.testing.assert_close(state_space.next_token(*(each.detach() for each in inputs)), wanted)


@pytest.mark.skipif(not hasattr(modeling_mamba2, "mamba2_chunk_scan"), reason="it has no function with that signature")
@pytest.mark.parametrize("keeps_state_gradient", [True, False])
def test_the_makers_kernels_must_agree(keeps_state_gradient, monkeypatch):
    def scan(*tensors, initial_states, **options):  # transformers' references have that library's signatures
        state = initial_states if keeps_state_gradient else initial_states.detach() + 0 * initial_states
        return modeling_mamba2.mamba2_chunk_scan(*tensors, initial_states=state, **options)

    step = SimpleNamespace(selective_state_update=modeling_mamba2.mamba2_selective_state_update)
    monkeypatch.setitem(
        sys.modules, "mamba_ssm.ops.triton.ssd_combined", SimpleNamespace(mamba_chunk_scan_combined=scan)
    )
    monkeypatch.setitem(sys.modules, "mamba_ssm.ops.triton.selective_state_update", step)
    case = Case(torch.device("cpu"), torch.bfloat16, 16, 8)
    assert state_space.SCAN.agrees(state_space.in_library, case) == keeps_state_gradient
    assert state_space.SCAN_STEP.agrees(state_space.step_in_library, case)
