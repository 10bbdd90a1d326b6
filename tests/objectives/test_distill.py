"""`distill`, beside TRL's `DistillationTrainer` and plain autograd."""

from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DistillationConfig, DistillationTrainer

from longstraw import LongStrawConfig, LongStrawTrainer, UserError, check_run, evaluate_run, generate, plan_run
from longstraw.data.row import Row
from longstraw.data.teacher_prompts import as_teacher_sees
from tests.pairs import TAUGHT
from tests.runs import outcome
from tests.tiny import as_optimizer_sees, read_rows, relative_error, saved, tiny_model, tiny_tokenizer, write_rows

PROMPTS = [{"prompt": row["teacher_prompt"]} for row in TAUGHT]


@pytest.fixture
def job(model_folder):
    teacher = saved(tiny_model("qwen3_5_text", hidden_size=48), "teacher")
    settings = {"objective": "distill", "model_name": str(model_folder), "teacher_model_name": teacher}
    settings |= {"train_data": str(write_rows(Path("rows.jsonl"), PROMPTS)), "device": "cpu", "dtype": "float32"}
    settings |= {"num_steps": 1, "prompts_per_step": 4, "max_completion_length": 8, "chunk_size": 32}
    return settings | {"lora_rank": 0, "max_grad_norm": 0, "learning_rate": 1e-2}


def train(job, **changes):
    return LongStrawTrainer(LongStrawConfig(**job | changes)).train()


@pytest.mark.parametrize(
    ("beta", "changes"), [(1.0, {}), (0.0, {"replay_tokens": 4}), (0.3, {"temperature": 0.7, "num_generations": 3})]
)
def test_the_gradient_is_trls(job, step_gradients, monkeypatch, beta, changes):
    monkeypatch.setattr("longstraw.engine.logprobs.LOGITS_PER_BLOCK", 1000)  # a few tokens
    run = train(job, beta=beta, **changes).output_dir
    samples, tokenizer = read_rows(run / "samples.jsonl"), AutoTokenizer.from_pretrained(job["model_name"])
    args = DistillationConfig("theirs", use_cpu=True, bf16=False, beta=beta, temperature=changes.get("temperature", 1))
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(job[name]) for name in ("model_name", "teacher_model_name")
    )
    theirs = DistillationTrainer(
        student, teacher, args, train_dataset=Dataset.from_list(PROMPTS), processing_class=tokenizer
    )

    tokens, loss = torch.tensor(sum(len(sample["completion_ids"]) for sample in samples)), 0
    assert len({len(sample["completion_ids"]) for sample in samples}) > 1
    for sample in samples:
        ids = {"prompt": tokenizer(PROMPTS[sample["row"]]["prompt"]).input_ids, "completion": sample["completion_ids"]}
        inputs = {f"{part}_ids": torch.tensor([own]) for part, own in ids.items()}
        inputs |= {f"{part}_mask": torch.ones(1, len(own), dtype=torch.long) for part, own in ids.items()}
        loss += theirs.compute_loss(theirs.model.train(), inputs | {"num_items_in_batch": tokens})
    loss.backward()
    assert relative_error(step_gradients[0], as_optimizer_sees(student)) < 1e-4
    assert read_rows(run / "metrics.jsonl")[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_a_student_teaches_itself_from_the_teachers_prompt(job, step_gradients):
    write_rows(Path("rows.jsonl"), TAUGHT)
    samples = read_rows(train(job, teacher_model_name=None).output_dir / "samples.jsonl")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(job["model_name"]), tiny_tokenizer()

    def logprobs(prompt, response):
        return (
            model(torch.tensor([tokenizer(prompt).input_ids + response[:-1]]))
            .logits[0, -len(response) :]
            .log_softmax(-1)
        )

    divergences = []
    for sample in samples:
        student, teacher = (logprobs(prompt, sample["completion_ids"]) for prompt in TAUGHT[sample["row"]].values())
        divergences.append((student.exp() * (student - teacher.detach())).sum(-1))
    torch.cat(divergences).mean().backward()
    assert relative_error(step_gradients[0], as_optimizer_sees(model)) < 1e-4


def test_a_teachers_string_takes_the_place_of_the_last_question():
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Why?"}]
    row = as_teacher_sees(Row(0, "", chat, {"Teacher_Prompt": "Since it is so, why?"}))
    assert row.prompt == [chat[0], {"role": "user", "content": "Since it is so, why?"}]


def test_it_learns_resumes_exactly_and_its_run_is_scored_and_answers(job):
    job |= {
        "eval_data": "rows.jsonl",
        "eval_steps": 2,
        "num_steps": 4,
        "lora_rank": 8,
        "num_generations": 2,
        "output_dir": "run",
    }
    train(job, output_dir="whole")
    train(job, num_steps=2)
    result = train(job, resume=True)
    assert outcome("run") == outcome("whole")
    assert result.loss_after < result.loss_before
    assert evaluate_run("run", base=False, device="cpu").results[0]["loss"] == pytest.approx(
        result.loss_after, rel=1e-3
    )
    assert isinstance(generate("run", "Hello", device="cpu"), str)


def test_plan_counts_the_teachers_weights_state_and_time(job):
    small, large = (
        plan_run(**job | {"teacher_model_name": saved(tiny_model(num_hidden_layers=layers), f"teacher-{layers}")})
        for layers in (2, 12)
    )
    weights = [sum(each.nbytes for each in tiny_model(num_hidden_layers=layers).parameters()) for layers in (2, 12)]
    assert large.parts["weights"] - small.parts["weights"] == pytest.approx(weights[1] - weights[0], rel=0.1)
    assert large.tiers["state"]["device"] > small.tiers["state"]["device"]
    assert large.phases["reference"].flops > 3 * small.phases["reference"].flops
    assert not check_run(**job).problems


def swapped_tokens():
    folder = Path(saved(tiny_model(), "other"))
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(
        text.replace('"x":', '"@@":').replace('"y":', '"x":').replace('"@@":', '"y":')
    )
    return {"teacher_model_name": str(folder)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"teacher_model_name": saved(tiny_model(vocab_size=300), "other")}, "a vocabulary of 300 tokens"),
        (swapped_tokens, "has another vocabulary: its token .* is 'y'"),
        (lambda: {"teacher_model_name": saved(tiny_model(max_position_embeddings=64), "other")}, "takes 64 tokens"),
        (lambda: {"teacher_model_name": None}, "distill needs a teacher"),
        (lambda: {"beta": 2}, "from 0, the forward KL, to 1"),
    ],
)
def test_an_unsuitable_teacher_is_named_before_the_weights_load(job, monkeypatch, changes, message):
    monkeypatch.setattr("longstraw.train.trainer.load_on_all_ranks", None)
    with pytest.raises(UserError, match=message):
        train(job, **changes())
