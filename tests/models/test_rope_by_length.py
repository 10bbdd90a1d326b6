"""`longrope` and `dynamic` RoPE, against the stock model on each whole sequence."""

from functools import cache
from pathlib import Path

import pytest
import torch

import longstraw
from longstraw import LongStrawConfig, LongStrawTrainer
from longstraw.models.stock import as_reference
from tests.tiny import (
    LONGROPE,
    as_optimizer_sees,
    engine_error,
    engine_gradient,
    random_ids,
    read_rows,
    relative_error,
    saved,
    stock_gradient,
    stock_logprobs,
    tiny_model,
    tiny_tokenizer,
    write_rows,
)

RESPONSE = random_ids(6, seed=1)
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@cache
def phi(lora=False):
    """Its frequencies change past 30 tokens."""
    return tiny_model("phi3", lora, rope_parameters=dict(LONGROPE), original_max_position_embeddings=30)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all weights"])
def test_longrope_is_the_stock_models_on_either_side_of_its_threshold(lora):
    model = phi(lora)
    for length in (25, 31, 70):
        ids = random_ids(length)
        assert engine_error(model, ids, [RESPONSE], recompute_layers=lora) < 1e-4
        wanted = model.generate(input_ids=ids[None], max_new_tokens=6, do_sample=False)[0, length:]
        with longstraw.read(model, ids, 8) as prompt:
            assert prompt.sample(1, 6, temperature=0)[0].equal(wanted)


def test_a_response_across_the_threshold_is_refused_unless_the_length_was_given():
    model, ids = phi(), random_ids(26)
    with longstraw.read(model, ids, 8) as prompt:
        for cross in (lambda: prompt.logprobs(RESPONSE), lambda: prompt.sample(1, 6), lambda: prompt.read(RESPONSE)):
            with pytest.raises(
                longstraw.UnsupportedModelError, match=r"Past 30 tokens.* At 31 tokens.*sequence_length"
            ):
                cross()
    assert engine_error(model, ids, [RESPONSE], sequence_length=31) < 1e-4


def test_dynamic_rope_is_plain_within_its_length_and_takes_the_given_one_past_it():
    model = tiny_model(rope_parameters=DYNAMIC, max_position_embeddings=24)
    model(random_ids(90)[None])  # the stock module now keeps this length's frequencies
    for length, options in ((15, {}), (50, {"sequence_length": 55})):
        with as_reference(model):
            wanted = stock_gradient(model, random_ids(length), [RESPONSE])
        assert relative_error(engine_gradient(model, random_ids(length), [RESPONSE], **options), wanted) < 1e-4
    with pytest.raises(longstraw.UnsupportedModelError, match="dynamic RoPE"):
        engine_gradient(model, random_ids(50), [RESPONSE])


def test_a_step_gives_each_prompt_its_own_frequencies_though_they_share_a_document(train, step_gradients, capsys):
    model, document = tiny_model("phi3", rope_parameters=dict(LONGROPE), original_max_position_embeddings=100), "d" * 70
    rows = write_rows(Path("two.jsonl"), [{"prompt": document + "a?"}, {"prompt": document + "b" * 40}])
    settings = {"train_data": rows, "lora_rank": 0, "num_steps": 1, "prompts_per_step": 2, "max_grad_norm": 0}
    lengths = {"min_completion_length": 5, "max_completion_length": 5}
    _, result = train(model_name=saved(model), beta=0.1, **settings, **lengths)
    assert "changes past 100 tokens" in capsys.readouterr().err
    (metrics,) = read_rows(result.output_dir / "metrics.jsonl")
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-3 and metrics["kl"] < 1e-6

    prompts = [torch.tensor(tiny_tokenizer()(row["prompt"]).input_ids) for row in read_rows(rows)]
    for line in read_rows(result.output_dir / "samples.jsonl"):
        logprobs = stock_logprobs(model, prompts[line["row"]], torch.tensor(line["completion_ids"]))
        (-line["advantage"] * logprobs.sum() / 40).backward()
    assert relative_error(step_gradients[0], as_optimizer_sees(model)) < 1e-4


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_given_responses_have_the_frequencies_of_their_own_lengths(objective, step_gradients):
    model, tokenizer = phi(), tiny_tokenizer()
    texts = [("Say", " a few"), ("Say", " more" * 7)]
    rows = [{"prompt": prompt, "completion": text} for prompt, text in texts]
    if objective == "dpo":
        rows = [{"prompt": prompt, "chosen": text, "rejected": text.upper()} for prompt, text in texts]
    settings = {"objective": objective, "lora_rank": 0, "num_steps": 1, "prompts_per_step": 2, "max_grad_norm": 0}
    config = LongStrawConfig(model_name=saved(model), device="cpu", dtype="float32", **settings)
    LongStrawTrainer(config).train(rows)

    def logprobs(prompt, text):
        response = [*tokenizer(text, add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        return stock_logprobs(model, torch.tensor(tokenizer(prompt).input_ids), torch.tensor(response))

    if objective == "sft":
        loss = -torch.cat([logprobs(*each) for each in texts]).mean()
    else:  # the policy is the reference, so the sigmoid's slope is a half
        loss = -sum(logprobs(prompt, text).sum() - logprobs(prompt, text.upper()).sum() for prompt, text in texts)
        loss = loss * config.beta / 4
    loss.backward()
    wanted = as_optimizer_sees(model)
    model.zero_grad()
    assert relative_error(step_gradients[0], wanted) < 1e-4
