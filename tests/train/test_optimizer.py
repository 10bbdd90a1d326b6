import pytest
import torch
from transformers import get_scheduler

from longstraw import LongStrawConfig, UserError
from longstraw.train.optimizer import Optimizer
from longstraw.train.schedule import learning_rate


def layer(dtype=torch.float32):
    model = torch.nn.Linear(4, 1, bias=False, dtype=dtype)
    torch.nn.init.ones_(model.weight)
    return model


@pytest.mark.parametrize(("warmup", "warmup_steps"), [(0, 0), (3, 3), (0.25, 3), (12, 12)])
@pytest.mark.parametrize("kind", ["constant", "linear", "cosine"])
def test_schedules_equal_those_of_transformers(kind, warmup, warmup_steps):
    config = LongStrawConfig(lr_scheduler_type=kind, warmup_steps=warmup, num_steps=10, learning_rate=0.5)
    sgd = torch.optim.SGD(layer().parameters(), lr=0.5)
    theirs = get_scheduler("constant_with_warmup" if kind == "constant" else kind, sgd, warmup_steps, 10)
    for step in range(1, 11):
        assert learning_rate(config.optimizer, step) == pytest.approx(theirs.get_last_lr()[0])
        sgd.step()
        theirs.step()


def test_updates_too_small_for_bf16_add_up():
    model = layer(torch.bfloat16)
    optimizer = Optimizer(model, LongStrawConfig().optimizer)
    for _ in range(100):
        model.weight.sum().backward()
        optimizer.step(1e-4, 1.0)
    assert optimizer.full_precision_state(model)["weight"].tolist() == [pytest.approx([0.99] * 4, abs=1e-5)]
    assert torch.equal(model.weight, torch.full((1, 4), 0.99).bfloat16())


def test_bf16_gradients_are_summed_in_fp32():
    model = layer(torch.bfloat16)
    optimizer = Optimizer(model, LongStrawConfig().optimizer)
    for _ in range(1000):  # a bf16 sum of ones stops at 256
        model.weight.sum().backward()
    assert optimizer.step(0.0, 0.5)["grad_norm"] == 1000


def test_fp16_scales_the_loss_and_backs_off_when_it_overflows():
    model = layer(torch.float16)
    optimizer = Optimizer(model, LongStrawConfig(dtype="float16").optimizer)

    def step(gradient):
        (model.weight.float().sum() * gradient * optimizer.loss_scale).backward()
        return optimizer.step(0.0, 1.0)

    assert step(1e-8)["grad_norm"] == pytest.approx(2e-8, rel=0.01)  # 0 in fp16, were it not scaled
    overflow, recovered = step(100.0), step(100.0)
    assert (overflow["skipped_steps"], overflow["loss_scale"]) == (1, 4096)
    assert (recovered["skipped_steps"], recovered["loss_scale"], recovered["grad_norm"]) == (1, 512, 200)


def test_a_gradient_that_is_not_finite_is_skipped_and_several_in_a_row_stop_the_run():
    model = layer()
    optimizer = Optimizer(model, LongStrawConfig(max_skipped_steps=2).optimizer)

    def step(gradient):
        (model.weight.sum() * gradient).backward()
        skipped = optimizer.step(0.25, 1.0)["skipped_steps"]
        optimizer.require_progress()
        return skipped, pytest.approx(model.weight[0, 0].item())

    assert [step(torch.nan), step(1.0), step(torch.inf)] == [(1, 1.0), (1, 0.75), (2, 0.75)]
    with pytest.raises(UserError, match="not finite 2 steps in a row"):
        step(torch.nan)
