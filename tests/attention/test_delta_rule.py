import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from longstraw.attention import delta_rule
from longstraw.kernels.registry import Case

CPU = torch.device("cpu")


def token_by_token(q, k, v, g, beta, state):
    q, k = (t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() for t in (q, k))
    outputs = []
    for t in range(q.size(1)):
        state = state * g[:, t].view(*state.shape[:2], -1, 1).exp()
        change = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], change)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) / q.size(3) ** 0.5)
    return torch.stack(outputs, 1), state


@settings(max_examples=20)
@given(
    tokens=st.sampled_from([1, 2, 63, 64, 65, 130]),
    forgetting=st.sampled_from([0.0, 0.02, 40.0]),
    by_channel=st.booleans(),
)
def test_equals_the_recurrence(tokens, forgetting, by_channel):
    torch.manual_seed(tokens)
    shapes = [(2, tokens, 3, 4), (2, tokens, 3, 4), (2, tokens, 3, 5), (2, tokens, 3), (2, tokens, 3), (2, 3, 4, 5)]
    q, k, v, g, beta, state = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    g = torch.randn_like(k) if by_channel else g
    inputs = [t.requires_grad_() for t in (q, k, v, -forgetting * g.sigmoid(), beta.sigmoid(), state)]
    seeds = (torch.randn_like(v), torch.randn_like(state))
    found, wanted = delta_rule.delta_rule(*inputs), token_by_token(*inputs)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(found, inputs, seeds), torch.autograd.grad(wanted, inputs, seeds))


@pytest.mark.parametrize("keeps_state_gradient", [True, False])
def test_flash_linear_attention_must_agree_in_the_states_gradient(keeps_state_gradient, monkeypatch):
    def kernel(*tensors, initial_state, **options):  # transformers' reference has that library's signature
        state = initial_state if keeps_state_gradient else initial_state.detach() + 0 * initial_state
        return torch_chunk_gated_delta_rule(*tensors, initial_state=state, **options)

    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=kernel))
    assert delta_rule.DELTA_RULE.agrees(delta_rule.in_fla, Case(CPU, torch.bfloat16, 16, 16)) == keeps_state_gradient
