"""What a GRPO step does that TRL has no counterpart for, and the faults that other trainers have had."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from longstraw import LongStrawConfig
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.span import Span
from longstraw.engine.verify import admission
from longstraw.objectives.grpo import counts
from longstraw.objectives.grpo.losses import LossInputs, summed_loss
from tests.tiny import EOS, read_rows, relative_error, stock_logprobs, take_gradient


def constant(completions, **_):
    return [0.1] * len(completions)  # 0.1 + 0.1 + 0.1 is not 0.3, so a careless mean leaves an advantage


def count_calls(monkeypatch, owner, name):
    monkeypatch.setattr(admission, "require_agreement", lambda *_: None)  # its calls come before any step
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(1) or original(*given, **named))
    return calls


def test_it_trains_on_the_sampled_ids_through_the_end_token_which_is_also_the_pad(
    train, model_folder, step_gradients, tmp_path
):
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    model.generation_config.eos_token_id = EOS
    model.lm_head.bias = torch.nn.Parameter(4.0 * (torch.arange(model.vocab_size) == EOS), requires_grad=False)
    trainer, result = train(model=model, lora_rank=0, num_steps=1, num_generations=8, learning_rate=0, max_grad_norm=0)
    tokenizer, samples = trainer.tokenizer, read_rows(result.output_dir / "samples.jsonl")
    responses = [sample["completion_ids"] for sample in samples]
    assert tokenizer.pad_token_id == EOS
    assert len({len(ids) for ids in responses if ids[-1] == EOS}) > 1
    assert not any(EOS in ids[:-1] for ids in responses)
    retokenized = tokenizer([s["completion"] for s in samples], add_special_tokens=False).input_ids
    assert any(again != [i for i in ids if i != EOS] for again, ids in zip(retokenized, responses, strict=True))

    prompt = torch.tensor(tokenizer(read_rows(tmp_path / "rows.jsonl")[samples[0]["row"]]["prompt"]).input_ids)
    gain = sum(s["advantage"] * stock_logprobs(model, prompt, torch.tensor(s["completion_ids"])).sum() for s in samples)
    (-gain / sum(map(len, responses))).backward()
    assert relative_error(step_gradients[0].sort().values, take_gradient(model).sort().values) < 1e-4


def test_equal_rewards_skip_the_backward_pass_and_warn_if_they_persist(train, monkeypatch, capsys):
    monkeypatch.setattr(counts, "FLAT_GROUPS_BEFORE_WARNING", 2)
    backward_calls, reads = count_calls(monkeypatch, torch.Tensor, "backward"), count_calls(monkeypatch, Span, "read")
    calls_at_reward = []  # the checks of fused forwards, which call backward too, come before the first reward

    def reward(completions):
        calls_at_reward.append(len(backward_calls))
        return constant(completions)

    _, result = train(reward, num_generations=3, num_steps=4, num_iterations=2)
    assert (len(backward_calls), len(reads)) == (calls_at_reward[0], 2)
    assert {sample["advantage"] for sample in read_rows(result.output_dir / "samples.jsonl")} == {0}
    for line in read_rows(result.output_dir / "metrics.jsonl"):
        assert (line["loss"], line["grad_norm"], line["frac_reward_zero_std"], line["time/sweep"]) == (0, 0, 1, 0)
        assert line["entropy"] > 0
        assert line["sampling/sampling_logp_difference/max"] < 1e-4
    assert capsys.readouterr().err.count("The last 2 groups had equal rewards") == 1


def test_masking_every_response_trains_nothing_and_says_why(train, monkeypatch, capsys):
    monkeypatch.setattr(counts, "FLAT_GROUPS_BEFORE_WARNING", 1)
    _, result = train(mask_truncated_completions=True, min_completion_length=8, beta=0.1, num_iterations=2)
    assert [line["grad_norm"] for line in read_rows(result.output_dir / "metrics.jsonl")] == [0, 0]
    assert "left out every response" in capsys.readouterr().err


@pytest.mark.parametrize("scale_rewards", ["group", "batch"])
def test_each_prompt_of_a_step_is_read_and_swept_once(train, monkeypatch, scale_rewards):
    reads, sweeps = count_calls(monkeypatch, Span, "read"), count_calls(monkeypatch, Span, "sweep")
    train(num_steps=1, prompts_per_step=3, scale_rewards=scale_rewards)
    assert (len(reads), len(sweeps)) == (3, 3)


def test_the_chunk_size_changes_neither_the_responses_nor_the_gradient(train, step_gradients):
    runs = [train(num_steps=1, prompts_per_step=2, chunk_size=size)[1] for size in (3, 512)]
    assert read_rows(runs[0].output_dir / "samples.jsonl") == read_rows(runs[1].output_dir / "samples.jsonl")
    assert relative_error(*step_gradients) < 1e-4


def test_detached_has_no_sweep_and_another_gradient(train, step_gradients):
    exact, detached = (train(num_steps=1, gradient=kind)[1].output_dir for kind in ("exact", "detached"))
    assert (
        read_rows(detached / "metrics.jsonl")[0]["time/sweep"]
        == 0
        < read_rows(exact / "metrics.jsonl")[0]["time/sweep"]
    )
    assert relative_error(*step_gradients) > 0.1


def test_the_gap_between_sampler_and_trainer_is_logged(train, monkeypatch):
    name = "sampling/sampling_logp_difference/mean"
    assert all(line[name] < 1e-5 for line in read_rows(train(temperature=0.7, top_k=9)[1].output_dir / "metrics.jsonl"))
    draw = Sampling.draw

    def draw_too_sure(*arguments):
        tokens, logprobs = draw(*arguments)
        return tokens, logprobs + 0.25

    monkeypatch.setattr(Sampling, "draw", draw_too_sure)
    assert read_rows(train()[1].output_dir / "metrics.jsonl")[0][name] == pytest.approx(0.25, abs=1e-4)


@pytest.mark.parametrize(("loss_type", "divisor"), [("dapo", 1), ("sapo", 3), ("cispo", 1)])
def test_the_importance_correction_weights_each_token_up_to_its_cap(loss_type, divisor):
    config = LongStrawConfig(loss_type=loss_type, importance_sampling_correction=True)
    logprobs = torch.tensor([[0.4, 0.4, 0.8]]).log().requires_grad_()
    sampler = torch.tensor([[0.8, 0.2, 0.1]]).log()
    block = LossInputs(logprobs, logprobs.detach(), sampler, None, torch.ones(1, 1), torch.ones(1, 3, dtype=torch.bool))
    summed_loss(block, config.loss)[0].backward()
    assert (divisor * logprobs.grad[0]).tolist() == pytest.approx([-0.5, -2, -3])
