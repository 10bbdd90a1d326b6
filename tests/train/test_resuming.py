import errno
import json
import pickle
import random
import shutil
import threading
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM

from longstraw import LongStrawConfig, LongStrawTrainer, UserError, evaluate_run, run_status
from longstraw.engine.tree import PromptTree
from longstraw.monitor.terminal import Terminal
from longstraw.records.manifest import saved_steps
from longstraw.train.checkpoint import journal, writer
from longstraw.train.loop import Loop
from longstraw.train.optimizer import Optimizer
from tests.runs import outcome, record
from tests.tiny import read_rows, saved, tiny_model, varied, write_rows


def noisy(fails_at=None, calls=None):
    calls = [] if calls is None else calls

    def reward(completion_ids, trainer_state, log_metric, log_extra):
        calls.append(trainer_state.global_step)
        if len(calls) == fails_at:
            raise OSError("the judge is down")
        log_metric("seen", trainer_state.epoch)
        log_extra("notes", [{(1, 2): float("nan")}] * len(completion_ids))
        return [value + random.random() + torch.rand(()).item() for value in varied(completion_ids)]

    return reward


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.default_cases("cosine schedule")
@pytest.mark.parametrize(
    "settings",
    [
        {"lr_scheduler_type": "cosine", "warmup_steps": 2, "weight_decay": 0.1, "compress_checkpoints": True},
        {"lora_rank": 0, "dtype": "bfloat16", "beta": 0.1},
        {"dtype": "float16", "gradient": "sampled"},
        {"num_iterations": 2, "beta": 0.1, "scale_rewards": "batch"},
        {"eval_data": "rows.jsonl", "eval_steps": 2, "max_eval_samples": 1},
        {"quantization": "nf4"},
    ],
    ids=["cosine schedule", "all weights in bfloat16", "sampled in float16", "two iterations", "evaluation", "nf4"],
)
def test_a_run_that_failed_resumes_bit_for_bit_and_asks_no_reward_twice(train, settings):
    settings, calls, later_calls = {"num_steps": 6, "prompts_per_step": 2, **settings}, [], []
    train(noisy(calls=calls), output_dir="whole", **settings)
    with pytest.raises(UserError, match="the judge is down"):
        train(noisy(fails_at=6), output_dir="cut", **settings)
    train(noisy(calls=later_calls), output_dir="cut", resume=True, **settings)
    assert outcome("cut") == outcome("whole")
    assert later_calls == calls[5:]
    assert (record("cut")["status"], len(record("cut")["resumes"])) == ("finished", 1)
    assert not list(Path("cut/journal").iterdir())


def test_it_resumes_between_the_iterations_on_one_batch(train):
    settings = {"num_iterations": 3, "beta": 0.1, "prompts_per_step": 2}
    train(noisy(), output_dir="whole", num_steps=5, **settings)
    for steps in (1, 2, 5):
        train(noisy(), output_dir="cut", num_steps=steps, resume=True, **settings)
    assert outcome("cut") == outcome("whole")


def test_the_references_stored_documents_change_no_bit(train, tmp_path):
    rows = [{"prompt": "Once upon a time. " * 14 + end} for end in ("\n\nWhy?", f"\n\n{'So. ' * 20}\n\nHow?")]
    settings = {"train_data": write_rows(tmp_path / "long.jsonl", rows), "beta": 1.0, "shuffle_dataset": False}
    train(output_dir="whole", num_steps=2, **settings)
    for steps in (1, 2):
        train(output_dir="cut", num_steps=steps, resume=True, **settings)
    assert outcome("cut") == outcome("whole")


def test_steps_since_the_checkpoint_are_redone_without_sampling_or_scoring(train, monkeypatch):
    train(noisy(), output_dir="whole", num_steps=5)
    with monkeypatch.context() as patch, pytest.raises(UserError):
        patch.setattr(Loop, "_save_last_step", lambda self: self.checkpoints.wait())
        train(noisy(fails_at=5), output_dir="cut", num_steps=5, save_steps=3)
    Path("cut/checkpoints/step-000004.partial").mkdir()
    for name in ("metrics.jsonl", "samples.jsonl", "journal/000005.jsonl", "ledger.jsonl"):
        with Path("cut", name).open("a") as file:
            file.write('{"step": 5, "cut sh')
    monkeypatch.setattr(PromptTree, "sample", lambda *_: pytest.fail("it sampled again"))
    train(noisy(calls=(calls := [])), output_dir="cut", num_steps=5, resume=True)
    assert outcome("cut") == outcome("whole") and calls == [4]
    assert [path.name for path in sorted(Path("cut/checkpoints").iterdir())] == ["step-000003", "step-000005"]


def test_a_journal_that_cannot_be_written_stops_nothing(train, monkeypatch, capsys):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(journal, "sync", full)
    train()
    assert "would sample and score again" in capsys.readouterr().err


def test_a_fault_in_showing_a_step_still_saves_it(train, monkeypatch):
    monkeypatch.setattr(Terminal, "show_step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(output_dir="run", save_steps=0)
    assert saved_steps(Path("run")) == [1]


def test_another_frozen_adapter_matrix_or_reward_file_is_refused(train):
    def model(scale):
        found = tiny_model(lora=True)
        next(p for name, p in found.named_parameters() if "lora_A" in name).requires_grad_(False).mul_(scale)
        return found

    for name in ("sums.py", "other_sums.py"):
        Path(name).write_text("def score(completion_ids): return list(map(sum, completion_ids))")
    train(None, model(1), output_dir="run", reward="sums.py:score")
    for scale, reward, message in ((2, "sums.py:score", "began from"), (1, "other_sums.py:score", "reward was")):
        with pytest.raises(UserError, match=message):
            train(None, model(scale), output_dir="run", reward=reward, resume=True)


def test_with_no_checkpoint_the_journal_still_gives_the_same_run(train, monkeypatch):
    train(noisy(), output_dir="whole", num_steps=4)
    with monkeypatch.context() as patch, pytest.raises(UserError):
        patch.setattr(writer.Checkpoints, "save", lambda *_: None)
        train(noisy(fails_at=4), output_dir="cut", num_steps=4)
    second = Path("cut/journal/000002.jsonl")
    second.write_text(second.read_text().replace('"totals": [', '"totals": [1'))
    train(noisy(calls=(calls := [])), output_dir="cut", num_steps=4, resume=True)
    assert calls == [1, 2, 3] and outcome("cut") == outcome("whole")
    assert run_status("cut").ledger.seconds["lost"] > 0


def test_the_folder_alone_says_how_to_go_on(train, settings_for_tiny):
    settings = {"reward": "contains", "lora_rank": 2, "beta": 0.1, "chunk_size": "auto"}
    settings["eval_data"] = settings_for_tiny["train_data"]
    train(None, output_dir="whole", num_steps=3, eval_steps=1, **settings)
    first = train(None, output_dir="cut", num_steps=1, eval_steps=1, **settings)[1]
    result = LongStrawTrainer().train(output_dir="cut", resume=True, num_steps=3)
    assert outcome("cut") == outcome("whole") and result.reward_before == first.reward_before
    assert LongStrawTrainer().train(output_dir="cut", resume=True).reward_after == result.reward_after
    assert outcome("cut") == outcome("whole")
    with pytest.raises(UserError, match=r"num_steps is 2, but .* has done 3"):
        LongStrawTrainer().train(output_dir="cut", resume=True, num_steps=2)


@pytest.mark.default_cases("all weights")
@pytest.mark.parametrize("lora_rank", [0, 4], ids=["all weights", "lora"])
def test_one_trainer_resumes_its_own_run(train, lora_rank):
    train(output_dir="whole", num_steps=3, lora_rank=lora_rank)
    trainer, _ = train(output_dir="cut", num_steps=1, lora_rank=lora_rank)
    trainer.train(resume=True, num_steps=3)
    assert outcome("cut") == outcome("whole")


def test_a_reference_that_was_trained_in_place_is_refused(train):
    trainer, _ = train(output_dir="run", lora_rank=0, beta=0.1)
    with pytest.raises(UserError, match="not those that the run began from"):
        trainer.train(resume=True, num_steps=3)


def test_derived_sizes_are_reused_unless_they_are_set(train):
    train(output_dir="run", num_steps=1, chunk_size=8)
    assert train(output_dir="run", num_steps=2, chunk_size="auto", resume=True)[1].config.chunk_size == 8
    assert train(output_dir="run", num_steps=3, chunk_size=32, resume=True)[1].config.chunk_size == 32


def test_a_change_that_would_alter_the_run_is_refused_with_the_difference(train, settings_for_tiny, tmp_path):
    train(output_dir="run")
    before, rows = files("run"), read_rows(tmp_path / "rows.jsonl")
    other = tiny_model()
    other.generation_config.eos_token_id = list(range(1, 40))
    other.model.norm.weight.data[0] += 1
    changes = {
        "learning_rate was 0.01 and is 0.5": {"learning_rate": 0.5},
        "had 4 rows and has 3": {"train_data": write_rows(tmp_path / "a.jsonl", rows[:3])},
        "b.jsonl, line 4": {"train_data": write_rows(tmp_path / "b.jsonl", [*rows[:3], {**rows[3], "answer": "y"}])},
        "c.jsonl, line 1": {"train_data": write_rows(tmp_path / "c.jsonl", rows[::-1])},
        "not those that the run began from": {"model_name": str(saved(other, "other"))},
        "rms_norm_eps was": {"model_name": str(saved(tiny_model(rms_norm_eps=0.01), "third"))},
        "pad_token_id was": {"model_name": str(saved(tiny_model(pad_token_id=7), "fourth"))},
        "reward was": {"reward_funcs": noisy()},
    }
    for message, change in changes.items():
        with pytest.raises(UserError, match=message):
            train(output_dir="run", resume=True, num_steps=3, **change)
        assert files("run") == before
    shutil.copytree(settings_for_tiny["model_name"], "moved")
    moved = write_rows(tmp_path / "moved.jsonl", [dict(reversed(row.items())) for row in rows])
    train(output_dir="run", resume=True, num_steps=3, model_name="moved", train_data=moved, memory_budget="20GiB")


def test_a_run_with_no_step_starts_afresh_on_new_settings(train):
    train(noisy(), output_dir="whole", seed=1, lora_rank=2)
    with pytest.raises(UserError, match="the judge is down"):
        train(noisy(fails_at=1), output_dir="cut", resume=True)
    train(noisy(), output_dir="cut", resume=True, seed=1, lora_rank=2)
    assert outcome("cut") == outcome("whole")


@pytest.mark.default_cases("cut state")
@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("state/__0_0.distcp", lambda content: content[:-9], "bytes, not"),
        ("adapter_model.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        ("checkpoint.json", lambda content: content.replace(b'"updates": 3', b'"updates": 4'), "checksum"),
        ("checkpoint.json", lambda content: b"", "cannot be read"),
    ],
    ids=["cut state", "flipped bit in the adapter", "edited manifest", "empty manifest"],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(train, capsys, name, spoil, message):
    train(output_dir="whole", num_steps=4)
    train(output_dir="cut", num_steps=3, save_steps=1)
    path = Path("cut/checkpoints/step-000003", name)
    path.write_bytes(spoil(path.read_bytes()))
    if not name.startswith("state"):
        with pytest.raises(UserError, match="is damaged"):
            evaluate_run("cut/checkpoints/step-000003", eval_data="rows.jsonl", max_completion_length=4, base=False)
    capsys.readouterr()
    train(output_dir="cut", num_steps=4, resume=True)
    printed = capsys.readouterr().err
    assert f"step-000003 is damaged: {name}" in printed and message in printed and "after step 2" in printed
    assert outcome("cut") == outcome("whole")
    assert {path.name for path in Path("cut/set-aside").iterdir()} == {"step-000003.1", "final.1"}


@pytest.mark.parametrize("name", ["checkpoints/step-000002/checkpoint.json", "run.json"])
def test_a_newer_format_is_refused(train, name):
    path = train(output_dir="run", save_steps=1)[1].output_dir / name
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 2}))
    before = files("run")
    with pytest.raises(UserError, match=r"in format 2.* Use a newer longstraw"):
        train(output_dir="run", resume=True, num_steps=3)
    assert files("run") == before


def test_resuming_loads_no_pickle_of_the_index(train, monkeypatch):
    train(output_dir="run")
    monkeypatch.setattr(pickle, "load", lambda *_: pytest.fail("a pickle was loaded"))
    train(output_dir="run", resume=True, num_steps=3)


def test_a_full_disk_leaves_the_last_checkpoint_whole_and_training_goes_on(train, monkeypatch, capsys):
    train(output_dir="whole", num_steps=4)
    train(output_dir="cut", num_steps=1)
    before = files("cut/checkpoints")

    def full(_tensor, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="the judge is down"):
        patch.setattr(torch, "save", full)

        def varied_until_step_4(completion_ids, trainer_state):
            assert trainer_state.global_step < 3, "the judge is down"
            return varied(completion_ids)

        varied_until_step_4.__name__ = "varied"
        train(varied_until_step_4, output_dir="cut", num_steps=4, resume=True, save_steps=1, save_total_limit=1)
    assert "No space left on device. The last whole one is of step 1" in capsys.readouterr().err
    assert files("cut/checkpoints") == before
    train(output_dir="cut", num_steps=4, resume=True)
    assert outcome("cut") == outcome("whole")


def test_the_last_few_and_the_best_are_kept(train):
    def best_at_step_1(completion_ids, trainer_state):
        return [value + 100 * (trainer_state.global_step == 1) for value in varied(completion_ids)]

    settings = {"eval_data": "rows.jsonl", "eval_steps": 1, "save_total_limit": 2, "output_dir": "run", "resume": True}
    for steps in (1, 5):
        train(best_at_step_1, num_steps=steps, **settings)
    assert saved_steps(Path("run")) == [1, 4, 5]
    assert json.loads(Path("run/best.json").read_text())["path"] == "checkpoints/step-000001"


def test_the_next_step_waits_for_the_weights_and_runs_beside_the_rest_of_a_slow_save(train, monkeypatch):
    wanted = train(num_steps=1, output_dir="short")[1].output_dir / "checkpoints/step-000001"
    is_in_next_step, save_weights, save_state = threading.Event(), writer.Resaver.save, writer.Learner.save_state
    events = []

    def slow_weights(self, folder):
        is_in_next_step.wait(1)
        save_weights(self, folder)
        events.append("weights")

    def late_state(self, *arguments):
        assert is_in_next_step.wait(60)
        threading.Event().wait(0.3)
        save_state(self, *arguments)
        events.append("state")

    def reward(completion_ids, trainer_state):
        if trainer_state.global_step:
            events.append("next step")
            is_in_next_step.set()
        return varied(completion_ids)

    monkeypatch.setattr(writer.Resaver, "save", slow_weights)
    monkeypatch.setattr(writer.Learner, "save_state", late_state)
    train(reward, output_dir="run", save_steps=1)
    assert events[:3] == ["weights", "next step", "state"]
    for path in (wanted / "adapter_model.safetensors", *wanted.rglob("*.distcp")):
        assert Path("run", path.relative_to(wanted.parent.parent)).read_bytes() == path.read_bytes()
    assert AutoPeftModelForCausalLM.from_pretrained("run/checkpoints/step-000001")


def test_saving_leaves_the_callers_config_as_it_was(train):
    model = tiny_model()
    train(model=model, lora_rank=0, num_steps=1)
    assert (model.config.dtype, model.config.architectures) == (tiny_model().config.dtype, None)


@pytest.mark.parametrize(("mtbf", "steps"), [("1000y", [1, 4]), ("0.000001s", [1, 2, 3, 4])])
def test_auto_saves_once_to_measure_and_then_by_the_mtbf(train, mtbf, steps):
    assert saved_steps(train(num_steps=4, mtbf=mtbf, save_total_limit=None)[1].output_dir) == steps


def test_an_update_that_fails_halfway_is_not_saved(train, monkeypatch):
    update = Optimizer._update

    def fails_second(self, rate):
        update(self, rate)
        assert self.state()["updates"] < 2

    monkeypatch.setattr(Optimizer, "_update", fails_second)
    with pytest.raises(AssertionError):
        train(output_dir="run", save_steps=0)
    assert saved_steps(Path("run")) == []
    log = Path("run/train.log").read_text()
    assert "in fails_second" in log and log.endswith("exit code 1\n")


def test_resume_needs_a_folder_and_leaves_a_users_files(settings_for_tiny, train):
    with pytest.raises(UserError, match="output_dir is not set"):
        LongStrawTrainer(LongStrawConfig(**settings_for_tiny)).train(resume=True)
    Path("config.yaml").write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        train(output_dir=".", resume=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_later_save_writes_what_peft_does(train, dtype):
    for steps in (1, 0):
        train(output_dir=f"every-{steps}", save_steps=steps, dtype=dtype)
    direct, by_peft = (
        {path.name: path.read_bytes() for path in Path(name, "checkpoints/step-000002").glob("adapter_*")}
        for name in ("every-1", "every-0")
    )
    assert direct == by_peft and len(direct) == 2


def test_a_run_keeps_the_date_that_its_chat_template_wrote_on_its_first_day(train, monkeypatch):
    class Tomorrow(datetime):
        @classmethod
        def now(cls):
            return datetime.now() + timedelta(days=1)

        @classmethod
        def today(cls):
            return cls.now().date()

    rows = write_rows(Path("chats.jsonl"), [{"prompt": [{"role": "user", "content": "Hi"}]}])
    dated = {"chat_template": "{{ strftime_now('%d %b %Y') }}{{ messages[0].content }}"}
    train(train_data=str(rows), chat_template_kwargs=dated, output_dir="run", num_steps=1)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Tomorrow)
    monkeypatch.setattr("longstraw.data.conversation.template.date", Tomorrow)
    _, result = train(train_data=str(rows), chat_template_kwargs=dated, output_dir="run", resume=True)
    assert len(read_rows(result.output_dir / "metrics.jsonl")) == 2
    recorded = yaml.safe_load((result.output_dir / "config.yaml").read_text())["chat_template_date"]
    assert recorded < Tomorrow.today().isoformat()
