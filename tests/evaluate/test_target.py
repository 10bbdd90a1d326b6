"""Which weights and rows `eval`, `generate` and `export` take, when a user's files are not as a run left them."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import longstraw
from longstraw import UserError, evaluate_run, export_run
from tests.tiny import EOS, perturbed, random_ids, read_rows, saved, tiny_model, write_rows

IDS = random_ids(12)[None]


def first_id(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


@pytest.fixture
def scores(settings_for_tiny):
    """The base's and then each checkpoint's, on the training rows. They tell any two models apart."""

    def run(*arguments, **settings):
        settings = {"eval_data": settings_for_tiny["train_data"], "max_completion_length": 2, **settings}
        found = evaluate_run(*arguments, reward_funcs=[first_id], check_reward=False, **settings)
        return [result["reward"] for result in (*found.base, *found.results)]

    return run


def test_a_run_that_began_from_a_scripts_checkpoint_keeps_it(train, scores, settings_for_tiny, model_folder, tmp_path):
    torch.save(perturbed(tiny_model()).state_dict(), "latest.pt")
    trainer, result = train(first_id, init_from="latest.pt", eval_data=settings_for_tiny["train_data"])
    run, wanted = result.output_dir, [result.reward_before, result.reward_after]
    torch.save(tiny_model().state_dict(), "next.pt")
    (tmp_path / "next.pt").replace("latest.pt")
    assert scores(run, model_name=model_folder, init_from="latest.pt") == wanted
    assert scores(model_folder, init_from=run / "final", base=False) == wanted[1:]

    export_run(run, "out")
    shutil.rmtree(run)
    torch.testing.assert_close(
        AutoPeftModelForCausalLM.from_pretrained("out")(IDS).logits, trainer.model.eval()(IDS).logits
    )
    assert scores("out") == wanted


def test_a_run_of_all_weights_needs_nothing_that_it_began_from(train, scores):
    run = train(model_name=saved(tiny_model(hidden_size=64)), tokenizer_name="model", lora_rank=0)[1].output_dir
    shutil.rmtree("model")
    base, last = scores(run)
    assert base is None and last is not None
    assert export_run(run, "out").logit_error < 1e-5
    longstraw.generate(run, "Hello", quantization="nf4")


@pytest.mark.parametrize("init_from", [None, "w.pt"])
def test_an_adapter_and_its_base_are_scored_with_its_yarn_and_its_4_bits(train, scores, tmp_path, init_from):
    base = tiny_model(max_position_embeddings=32, hidden_size=64)
    folder, rows = saved(base), write_rows(tmp_path / "long.jsonl", [{"prompt": "word " * 20}])
    torch.save(perturbed(base).state_dict(), "w.pt")
    settings = {"train_data": rows, "eval_data": rows, "max_context_length": 128, "quantization": "nf4", "num_steps": 1}
    _, result = train(first_id, model_name=folder, init_from=init_from, **settings)
    assert scores(result.output_dir / "final", eval_data=rows) == [result.reward_before, result.reward_after]
    if init_from:  # its base is stored in 4 bits
        assert export_run(result.output_dir, "out").logit_error < 1e-5


def test_no_setting_brings_trained_rows_into_the_held_out_split(train):
    run = train("contains", eval_fraction=0.25)[1].output_dir
    held = {line["row"] for line in read_rows(run / "generations.jsonl")}
    for seed in (1, 2, 3):
        found = evaluate_run(run, seed=seed, base=False)
        assert {line["row"] for line in read_rows(found.output_dir / "generations.jsonl")} == held
    with pytest.raises(UserError, match="trained on the rest"):
        evaluate_run(run, eval_fraction=0.5)


def test_another_trainers_folder(scores, model_folder, tmp_path):
    """Its checkpoints have no tokenizer, one cannot take the data, and it has a summary of its own."""
    trained = perturbed(tiny_model())
    for step, model in enumerate([trained, tiny_model(vocab_size=8), tiny_model()]):
        model.save_pretrained(f"theirs/checkpoint-{step}")
    (tmp_path / "theirs/metrics_summary.csv").write_text("step,loss\n")
    base, first, small, last = scores(model_folder, "all", init_from="theirs")
    assert small is None and base == last != first
    assert (tmp_path / "theirs/metrics_summary.csv").read_text() == "step,loss\n"
    assert len(next(tmp_path.glob("theirs/evals/*/metrics_summary.csv")).read_text().splitlines()) == 4

    saved(tiny_model(), "flat")
    (tmp_path / "flat/model.safetensors").rename("flat/step_9.safetensors")
    torch.save(trained.state_dict(), "flat/step_10.pt")
    assert scores("flat") == [first]


def test_a_broken_last_adapter_stops_neither_the_base_nor_the_others(train, scores, tmp_path):
    final = train()[1].output_dir / "final"
    for step in (1, 2):
        shutil.copytree(final, f"theirs/checkpoint-{step}")
    (tmp_path / "theirs/checkpoint-2/adapter_config.json").write_text("{")
    assert scores("theirs", "all") == [*scores(final), None]


def test_generate_keeps_a_runs_own_response_length(train, capsys):
    lengths = {"max_context_length": 64, "max_completion_length": 33, "min_completion_length": 33, "overlong": "skip"}
    longstraw.generate(train(num_steps=1, **lengths)[1].output_dir, "Hi")
    assert "max_completion_length, 33 tokens" in capsys.readouterr().err


def test_an_export_stops_where_the_run_does_and_keeps_its_generation_config(train, tmp_path):
    folder = saved(tiny_model())
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": 7, "temperature": 0.6}))
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out").symlink_to("elsewhere")
    export_run(train(model_name=folder, chat_template_kwargs={"chat_template": "?"})[1].output_dir, "out", merge=True)
    found = AutoModelForCausalLM.from_pretrained("elsewhere").generation_config
    assert (found.eos_token_id, found.temperature) == ([EOS, 7], 0.6)
    assert (tmp_path / "elsewhere/chat_template.jinja").read_text() == "?"
