"""`dpo`: its rows, its reference and what it shares. `tests/trl/test_parity.py` compares its gradient with TRL's."""

import csv
import json
import math
from pathlib import Path

import pytest

from longstraw import LongStrawConfig, LongStrawTrainer, UserError, check_run, evaluate_run, plan_run
from longstraw.data.supervised.pairs import Pair, PairEncoder, Pairs
from tests.pairs import DOCUMENT, PAIRS, as_chats, with_implicit_prompt
from tests.runs import outcome
from tests.tiny import read_rows, saved, tiny_model, tiny_tokenizer, write_rows


@pytest.fixture
def job(model_folder):
    rows = str(write_rows(Path("pairs.jsonl"), PAIRS))
    settings = {"objective": "dpo", "model_name": str(model_folder), "train_data": rows, "device": "cpu"}
    return settings | {"dtype": "float32", "chunk_size": 32, "batch_size": 3, "num_steps": 3, "learning_rate": 1e-2}


def train(job, **changes):
    return LongStrawTrainer(LongStrawConfig(**job | changes)).train()


def read(rows, **settings):
    config = LongStrawConfig(**{"objective": "dpo", "max_context_length": 512, **settings})
    pairs = Pairs(rows, "train_data", config, PairEncoder(tiny_tokenizer(), config), lambda share: None)
    decode = tiny_tokenizer().decode
    return [tuple(decode(ids.tolist()) for ids in vars(Pair.from_arrays(each)).values()) for each in pairs]


def test_the_prompt_is_read_and_swept_once_for_both_sides_and_a_document_once_for_its_questions(job):
    result = train(job, batch_size=2, num_steps=1, shuffle_dataset=False)
    (metrics,) = read_rows(result.output_dir / "metrics.jsonl")
    distinct = 1 + len(DOCUMENT) + len("first") + len("second")  # each prompt's last token is replayed
    assert metrics["tokens/read"] == metrics["tokens/swept"] == metrics["tokens/reference"] == distinct
    assert (result.config.beta, result.config.loss_type) == (0.1, "sigmoid")


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 0, "sync_ref_model": True, "ref_model_sync_steps": 2}])
def test_it_resumes_exactly(job, changes):
    job |= {**changes, "eval_data": "pairs.jsonl", "eval_steps": 1, "num_steps": 4, "output_dir": "run"}
    train(job, output_dir="whole")
    train(job, num_steps=3)
    result = train(job, resume=True)
    assert outcome("run") == outcome("whole")
    assert changes or result.loss_after < result.loss_before == pytest.approx(math.log(2))


@pytest.mark.parametrize("start", ["model", "adapter", "all weights, with YaRN"])
def test_the_reference_is_the_model_that_the_run_began_from_also_in_eval(job, start):
    if start == "adapter":
        job["model_name"] = str(train(job, num_steps=1).output_dir)
    result = train(
        job,
        eval_data="pairs.jsonl",
        num_steps=1,
        **({"lora_rank": 0, "max_context_length": 2048} if "YaRN" in start else {}),
    )
    evaluation = evaluate_run(result.output_dir, device="cpu")
    assert result.loss_before == pytest.approx(math.log(2)) == evaluation.base[0]["loss"]
    assert evaluation.results[0]["loss"] == pytest.approx(result.loss_after, abs=1e-4) != result.loss_before


def test_an_adapter_that_begins_by_changing_the_base_stays_in_the_reference(job):
    result = train(job, num_steps=1, peft_config={"r": 2, "init_lora_weights": "pissa"})
    assert read_rows(result.output_dir / "metrics.jsonl")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_the_plan_counts_a_short_prompt_with_each_completion():
    rows = [
        {"prompt": "p" * 40, "chosen": "a", "rejected": "bb"},
        {"prompt": "p" * 99, "chosen": "a" * 9, "rejected": "b"},
    ]
    config = LongStrawConfig(objective="dpo", max_context_length=512)
    pairs = Pairs(rows, "train_data", config, PairEncoder(tiny_tokenizer(), config), lambda share: None)
    assert (pairs.longest_prompt, pairs.longest_replayed(8), pairs.longest_replayed(64)) == (100, 10, 43)


def test_each_form_of_a_row_gives_the_same_pair():
    pair, chat = PAIRS[2], as_chats(PAIRS[2])
    assert read([pair]) == read([with_implicit_prompt(pair)]) == [("<s>Hi", " there</s>", " you</s>")]
    whole = with_implicit_prompt(chat)
    with Path("pairs.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([["Chosen", "Rejected"], map(json.dumps, whole.values())])
    sharegpt = {name: {"from": "gpt", "value": pair[name]} for name in ("chosen", "rejected")}
    forms = [whole, {**whole, "prompt": "Hi"}, {**whole, "prompt": None}, {**chat, "prompt": "Hi"}]
    forms.append({**pair, "prompt": chat["prompt"]})
    for form in (*forms, {"conversations": [{"from": "human", "value": "Hi"}], **sharegpt}):
        assert read([form]) == read([chat]) == read("pairs.csv")


def test_sides_with_no_prompt_must_begin_alike():
    with pytest.raises(UserError, match="do not begin with the same prompt"):
        read([{"chosen": "yes", "rejected": "no"}])


def test_a_long_pair_is_cut_only_as_the_settings_say():
    (cut,) = read(PAIRS[:1], max_context_length=120, overlong="truncate_middle")
    assert cut[0].endswith("first?") and cut[1:] == read(PAIRS[:1])[0][1:] and len(cut[0]) < len(DOCUMENT)
    assert read(PAIRS[1:4], truncation_length=7) == [("<s>Hi", " the", " you"), ("<s>Good", " m", " r")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rejected": " there"}, "are the same"),
        ({"rejected": " there</s>"}, "give the same tokens"),
        ({"chosen": ""}, "'chosen' is empty"),
        ({"rejected": " "}, "'rejected' has no response"),
        ({"rejected": [{"role": "assistant", "content": ""}]}, "'rejected' has no response"),
        ({"prompt": None, "chosen": "It is 4.", "rejected": "It is 5."}, "'prompt' is empty"),
    ],
)
def test_a_faulty_pair_is_named_before_the_weights_load(job, monkeypatch, change, message):
    monkeypatch.setattr("longstraw.train.trainer.load_on_all_ranks", None)
    write_rows(Path("pairs.jsonl"), [PAIRS[0], {**PAIRS[2], **change}])
    with pytest.raises(UserError, match=f"pairs.jsonl.*2.*{message}"):
        train(job)


@pytest.mark.parametrize(
    ("row", "prompt_column", "name"),
    [
        ({"Conversations": None}, None, "conversations"),
        ({"input": {"text": None}}, "input.text", "input.text"),
        ({"input": None}, "input.text", "input.text"),
        ({}, "input", "input"),
    ],
)
def test_a_chance_common_start_never_stands_in_for_an_empty_prompt(row, prompt_column, name):
    with pytest.raises(UserError, match=f"'{name}' is empty"):
        read([{**row, "chosen": "It is 4.", "rejected": "It is 5."}], prompt_column=prompt_column)


def test_check_shows_a_pair_and_plan_counts_a_reference_of_its_own(job):
    assert "Chosen: [[ yes</s>]]" in str(check_run(**job))
    wide = saved(tiny_model(hidden_size=64), "wide")
    references = ({"reference_adapter": False}, {"ref_model_name": wide})
    plans = [plan_run(**job, max_completion_length=8, **reference) for reference in references]
    weights = sum(weight.nbytes for weight in tiny_model(hidden_size=64).parameters())
    assert plans[1].parts["weights"] - plans[0].parts["weights"] > 0.9 * weights
    assert list(plans[0].phases) == ["read", "reference", "replay", "sweep", "update"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss_type": "grpo"}, "the losses of dpo are"),
        ({"beta": 0}, "no gradient"),
        ({"sync_ref_model": True}, "lora_rank"),
    ],
)
def test_settings_that_make_no_sense_are_refused(job, changes, message):
    with pytest.raises(UserError, match=message):
        train(job, **changes)
