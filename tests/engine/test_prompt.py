"""The guards around `longstraw.read`."""

import gc
import weakref

import pytest
import torch

import longstraw
from tests.tiny import random_ids, stock_logprobs, tiny_model

PROMPT, RESPONSE = random_ids(20), random_ids(4, seed=1)


def snapshot(model):
    modules = [(vars(m).copy(), m._modules.copy(), len(m._forward_hooks)) for m in model.modules()]
    return modules, vars(model.config).copy(), [(p.requires_grad, p.tolist()) for p in model.parameters()]


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was_found(fails):
    model = tiny_model(lora=True).train()
    model.base_model.model.model.norm.eval()
    before = snapshot(model)

    def progress(_):
        if fails:
            raise KeyboardInterrupt

    try:
        with longstraw.read(model, PROMPT.tolist(), 8) as prompt:
            prompt.logprobs(prompt.sample(2, 3)[0]).sum().backward()
            prompt.backward(progress)
    except KeyboardInterrupt:
        assert fails
    assert snapshot(model) == before


def test_the_model_and_other_prompts_work_while_one_is_open():
    model = tiny_model()
    with longstraw.read(model, PROMPT) as first, longstraw.read(model, PROMPT[:9]) as second:
        torch.testing.assert_close(first.logprobs(RESPONSE), stock_logprobs(model, PROMPT, RESPONSE))
        torch.testing.assert_close(second.logprobs(RESPONSE), stock_logprobs(model, PROMPT[:9], RESPONSE))


def test_leaving_with_unswept_gradient_raises():
    with pytest.raises(longstraw.UnsweptGradientError), longstraw.read(tiny_model(), PROMPT) as prompt:
        prompt.logprobs(RESPONSE).sum().backward()


def test_another_error_is_not_hidden_by_unswept_gradient():
    with pytest.raises(ZeroDivisionError), longstraw.read(tiny_model(), PROMPT) as prompt:
        prompt.logprobs(RESPONSE).sum().backward()
        raise ZeroDivisionError


@pytest.mark.parametrize("gradient", ["exact", "detached"])
def test_a_closed_prompt_is_refused(gradient):
    with longstraw.read(tiny_model(), PROMPT, gradient=gradient) as prompt:
        loss = prompt.logprobs(RESPONSE).sum()
    for use in (loss.backward, prompt.backward, lambda: prompt.sample(1, 1), lambda: prompt.logprobs(RESPONSE)):
        with pytest.raises(longstraw.StalePagesError, match="closed"):
            use()


def test_a_failed_sweep_cannot_be_repeated():
    with longstraw.read(tiny_model(), PROMPT, 4) as prompt:
        prompt.logprobs(RESPONSE).sum().backward()
        with pytest.raises(ZeroDivisionError):
            prompt.backward(progress=lambda _: 1 / 0)
        with pytest.raises(longstraw.StalePagesError):
            prompt.backward()


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: torch.optim.SGD(trained(model), lr=1e-3).step(),
        lambda model: torch.optim.AdamW(trained(model), lr=1e-6, fused=True).step(),
        lambda model: trained(model)[0].data[0, 0].add_(1e-6),
        lambda model: model.get_input_embeddings().weight.detach().mul_(2),
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.merge_adapter(),
    ],
    ids=["sgd", "fused adamw", "through data", "a frozen weight", "adapter off", "adapter merged"],
)
def test_pages_are_refused_once_the_weights_change(change):
    model = tiny_model(lora=True)
    prompt = longstraw.read(model, PROMPT)
    prompt.logprobs(RESPONSE).sum().backward()
    change(model)
    for use in (lambda: prompt.sample(1, 1), lambda: prompt.logprobs(RESPONSE), prompt.backward):
        with pytest.raises(longstraw.StalePagesError, match="changed"):
            use()


def test_nothing_outlives_a_prompt_or_waits_for_the_garbage_collector():
    model, outputs = tiny_model(lora=True), []
    model.get_base_model().model.layers[1].register_forward_hook(lambda _, __, out: outputs.append(weakref.ref(out)))
    gc.disable()
    try:
        with longstraw.read(model, PROMPT, 4) as prompt:
            prompt.logprobs(prompt.sample(2, 3)[0]).sum().backward()
            prompt.backward()
            assert prompt.state_bytes == 19 * 3 * 2 * 2 * 8 * 4  # tokens, layers, key and value, heads, width, bytes
        assert outputs and not any(output() is not None for output in outputs)
        assert prompt.state_bytes == 0
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt_ids": []}, "non-empty"),
        ({"prompt_ids": PROMPT[None]}, r"\[1, 20\]"),
        ({"prompt_ids": "text"}, "token ids"),
        ({"prompt_ids": [1.5]}, "integers"),
        ({"prompt_ids": [3, 999]}, "999"),
        ({"prompt_ids": [-100]}, "-100"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"gradient": "approximate"}, "'exact', 'sampled' or 'detached'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(longstraw.UserError, match=message):
        longstraw.read(tiny_model(), **{"prompt_ids": PROMPT, **arguments})


def test_learned_positions_are_not_overrun():
    with longstraw.read(tiny_model("gpt2", max_position_embeddings=24), PROMPT) as prompt:
        assert len(prompt.logprobs(random_ids(5))) == 5
        for use in (lambda: prompt.logprobs(random_ids(6)), lambda: prompt.sample(1, 6)):
            with pytest.raises(longstraw.UserError, match="25 positions"):
                use()


@pytest.mark.parametrize("tokens", [5, 20])
def test_autograd_grad_is_refused_and_spoils_nothing(tokens):
    model, ids = tiny_model(), random_ids(20)
    with longstraw.read(model, ids, 8) as prompt:
        with pytest.raises(longstraw.UserError, match="prompt's share"):
            torch.autograd.grad(prompt.logprobs(ids[:tokens]).sum(), list(model.parameters()))
        assert not prompt.needs_sweep


def test_a_prompt_past_the_limit_is_refused_before_it_is_looked_at():
    with pytest.raises(longstraw.UserError, match="16,777,217 tokens, and the most is 16,777,216"):
        longstraw.read(tiny_model(), range(2**24 + 1))
