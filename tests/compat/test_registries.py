import torch
from torch import nn

from longstraw.compat.registries import child_slots, discarding_new_state_dict_hooks, parameter_slots


def test_writing_a_parameter_slot_changes_the_forward_pass_and_keeps_the_gradient():
    layer = nn.Linear(2, 1, bias=False)
    assert parameter_slots(layer) == {"weight": layer.weight, "bias": None}
    plain = parameter_slots(layer)["weight"] = torch.tensor([[3.0, 4.0]], requires_grad=True)  # setattr refuses this
    output = layer(torch.ones(2))
    output.backward()
    assert (output.item(), plain.grad.tolist()) == (7, [[1, 1]])


def test_a_child_slot_takes_any_callable_and_keeps_its_order():
    model = nn.Sequential(nn.Identity(), nn.ReLU())
    child_slots(model)["0"] = torch.neg
    assert model(torch.tensor([-1.0, 2.0])).tolist() == [1, 0]


def test_only_the_state_dict_hooks_from_inside_the_block_are_discarded():
    layer, calls = nn.Linear(2, 2), []
    layer.register_state_dict_pre_hook(lambda *_: calls.append("before"))
    with discarding_new_state_dict_hooks([layer]):
        layer.register_state_dict_pre_hook(lambda *_: calls.append("inside"))
    layer.state_dict()
    assert calls == ["before"]
