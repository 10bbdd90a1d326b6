import csv
import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import longstraw
from longstraw.cli.main import main
from longstraw.evaluate.by_reward import RewardEvaluator
from longstraw.evaluate.export import writers
from longstraw.models.load import opening
from tests.tiny import perturbed, read_rows, saved, tiny_model, write_rows

REWARD = "def low(completion_ids, **_):\n    return [float(ids[0] % 2) for ids in completion_ids]\n"


@pytest.fixture
def run(train, tmp_path, settings_for_tiny):
    (tmp_path / "odd.py").write_text(REWARD)
    write_rows(tmp_path / "=held.jsonl", [{"prompt": f"{'Held ' * i}{i}", "answer": "x"} for i in range(8)])
    settings = {"reward": "odd.py:low", "eval_data": "=held.jsonl", "eval_steps": 2, "num_steps": 5}
    return train(None, learning_rate=0.05, **settings)[1].output_dir


def as_json(capsys, *arguments):
    capsys.readouterr()
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_eval_repeats_the_runs_scores_and_goes_on_past_a_broken_checkpoint(run, capsys):
    logged = {line["step"]: line["reward"] for line in read_rows(run / "evals.jsonl")}
    assert list(logged) == [0, 2, 4, 5] and len(set(logged.values())) > 1
    (best,) = as_json(capsys, "eval", run, "--checkpoint", "best")["results"]
    assert best["reward"] == logged[best["step"]] == max(logged[step] for step in (2, 4, 5))

    (run / "checkpoints/step-000002/adapter_model.safetensors").write_bytes(b"cut")
    found = as_json(capsys, "eval", run, "--checkpoint", "all")
    assert [(one["step"], one["reward"]) for one in found["results"]] == [(2, None), (4, logged[4]), (5, logged[5])]
    last = found["results"][-1]
    assert last["difference_low"] <= last["difference"] == logged[5] - found["base"][0]["reward"]
    assert sum(part["examples"] for part in last["by_length"]) == last["examples"] == 8
    broken, _, final = csv.DictReader((run / "metrics_summary.csv").read_text().splitlines())
    assert "is damaged" in broken["error"] and (float(final["reward"]), final["data"]) == (logged[5], "'=held.jsonl")
    assert len(read_rows(run / found["output_dir"] / "generations.jsonl")) == 3 * 8


def test_eval_finds_an_unwritable_folder_before_it_scores(run, tmp_path, monkeypatch):
    monkeypatch.setattr(RewardEvaluator, "score", lambda *_: pytest.fail("It began to score."))
    (tmp_path / "file").write_text("")
    with pytest.raises(longstraw.UserError, match="file"):
        longstraw.evaluate_run(run, output_dir="file/scores")


def test_several_sets_each_get_their_usual_reward_in_one_table(model_folder, tmp_path, capsys):
    write_rows(tmp_path / "sums.jsonl", [{"question": f"{i}+1?", "answer": f"#### {i + 1}"} for i in range(3)])
    write_rows(tmp_path / "long.jsonl", [{"context": "Text", "input": "Who?", "answers": ["x"]}])
    flags = ["--eval_data", "sums.jsonl", "long.jsonl", "--max_completion_length=4", "--eval_responses=3"]
    found = as_json(capsys, "eval", model_folder, *flags, "--max_eval_samples=2")
    assert [(one["data"], one["examples"]) for one in found["results"]] == [("sums.jsonl", 2), ("long.jsonl", 1)]
    assert (list(found["results"][0]["pass_at"]), found["base"]) == (["1", "2", "3"], [])
    assert main(["eval", str(model_folder), *flags]) == 0
    assert "pass@3" in capsys.readouterr().out


def test_another_trainers_checkpoints_go_in_numeric_order(model_folder, settings_for_tiny, tmp_path, capsys):
    saved(tiny_model(), "theirs/checkpoint-100")
    torch.save({"model": perturbed(tiny_model()).state_dict()}, "theirs/step_20.pt")
    torch.save({"state": {}}, "theirs/optimizer_20.pt")
    torch.save(perturbed(tiny_model(), torch.nan).state_dict(), "theirs/step_3.pt")
    flags = [f"--eval_data={settings_for_tiny['train_data']}", "--max_completion_length=2", "--checkpoint=all"]
    found = as_json(capsys, "eval", "theirs", "--model_name", model_folder, *flags)["results"]
    assert [(one["step"], one["examples"]) for one in found] == [(3, 0), (20, 4), (100, 4)]
    assert (tmp_path / "theirs/metrics_summary.csv").is_file()


def test_a_held_out_split_is_the_same_in_training_and_in_eval(train, capsys):
    _, result = train("contains", eval_fraction=0.5, num_steps=4)
    trained, held = (
        {line["row"] for line in read_rows(result.output_dir / f"{name}.jsonl")} for name in ("samples", "generations")
    )
    folder = as_json(capsys, "eval", result.output_dir)["output_dir"]
    assert {line["row"] for line in read_rows(result.output_dir / folder / "generations.jsonl")} == held
    assert len(held) == len(trained) == 2 and not held & trained


@pytest.mark.default_cases("merged-adapter", "unmerged-4 bits")
@pytest.mark.parametrize(
    "settings",
    [{}, {"lora_rank": 0}, {"max_context_length": 2048}, {"quantization": "nf4"}],
    ids=["adapter", "all weights", "YaRN", "4 bits"],
)
@pytest.mark.parametrize("merge", [True, False], ids=["merged", "unmerged"])
def test_an_export_answers_in_stock_transformers_as_the_run_does(train, settings, merge, capsys):
    _, result = train(model_name=saved(tiny_model(hidden_size=64)), **settings)
    capsys.readouterr()
    assert main(["generate", str(result.output_dir), "--prompt", "Hello"]) == 0
    wanted = capsys.readouterr().out
    assert main(["export", str(result.output_dir), "--to", "out", *["--merge"] * merge]) == 0
    is_adapter = not merge and "lora_rank" not in settings
    shutil.rmtree(result.output_dir)
    model = (AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained("out").train()
    tokenizer = AutoTokenizer.from_pretrained("out")
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    answer = model.generate(input_ids=ids, max_new_tokens=8, do_sample=False)[0, ids.size(1) :]
    assert longstraw.errors.printable(tokenizer.decode(answer, skip_special_tokens=True)) + "\n" == wanted
    assert (model.config.rope_parameters["rope_type"] == "yarn") == ("max_context_length" in settings)


def test_an_export_that_reloads_as_another_model_is_not_written(train, monkeypatch, tmp_path, model_folder):
    _, result = train()
    monkeypatch.setattr(writers, "_reload", lambda _: AutoModelForCausalLM.from_pretrained(model_folder))
    with pytest.raises(longstraw.UserError, match="logits differ"):
        longstraw.export_run(result.output_dir, "new/out", merge=True)
    assert not list((tmp_path / "new").iterdir())
    with pytest.raises(longstraw.UserError, match="not an empty folder"):
        longstraw.export_run(result.output_dir, model_folder)


def test_generate_takes_a_file_and_a_question(model_folder, tmp_path, capsys):
    (tmp_path / "doc.txt").write_bytes("One\r\ntwo".encode("utf-8-sig"))
    flags = ["--prompt_file=doc.txt", "--prompt=Why?", "--temperature=0", "--max_completion_length=5"]
    assert main(["generate", str(model_folder), *flags]) == 0
    wanted = longstraw.generate(model_folder, "One\ntwo\n\nWhy?", max_completion_length=5)
    assert capsys.readouterr().out == longstraw.errors.printable(wanted) + "\n"


def test_check_reports_and_loads_no_weights(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(opening, "load_weights", pytest.fail)
    record = {
        "input": "A text",
        "instructions": ["Q1", "Q1", "Q" * 600],
        "outputs": ["A", "A", "B"],
        "evaluation": "exam",
    }
    write_rows(tmp_path / "rows.jsonl", [record])
    flags = ["check", f"--model_name={model_folder}", "--train_data=rows.jsonl", "--max_completion_length=8"]
    assert main(flags) == 2
    said = capsys.readouterr()
    assert "3 examples in the leval layout" in said.out and "1 of 3 prompts are over" in said.err
    found = as_json(capsys, *flags, "--overlong=skip")
    data = found["data"]["train_data"]
    assert (found["examples"], found["layout"], data["duplicates"], data["overlong"]) == (2, "leval", 1, 1)
    assert found["prompt"].startswith("<s>[user]A text") and found["plan"]["fits"]
    assert list(found["trials"].values()) == [{"choice": {"right": 1, "wrong": 0, "empty": 0}}]
    (tmp_path / "flat.py").write_text("def flat(completions): return [1] * len(completions)")
    found = as_json(capsys, "check", "--train_data=rows.jsonl", "--reward=flat.py:flat")
    assert found["examples"] == 3 and "cannot tell a right answer" in found["warnings"][0]


def test_train_tries_the_reward_before_the_weights_load(train, monkeypatch):
    monkeypatch.setattr(opening, "load_weights", pytest.fail)
    with pytest.raises(longstraw.UserError, match=r"IndexError.*an empty response"):
        train(lambda completions: [len(text[0]) for text in completions], check_reward=True)


def test_rows_may_be_given_in_python(settings_for_tiny):
    trainer = longstraw.LongStrawTrainer(longstraw.LongStrawConfig(**settings_for_tiny))
    result = trainer.train([{"prompt": "a", "answer": "x"}], eval_data=[{"prompt": "b", "answer": "zebra"}])
    assert (result.config.train_data, result.reward_after) == ("<python>", 0)


def test_eval_takes_other_columns_than_the_runs_and_a_reward_that_prints(train, model_folder, tmp_path, capsys):
    (tmp_path / "loud.py").write_text("def loud(completions):\n    print('hi')\n    return [1] * len(completions)\n")
    own = write_rows(tmp_path / "own.jsonl", [{"q": "Why?"}])
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    run = train(model=model, train_data=own, prompt_column="q", num_steps=1)[1].output_dir
    flags = ["--eval_data=rows.jsonl", "--reward=loud.py:loud", "--json"]
    capsys.readouterr()
    assert main(["eval", str(run), *flags]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["results"][0]["examples"] == 4 and "from a model in memory" in printed.err
