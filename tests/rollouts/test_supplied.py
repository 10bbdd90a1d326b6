import pytest
import torch

import longstraw
from longstraw import UserError
from tests.tiny import (
    EOS,
    random_ids,
    read_rows,
    relative_error,
    stock_logprobs,
    tiny_model,
    tiny_tokenizer,
    write_rows,
)

RESPONSES = [[5, 6, 7, 8, EOS], [9, 10], [11, 12, 13]]
MASKS = [[1, 0, 0, 1, 1], [0, 1], [1, 1, 1]]
REWARDS = [1.0, 0.0, 0.25]


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_the_gradient_is_the_closed_form_with_a_mask_and_the_samplers_weights(train, step_gradients, tmp_path, level):
    model, prompt = tiny_model(), torch.tensor(tiny_tokenizer()("Go on").input_ids)
    own = [stock_logprobs(model, prompt, torch.tensor(ids)) for ids in RESPONSES]
    samplers = [(values.detach() - gap).tolist() for values, gap in zip(own, (0.5, -0.3, 2.0), strict=True)]
    rewards, loss = torch.tensor(REWARDS), 0
    for values, mask, weight, reward in zip(
        own, MASKS, torch.tensor([0.5, -0.3, 2.0]).exp().clamp(max=3), rewards, strict=True
    ):
        loss -= weight * (reward - rewards.mean()) / (rewards.std() + 1e-4) * (values * torch.tensor(mask)).sum() / 7
    loss.backward()
    weights = sorted(model.parameters(), key=lambda weight: weight.ndim < 2)
    wanted = torch.cat([weight.grad.flatten().double() for weight in weights])

    row = {"prompt": "Go on", "responses": RESPONSES, "rewards": REWARDS, "logprobs": samplers, "tool_mask": MASKS}
    settings = {"lora_rank": 0, "num_steps": 1, "max_grad_norm": 0, "importance_sampling_level": level}
    _, result = train(None, model, train_data=write_rows(tmp_path / "given.jsonl", [row]), **settings)
    assert relative_error(step_gradients[0], wanted) < 1e-4
    (step,) = read_rows(result.output_dir / "metrics.jsonl")
    assert (step["time/sample"], step["sampling/sampling_logp_difference/max"]) == (0, pytest.approx(2, abs=1e-4))


def test_text_gets_the_end_token_and_is_scored_if_it_brings_no_rewards(train, tmp_path):
    rows = [{"prompt": "p", "answer": "x", "responses": ["x", "y"], "truncated": [False, True]}]
    _, result = train(None, train_data=write_rows(tmp_path / "given.jsonl", rows), num_steps=1, beta=0.1)
    samples = read_rows(result.output_dir / "samples.jsonl")
    assert [(len(one["completion_ids"]), one["reward"]) for one in samples] == [(2, 1), (1, 0)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"responses": ["a"]}, "at least 2"),
        ({"responses": ["a", "b"], "rewards": [1]}, "an entry for each of the 2"),
        ({"responses": ["a", "b"], "rewards": [1, float("nan")]}, "finite"),
        ({"responses": [[2], [3]], "logprobs": [[-1], [-1, -1]]}, "has 1 tokens, but"),
        ({"responses": [[2], [3]], "logprobs": [[0.5], [-1]]}, "none above 0"),
        ({"responses": [[2], [999]]}, "token id 999"),
        ({"responses": ["a", "b" * 8]}, "9 tokens, and max_completion_length is 8"),
    ],
)
def test_faulty_rollouts_are_named(train, tmp_path, columns, message):
    with pytest.raises(UserError, match=message):
        train(train_data=write_rows(tmp_path / "given.jsonl", [{"prompt": "p", **columns}]))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "glm_moe_dsa"])
def test_a_response_goes_on_after_given_tokens_as_stock_generate_does(family):
    model, ids, tool = tiny_model(family), random_ids(30), random_ids(11, seed=1)
    with longstraw.read(model, ids, 8) as prompt:
        so_far = torch.cat([*prompt.sample(1, 4, temperature=0), tool])
        (more,) = prompt.sample(1, 6, temperature=0, after=so_far)
    wanted = model.generate(torch.cat([ids, so_far])[None], max_new_tokens=6, do_sample=False)
    assert more.tolist() == wanted[0, 30 + len(so_far) :].tolist()
