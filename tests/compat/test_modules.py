import torch
from torch import nn

from longstraw.compat.modules import (
    EXPERTS_IMPLEMENTATION_KEY,
    attention_implementation_name,
    forward_hook_slots,
    hook_slots,
)
from tests.tiny import random_ids, tiny_model


def test_every_kind_of_hook_has_an_id_of_its_own_until_it_is_removed():
    module, seen = nn.Linear(2, 2), set()
    forward = (module.register_forward_pre_hook, module.register_forward_hook)
    backward = (module.register_full_backward_pre_hook, module.register_full_backward_hook)
    for register in (*forward, *backward, *forward):
        with register(lambda *_: None):
            (hook_id,) = (key for hooks in hook_slots(module) for key in hooks)
            assert any(forward_hook_slots(module)) == (register in forward)
            assert hook_id not in seen
            seen.add(hook_id)
        assert not any(hook_slots(module))


def test_a_hook_that_is_deleted_from_its_slot_does_not_run():
    module, calls = nn.Linear(2, 2), []
    module.register_forward_hook(lambda *_: calls.append(1), with_kwargs=True)
    module(torch.ones(2))
    for hooks in hook_slots(module):
        hooks.clear()
    module(torch.ones(2))
    assert calls == [1]


def test_the_attention_implementation_is_the_one_that_was_set():
    model = tiny_model()
    for name in ("eager", "sdpa"):
        model.set_attn_implementation(name)
        assert attention_implementation_name(model.config) == name


def test_the_experts_run_the_implementation_under_the_key(monkeypatch):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    model, calls = tiny_model("qwen3_moe"), []

    def counting(_module, hidden_states, *_routing):
        calls.append(1)
        return torch.zeros_like(hidden_states)

    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "counting", counting)
    vars(model.config)[EXPERTS_IMPLEMENTATION_KEY] = "counting"
    model(random_ids(3)[None])
    assert len(calls) == 3
