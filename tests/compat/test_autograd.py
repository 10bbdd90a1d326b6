import pytest
import torch

from longstraw.compat.autograd import call_after_backward, edit_count, is_full_backward


@pytest.mark.parametrize("has_wrapper", [True, False])
def test_only_a_plain_backward_pass_is_full(has_wrapper, monkeypatch):
    if not has_wrapper:
        monkeypatch.delattr(torch.autograd, "_is_checkpoint_valid")
    weight, answers = torch.ones(2, requires_grad=True), []

    def loss():
        hidden = weight * 2
        hidden.register_hook(lambda _: answers.append(is_full_backward()))
        return hidden.sum()

    loss().backward()
    torch.autograd.grad(loss(), weight)
    loss().backward(inputs=[weight])
    assert answers == [True, False, False]


def test_a_callback_runs_once_after_all_gradients_are_accumulated():
    weight, seen = torch.ones(2, requires_grad=True), []
    loss = (weight * 3).sum()
    loss.register_hook(lambda _: call_after_backward(lambda: seen.append(weight.grad.tolist())))
    loss.backward()
    weight.sum().backward()
    assert seen == [[3, 3]]


def test_edits_are_counted_and_reads_are_not():
    weight = torch.nn.Parameter(torch.ones(4))
    counts = [edit_count(weight)]
    weight.square().sum().backward()
    assert edit_count(weight) == counts[0]
    with torch.no_grad():
        for edit in (lambda: weight.add_(1), lambda: weight[:2].zero_(), lambda: weight.detach().mul_(2)):
            edit()
            counts.append(edit_count(weight))
    assert counts == sorted(set(counts))
