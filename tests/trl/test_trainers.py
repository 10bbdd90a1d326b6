"""The methods of TRL's trainers: resuming, evaluating, saving and uploading."""

import math
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from datasets import Dataset
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, TrainerCallback

import longstraw.trl
from longstraw import UserError
from longstraw.trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from tests.episodes import ROWS, by_length, save_calling_model
from tests.pairs import PAIRS
from tests.runs import outcome
from tests.tiny import perturbed, read_rows

ARGUMENTS = {"use_cpu": True, "bf16": False, "learning_rate": 1e-2, "per_device_train_batch_size": 2, "max_steps": 4}
TEXTS = Dataset.from_list([{"text": pair["prompt"]} for pair in PAIRS])


class StopAfterTwo(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 2


def test_a_stopped_run_resumes_with_its_history_and_its_model_is_saved_for_stock_peft(model_folder):
    def trainer(folder, *callbacks):
        args = DPOConfig(folder, **ARGUMENTS, logging_steps=2, eval_strategy="steps", eval_steps=0.5)
        data, adapter = Dataset.from_list(PAIRS), LoraConfig(r=2, use_rslora=True)
        return DPOTrainer(str(model_folder), None, args, None, data, data, callbacks=callbacks, peft_config=adapter)

    whole, stopped, resumed = trainer("whole"), trainer("run", StopAfterTwo), trainer("run")
    assert whole.evaluate()["eval_loss"] == pytest.approx(math.log(2))
    wanted = whole.train()
    with pytest.raises(UserError, match="resumes from the last checkpoint"):
        stopped.train(resume_from_checkpoint=True)
    assert stopped.train().global_step == 2
    with pytest.raises(UserError, match="resumes from the last checkpoint"):
        resumed.train(resume_from_checkpoint="whole/checkpoints/step-000002")
    assert resumed.train(resume_from_checkpoint="run/checkpoints/step-000002")[:2] == wanted[:2]
    assert outcome("run") == outcome("whole")

    def losses(each):
        return [(line["step"], line.get("loss"), line.get("eval_loss")) for line in each.state.log_history]

    assert losses(resumed) == losses(whole) and [step for step, *_ in losses(whole)] == [0, 2, 2, 4, 4, 4]
    assert resumed.evaluate(metric_key_prefix="test")["test_loss"] == pytest.approx(losses(whole)[-2][2], rel=1e-4)
    resumed.save_model()
    resumed.save_metrics("train", wanted.metrics)
    resumed.save_state()
    resumed.create_model_card(tags=["mine"])
    assert "mine" in ModelCard.load("run/README.md").data.tags and Path("run/trainer_state.json").exists()
    assert AutoPeftModelForCausalLM.from_pretrained("run").active_peft_config.use_rslora


def test_evaluate_scores_the_model_in_memory(model_folder):
    model = perturbed(AutoModelForCausalLM.from_pretrained(model_folder))  # no folder has these weights
    args = SFTConfig("run", **ARGUMENTS | {"max_steps": 1}, eval_strategy="epoch")
    trainer = SFTTrainer(model, args, None, TEXTS, {"only": TEXTS}, peft_config=LoraConfig(r=2))
    trainer.train()
    in_the_run = trainer.state.log_history[-2]["eval_only_loss"]
    assert trainer.evaluate()["eval_only_loss"] == pytest.approx(in_the_run, rel=1e-5)


def test_early_stopping_follows_one_of_several_held_out_sets(model_folder):
    options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "b_loss", "greater_is_better": True}
    args = SFTConfig("run", **ARGUMENTS, **options, logging_first_step=True)
    held_out = {"a": TEXTS.select([0]), "b": TEXTS}
    trainer = SFTTrainer(str(model_folder), args, None, TEXTS, held_out, callbacks=[EarlyStoppingCallback(2)])
    assert trainer.train().global_step == 3 and trainer.state.best_global_step == 1  # the first step overshoots
    assert [line["step"] for line in trainer.state.log_history if "loss" in line] == [1]
    assert trainer.config.lora_rank == 0 and Path("run/final/model.safetensors").exists()


def test_only_the_model_and_its_card_are_uploaded_and_the_token_reaches_no_file(model_folder, monkeypatch):
    uploads = []

    class StandIn:
        def __init__(self, token):
            assert token == "hf_s3cr3t"

        def create_repo(self, name, private, exist_ok):
            assert private and exist_ok
            return SimpleNamespace(repo_id=f"me/{name.rpartition('/')[2]}")

        def upload_folder(self, repo_id, folder_path, commit_message, revision):
            AutoModelForCausalLM.from_pretrained(folder_path)
            uploads.append(({path.name for path in folder_path.iterdir()}, ModelCard.load(folder_path / "README.md")))
            return SimpleNamespace(repo_url=SimpleNamespace(repo_id=repo_id))

    monkeypatch.setattr("longstraw.trl.publishing.HfApi", StandIn)
    args = SFTConfig("run", **ARGUMENTS, push_to_hub=True, hub_token="hf_s3cr3t", hub_private_repo=True)
    trainer = SFTTrainer(str(model_folder), args, train_dataset=TEXTS)
    trainer.train()
    trainer.save_model("saved")
    trainer.push_to_hub(dataset_name="some/data", tags="mine")
    assert len(uploads) == 3 and trainer.hub_model_id == "me/run"
    names, card = uploads[2]
    assert not names & {"samples.jsonl", "config.yaml", "metrics.jsonl"} and str(model_folder) not in str(card)
    assert (card.data.datasets, card.data.tags) == (["some/data"], ["longstraw", "sft", "mine"])
    assert not [path for path in Path().rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]


def test_a_tool_may_set_an_alarm_as_it_may_in_trl(tmp_path):
    def add(a: int, b: int) -> int:
        """Add.

        Args:
            a: One.
            b: Two.
        """
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # only the main thread can
        return a + b

    args = GRPOConfig("run", **ARGUMENTS | {"max_steps": 1}, num_generations=2, max_completion_length=200)
    args.per_device_train_batch_size = args.generation_batch_size = 8
    model = str(save_calling_model(tmp_path / "model"))
    GRPOTrainer(model, by_length, args, Dataset.from_list(ROWS), tools=[add]).train()
    samples = read_rows(Path("run/samples.jsonl"))
    results = {message["content"] for each in samples for message in each["messages"] if message["role"] == "tool"}
    assert results & {"3", "34"} and not any("main thread" in result for result in results)


def test_what_would_replace_a_part_of_the_loop_is_refused(model_folder):
    with pytest.raises(UserError, match="data_collator cannot be given"):
        SFTTrainer(str(model_folder), data_collator=list)
    with pytest.raises(UserError, match="overrides TRL's compute_loss"):
        type("Mine", (type("Mixin", (), {"compute_loss": print}), GRPOTrainer), {"train": print, "helper": print})
    with pytest.raises(AttributeError, match="Import KTOTrainer from trl"):
        longstraw.trl.KTOTrainer  # noqa: B018
