"""What the trainer does for every objective."""

import json
import signal
from itertools import pairwise
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import longstraw
from longstraw import LongStrawConfig, LongStrawTrainer, Stopped, UserError
from longstraw.cli.main import main
from longstraw.config.files import read_settings
from longstraw.train.logging.recorder import Recorder
from tests.runs import outcome
from tests.supervised import causal, encoder, job, metrics, train
from tests.tiny import read_rows, relative_error, varied

OBJECTIVES = ["sft", "pretrain", "mlm", "diffusion"]
TINY = {"model_type": "qwen3_5_text", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 300}
TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


def weights(folder):
    return load_file(
        next(path for path in (*Path(folder).glob("*.safetensors"), *Path(folder).glob("unet/*.safetensors")))
    )


@pytest.mark.default_cases("sft")
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_run_scores_samples_resumes_and_is_used(objective, monkeypatch, capsys):
    settings = job(
        objective, num_steps=None, num_train_epochs=3, batch_size=2, accumulation_schedule={1: 2}, save_steps=0
    )
    settings |= {"eval_fraction": 0.25, "eval_epochs": 1, "sample_steps": 2, "ema_decay": 0.5, "use_ema": True}
    settings |= {"lr_scheduler_type": "cosine", "min_learning_rate": 5e-4, "shuffle_dataset": True, "num_workers": 2}
    settings |= {"max_completion_length": 3} if objective in ("sft", "pretrain") else {"sample_prompts": "a [MASK]"}
    whole, announce = train(settings), Recorder.announce

    def stopping(self, line, samples):
        announce(self, line, samples)
        signal.raise_signal(signal.SIGUSR1) if line["step"] in (2, 5) else None

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "announce", stopping)
        for _ in range(2):
            with pytest.raises(Stopped):
                train(settings, output_dir="run", resume=True, num_workers=0)
    assert main(["train", "run/config.yaml", "--resume"]) == 0 and "Held-out loss after" in capsys.readouterr().out
    assert outcome("run") == outcome(whole)

    lines, evals = metrics("run"), read_rows(Path("run/evals.jsonl"))
    assert [line["step"] for line in evals] == [0, *(line["step"] for line in lines if line["epoch"] % 1 == 0)]
    assert len(evals) == 4 and 5e-4 < lines[-1]["learning_rate"] < 6e-4 and max(line["rows"] for line in lines) == 4
    assert {line["step"] for line in read_rows(Path("run/samples.jsonl"))} >= {2, 4, len(lines)}
    best = min(evals[1:], key=lambda line: line["loss"])
    assert json.loads(Path("run/best.json").read_text())["loss"] == best["loss"] < evals[0]["loss"]

    (averaged,), (plain,) = (longstraw.evaluate_run("run", "best", use_ema=ema).results for ema in (True, False))
    assert averaged["loss"] == pytest.approx(best["loss"], rel=1e-5) != plain["loss"]
    assert ("perplexity" in averaged) == (objective != "diffusion")
    exported = weights(longstraw.export_run("run", "out").path)
    assert all(exported[name].equal(weight) for name, weight in weights("run/final/ema").items())
    page = longstraw.write_report("run").read_text()
    assert "Held-out loss" in page and ("data:image/png" in page) == (objective == "diffusion")
    assert main(["check", "run/config.yaml", "--output_dir=null"]) == 0


@pytest.mark.parametrize("objective", ["grpo", "pretrain"])
def test_the_average_follows_the_weights_and_frozen_embeddings_stay(objective, settings_for_tiny):
    settings = job(objective) if objective == "pretrain" else {**settings_for_tiny, "lora_rank": 0, "batch_size": 2}
    settings |= {
        "num_steps": None,
        "num_train_epochs": 2,
        "embedding_epochs": 1,
        "ema_decay": 0.75,
        "weight_decay": 0.1,
    }
    config = LongStrawConfig(**settings | {"save_steps": 1, "save_total_limit": None})
    run = LongStrawTrainer(config, varied if objective == "grpo" else None).train().output_dir
    steps = [weights(settings["model_name"]), *map(weights, sorted(run.glob("checkpoints/*")))]
    for name, average in steps[0].items():
        for step in steps[1:]:
            average = 0.75 * average + 0.25 * step[name]
        assert relative_error(weights(run / "final/ema")[name], average) < 1e-6
        moves = [not a[name].equal(b[name]) for a, b in pairwise(steps)]
        assert moves == [True] * (len(moves) // 2) + ["embed" not in name] * (len(moves) // 2)


def test_save_epochs_saves_at_the_end_of_each_pass_and_more_epochs_resume():
    settings = job(
        "sft", num_steps=None, num_train_epochs=2, save_steps=0, save_epochs=1, output_dir="run", resume=True
    )
    assert sorted(path.name for path in train(settings).glob("checkpoints/*")) == ["step-000002", "step-000004"]
    assert main(["train", "run/config.yaml", "--resume", "--num_train_epochs=3"]) == 0
    assert [line["rows"] for line in metrics("run")] == [5, 2] * 3


def test_a_model_and_its_tokenizer_start_from_nothing_and_go_on_through_every_stage():
    settings = job("pretrain", model_name=None, init="random", config_overrides=TINY, num_steps=2)
    first, again = train(settings), train(settings, cache_dir="other")
    assert outcome(first) == outcome(again) and read_settings(first / "config.yaml")["lora_rank"] == 0
    tokenizer, model = (kind.from_pretrained(first / "final") for kind in (AutoTokenizer, AutoModelForCausalLM))
    assert len(tokenizer(" green").input_ids) == 1 and tokenizer.decode(tokenizer("né 12").input_ids) == "né 12"
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id and model.config.hidden_size == 16
    assert isinstance(longstraw.generate(first, "a red"), str)
    tuned = train(job("sft", model_name=str(first)))
    config = LongStrawConfig(model_name=tuned, train_data="pairs.jsonl", num_steps=1, max_completion_length=2)
    assert metrics(LongStrawTrainer(config, varied).train().output_dir)[0]["grad_norm"] > 0
    scored = longstraw.evaluate_run(tuned, reward_funcs=[varied], eval_data="pairs.jsonl", max_completion_length=2)
    assert scored.results[0]["reward"] > 0


def test_a_config_file_is_overridden_and_a_random_base_is_kept_under_an_adapter():
    overrides = {"num_hidden_layers": 1, "rope_theta": 77.0}
    run = train(job("sft", model_name=f"{causal()}/config.json", init="random", config_overrides=overrides))
    base = AutoModelForCausalLM.from_pretrained(run / "base").config
    assert (base.num_hidden_layers, base.rope_parameters["rope_theta"], base.hidden_size) == (1, 77, 32)
    assert longstraw.evaluate_run(run, eval_data="pairs.jsonl").results[0]["loss"] < metrics(run)[0]["loss"] + 0.5


@pytest.mark.parametrize("objective", ["sft", "mlm"])
def test_batch_size_auto_is_measured_recorded_and_kept_on_resume(objective, monkeypatch):
    settings = job(objective, batch_size="auto", gradient_accumulation_steps=2, output_dir="run", resume=True)
    tried = []

    def three_fit(dry_run, most, *_):
        tried.append(most)
        dry_run(3)
        return 3, 1

    monkeypatch.setattr("longstraw.objectives.model_specs.causal.most_rows", three_fit)
    monkeypatch.setattr("longstraw.objectives.model_specs.probed.most_rows", three_fit)
    assert read_settings(train(settings) / "config.yaml")["batch_size"] == 3 and metrics("run")[0]["rows"] == 6
    train(settings, num_steps=2)
    assert tried[0] >= 7 and tried[1:] == [3] * (objective == "mlm")


@pytest.mark.parametrize(
    ("objective", "changes", "message"),
    [
        ("sft", {"beta": 0.1}, "beta is 0.1, but the objective sft would ignore it: it is for grpo"),
        ("pretrain", {"reward": "contains"}, "would ignore it"),
        ("mlm", {"chunk_size": 8}, "would ignore it"),
        ("diffusion", {"temperature": 0.5}, "would ignore it"),
        ("sft", {"embedding_epochs": 1}, "no embedding is trained"),
        ("sft", {"use_ema": True}, "no average is kept"),
        ("sft", {"min_learning_rate": 1e-5}, "the rate is constant"),
        ("sft", {"prompts_per_step": 4}, r"prompts_per_step \(4\) is not batch_size \(5\)"),
        ("sft", {"balancing_weight": 0.1}, "llama has no balancing loss"),
        ("sft", {"train_data": "texts.jsonl"}, "sft needs .* 'text'"),
        ("pretrain", {"train_data": "pairs.jsonl"}, "pretrain needs 'text'. .* 'prompt', 'completion'"),
        ("pretrain", {"init": "random", "config_overrides": {"hiden_size": 8}}, "Did you mean 'hidden_size'"),
        ("pretrain", {"model_name": "llama/config.json"}, "set init to random"),
        ("pretrain", {"model_name": "distilbert"}, "set objective to mlm"),
        ("pretrain", {"model_name": "bert"}, "set objective to mlm"),
        ("mlm", {"model_name": "llama"}, "mlm needs a BERT-like encoder, .* is a llama model"),
        ("mlm", {"max_context_length": 25}, "this encoder has 24 positions"),
        ("mlm", {"memory_budget": "100MiB"}, "One row takes .* The smallest memory_budget"),
        ("diffusion", {"model_name": "llama"}, "diffusion needs a UNet2DConditionModel, .* is a llama model"),
        ("diffusion", {"text_encoder_name": None}, "has no text encoder"),
        ("diffusion", {"text_encoder_name": "llama"}, "has the width 32, and the denoiser takes 16"),
    ],
)
def test_what_does_not_suit_the_objective_is_refused(objective, changes, message):
    job("sft"), job("mlm"), encoder("distilbert", "distilbert")
    with pytest.raises(UserError, match=message):
        train(job(objective, **changes))
    assert not list(Path().glob("runs/*"))
