"""Work that a step saves, against the same step without the saving."""

import random

import pytest
from peft import LoraConfig

from longstraw.objectives.reference import ReferenceReader
from longstraw.specs import sizes
from longstraw.state.tiers.base import Usage
from tests.tiny import read_rows, relative_error, saved, tiny_model, varied, write_rows

DOCUMENT_TOKENS = 200


@pytest.fixture
def questions(tmp_path):
    """Three questions on each of two documents, which take turns."""
    documents = ["".join(random.Random(seed).choices("abcdef ", k=DOCUMENT_TOKENS - 1)) + "." for seed in range(2)]
    rows = [{"context": documents[i % 2], "question": f"{i}: {'why ' * i}?", "answer": "x"} for i in range(6)]
    return str(write_rows(tmp_path / "questions.jsonl", rows))


def metrics(result):
    return read_rows(result.output_dir / "metrics.jsonl")


def completions(result, name="samples.jsonl"):
    return [(line["row"], line["completion_ids"]) for line in read_rows(result.output_dir / name)]


@pytest.mark.default_cases("plain")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta": 0.1, "num_iterations": 2, "family": "qwen3_5_text"},
        {"beta": 0.1, "scale_rewards": "batch", "capsule_ratio": 0, "sample_batch_size": 8, "lora_rank": 0},
    ],
    ids=["plain", "hybrid with KL", "collected first"],
)
def test_sharing_documents_gives_the_same_responses_and_gradient(
    train, questions, step_gradients, monkeypatch, settings
):
    settings = {"train_data": questions, "prompts_per_step": 6, "chunk_size": 64, "learning_rate": 1e-4, **settings}
    settings["model_name"] = saved(tiny_model(settings.pop("family", "llama")))
    shared = train(**settings)[1]
    monkeypatch.setitem(sizes.LEAST_SHARED_TOKENS, False, 10**6)
    apart = train(**settings | {"sample_batch_size": 4, "kept_tokens": 0})[1]
    assert completions(shared) == completions(apart)
    for found, wanted in zip(step_gradients[:2], step_gradients[2:], strict=True):
        assert relative_error(found, wanted) < 1e-4
    ours, theirs = metrics(shared)[0], metrics(apart)[0]
    assert theirs["tokens/swept"] - ours["tokens/swept"] >= 4 * DOCUMENT_TOKENS
    assert ours["tokens/kept"] == (0 if "capsule_ratio" in settings else ours["tokens/swept"])


def test_questions_per_document_puts_them_into_one_step(train, questions):
    _, result = train(train_data=questions, questions_per_document=3, num_steps=2, chunk_size=64)
    assert (result.config.prompts_per_step, result.config.sample_batch_size) == (3, 12)
    assert all(line["tokens/read"] < 2 * DOCUMENT_TOKENS < line["prompt_tokens"] for line in metrics(result))


def test_eval_during_training_holds_no_more_state_than_was_planned(train, tmp_path, monkeypatch):
    rows = [{"prompt": f"{i} " * 150, "answer": "x"} for i in range(6)]
    data, peaks, restart = str(write_rows(tmp_path / "long.jsonl", rows)), [], Usage.restart
    monkeypatch.setattr(Usage, "restart", lambda usage: peaks.append(usage.peak_bytes["device"]) or restart(usage))
    _, result = train(train_data=data, eval_data=data, num_steps=1, chunk_size=128)
    assert 0 < peaks[0] <= metrics(result)[0]["memory/tier/device_bytes"]


def test_eval_reads_each_document_once_and_answers_the_same(train, questions, monkeypatch):
    model, tokens = tiny_model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))
    settings = {"eval_data": questions, "num_steps": 1, "learning_rate": 0, "lora_rank": 0, "chunk_size": 64}
    shared = train(model=model, **settings)[1]
    assert sum(tokens) < 2 * 4 * DOCUMENT_TOKENS + 300  # it scores before and after
    monkeypatch.setitem(sizes.LEAST_SHARED_TOKENS, False, 10**6)
    apart = train(model=model, sample_batch_size=1, **settings)[1]
    assert completions(shared, "generations.jsonl") == completions(apart, "generations.jsonl")


@pytest.mark.parametrize("bias", ["none", "all"])
def test_the_reference_reads_a_document_once_unless_its_weights_move(
    train, questions, step_gradients, monkeypatch, bias
):
    def run():
        model = tiny_model("qwen2", lora=LoraConfig(target_modules=["v_proj"], bias=bias))
        return train(model=model, train_data=questions, beta=1.0, num_steps=4, shuffle_dataset=False, chunk_size=64)[1]

    read_whole = [line["tokens/reference"] > DOCUMENT_TOKENS for line in metrics(run())]
    assert read_whole == [True, True, bias == "all", bias == "all"]
    monkeypatch.setattr(ReferenceReader, "_take_document", lambda *_: None)
    run()
    assert relative_error(step_gradients[3], step_gradients[7]) < 1e-3


def test_a_flat_group_draws_more_from_the_same_read(train, step_gradients):
    def late(seen):
        def reward(completion_ids):
            seen.extend(completion_ids)
            places = range(len(seen) - len(completion_ids), len(seen))
            return [value * (place >= 8) for place, value in zip(places, varied(completion_ids), strict=True)]

        return reward

    _, grown = train(late([]), num_steps=1, max_extra_generations=99)
    _, whole = train(late([]), num_steps=1, num_generations=12)
    assert completions(grown) == completions(whole) and relative_error(*step_gradients) < 1e-4
    (line,) = metrics(grown)
    assert (line["completions/extra"], line["reward"], line["tokens/read"]) == (8, 0, line["prompt_tokens"] - 1)
    assert metrics(train(late([]), num_steps=1, max_extra_generations=3)[1])[0]["completions/extra"] == 3


def test_a_sampled_run_sweeps_a_share_and_repeats(train, questions, step_gradients):
    runs = [train(train_data=questions, gradient="sampled", num_steps=3, chunk_size=8)[1] for _ in range(2)]
    assert step_gradients[2].equal(step_gradients[5])
    swept, read = (sum(line[f"tokens/{name}"] for line in metrics(runs[0])) for name in ("swept", "read"))
    assert 0.1 < swept / read < 0.4


def test_sparse_sampling_is_corrected_unless_that_is_turned_off(train, questions, step_gradients):
    settings = {"train_data": questions, "sparse_sampling_tokens": 128, "num_steps": 1, "chunk_size": 64}
    runs = [train(**settings, importance_sampling_correction=choice)[1] for choice in (None, True, False)]
    assert metrics(runs[0])[0]["sampling/sampling_logp_difference/mean"] > 1e-3
    assert step_gradients[0].equal(step_gradients[1]) and relative_error(*step_gradients[1:]) > 1e-3
