import torch
from torch import nn

from longstraw.compat.registries import child_slots, parameter_slots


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
