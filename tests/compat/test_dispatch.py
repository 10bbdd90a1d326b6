import torch

from longstraw.compat.dispatch import converting_operands


def widen(value):
    return value.float() if torch.is_tensor(value) else value


def test_operands_are_converted_in_lists_and_keywords_too_but_not_for_a_view():
    narrow = torch.ones(2, 2, dtype=torch.bfloat16)
    with converting_operands(widen):
        assert (narrow + narrow).dtype == torch.cat([narrow, narrow]).dtype == torch.float32
        assert narrow.t().dtype == torch.bfloat16
    with converting_operands(lambda value: torch.float32 if value is torch.bfloat16 else value):
        assert torch.zeros(1, dtype=torch.bfloat16).dtype == torch.float32


def test_autograd_saves_the_original_and_converts_it_again_in_the_backward_pass():
    weight, x = torch.ones(2, 2, dtype=torch.bfloat16), torch.ones(1, 2, requires_grad=True)
    saved = []
    with converting_operands(widen), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: saved[0]):
        (x @ weight).sum().backward()
    assert [tensor.dtype for tensor in saved] == [torch.bfloat16]
    assert x.grad.tolist() == [[2.0, 2.0]]
