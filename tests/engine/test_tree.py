"""A prompt tree that branches and grows, with a loss on any of its spans, against plain autograd."""

import random
from contextlib import closing

import pytest
import torch
from torch.nn.functional import cross_entropy

from longstraw import UnsweptGradientError
from longstraw.engine.likelihood import summed_nll
from longstraw.engine.tree import PromptTree, SpanLoss
from longstraw.engine.tree_settings import TreeSettings
from longstraw.engine.verify.admission import attach
from tests.tiny import random_ids, relative_error, take_gradient, tiny_model


def new_tree(model, **changes):
    return PromptTree(attach(model), TreeSettings(chunk_size=8, page_size=16, replay_tokens=8, **changes))


def loss_on(tree, targets):
    def of_chunk(tokens, hidden, shard):
        _, surrogate = summed_nll(tree.model, hidden, targets[None, tokens], shard, weight=1.0)
        return surrogate

    return SpanLoss(of_chunk, trained_share=1.0)


def stock_backward(model, all_ids, targets):
    logits = model(input_ids=all_ids[None], use_cache=False).logits[0, -len(targets) :]
    cross_entropy(logits, targets, reduction="sum").backward()


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("seed", range(3))
def test_a_random_tree_with_losses_has_the_gradient_of_autograd(family, seed):
    model = tiny_model(family)
    draw = random.Random(seed)
    nodes = []  # each node's parent, its own tokens, its tokens after its ancestors', and its targets
    for number in range(6):
        parent = draw.randrange(number) if number else None
        ids = random_ids(draw.randint(1, 20), seed=number)
        all_ids = ids if parent is None else torch.cat([nodes[parent][2], ids])
        has_loss = number == 5 or draw.random() < 0.6
        nodes.append((parent, ids, all_ids, random_ids(len(ids), seed=10 + number) if has_loss else None))
    for _, _, all_ids, targets in nodes:
        if targets is not None:
            stock_backward(model, all_ids, targets)
    wanted = take_gradient(model)

    with closing(new_tree(model)) as tree:
        spans = []
        for parent, ids, _, targets in nodes:
            after = None if parent is None else spans[parent]
            loss = None if targets is None else loss_on(tree, targets)
            spans.append(tree.read(ids, after, keeps_gradient=True, kept_tokens=12, loss=loss))
        for span in reversed(spans):
            tree.sweep(span)
    assert relative_error(take_gradient(model), wanted) < 1e-4


@pytest.mark.parametrize("sweep_share", [None, 0.25])
def test_a_loss_counts_whole_and_once_when_the_tree_grows_after_a_sweep(sweep_share):
    model = tiny_model()
    first, second = random_ids(40, seed=0), random_ids(13, seed=1)
    first_targets, second_targets = random_ids(40, seed=2), random_ids(13, seed=3)
    stock_backward(model, first, first_targets)
    wanted_first = take_gradient(model)
    stock_backward(model, torch.cat([first, second]), second_targets)
    wanted_second = take_gradient(model)

    with closing(new_tree(model, sweep_share=sweep_share)) as tree:
        root = tree.read(first, keeps_gradient=True, loss=loss_on(tree, first_targets))
        tree.sweep(root)
        assert relative_error(take_gradient(model), wanted_first) < 1e-4
        child = tree.read(second, root, keeps_gradient=True, loss=loss_on(tree, second_targets))
        tree.sweep(child)
        tree.sweep(root)
    is_exact = relative_error(take_gradient(model), wanted_second) < 1e-4
    assert is_exact == (sweep_share is None)  # the root has no loss left, so its second sweep may be sampled


def test_a_span_is_not_swept_before_a_descendants_loss():
    with closing(new_tree(tiny_model())) as tree:
        root = tree.read(random_ids(9), keeps_gradient=True)
        child = tree.read(random_ids(4), root, keeps_gradient=True)
        grandchild = tree.read(random_ids(5), child, keeps_gradient=True, loss=loss_on(tree, random_ids(5)))
        with pytest.raises(UnsweptGradientError):
            tree.sweep(root)
        assert not grandchild.is_closed
