import copy
import gc
import json
import math
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from longstraw import LongStrawConfig, LongStrawTrainer, UnsupportedModelError, UserError, layer_plan
from longstraw.models.load import opening
from tests.tiny import (
    random_ids,
    read_rows,
    relative_error,
    tiny_config,
    tiny_model,
    tiny_tokenizer,
    varied,
    write_rows,
)

IDS = random_ids(12)[None]


def high_tokens(completion_ids, **_):
    return [sum(token > 180 for token in ids) / 8 for ids in completion_ids]


def logits(model):
    return model(input_ids=IDS).logits


def without_clocks(lines):
    return [{k: v for k, v in line.items() if not k.startswith(("time/", "memory/"))} for line in lines]


@pytest.mark.default_cases("cpu-float32-8")
@pytest.mark.parametrize(
    ("dtype", "lora_rank"), [("float32", 8), ("bfloat16", 0), ("bfloat16", 8), ("float16", 0), ("float16", 8)]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_training_raises_the_reward(train, settings_for_tiny, device, dtype, lora_rank):
    _, result = train(
        high_tokens,
        eval_data=settings_for_tiny["train_data"],
        device=device,
        dtype=dtype,
        lora_rank=lora_rank,
        num_steps=30,
        num_generations=8,
        chunk_size=64,
    )
    assert result.reward_before < 0.5 and result.reward_after > 0.8


def test_the_run_folder(train, settings_for_tiny, tmp_path):
    _, result = train(num_steps=None, prompts_per_step=3, chunk_size="auto", eval_data=settings_for_tiny["train_data"])
    folder = result.output_dir
    assert folder.parent == tmp_path / "runs"
    resolved = result.config
    assert (resolved.num_steps, resolved.chunk_size, resolved.lora_alpha, resolved.max_context_length) == (
        2,
        512,
        32,
        512,
    )

    record = json.loads((folder / "run.json").read_text())
    assert (record["format_version"], record["status"]) == (1, "finished")
    # A CUDA build has a suffix such as +cu130 in `__version__`, but not in its package's metadata.
    assert record["versions"]["torch"] in (torch.__version__, torch.__version__.partition("+")[0])
    assert record["command"] and record["hardware"]["device"] and record["started"] <= record["ended"]

    metrics, samples = read_rows(folder / "metrics.jsonl"), read_rows(folder / "samples.jsonl")
    assert [line["step"] for line in metrics] == [1, 2]
    assert [sample["step"] for sample in samples] == [1] * 12 + [2] * 4
    assert {sample["row"] for sample in samples} == {0, 1, 2, 3}
    assert [sample["reward"] for sample in samples] == varied([sample["completion_ids"] for sample in samples])
    last = metrics[1]
    assert last["reward"] == sum(sample["reward"] for sample in samples[12:]) / 4
    assert last["prompt_tokens"] == 1 + len(read_rows(tmp_path / "rows.jsonl")[samples[-1]["row"]]["prompt"])
    per_token = layer_plan(tiny_config()).state_bytes_per_token(4)
    assert last["memory/state_bytes_per_rank"] == (last["prompt_tokens"] - 1) * per_token
    assert last["memory/peak_bytes"] > 10**8
    assert 0 < sum(last[f"time/{phase}"] for phase in ("read", "sample", "replay", "sweep")) < last["time/step"]
    assert [(line["step"], line["examples"], line["reward"]) for line in read_rows(folder / "evals.jsonl")] == [
        (0, 4, result.reward_before),
        (2, 4, result.reward_after),
    ]


def test_stock_peft_loads_final_with_its_own_keys_and_scores_the_same(train, settings_for_tiny, model_folder, tmp_path):
    trainer, result = train(eval_data=settings_for_tiny["train_data"], num_steps=3)
    final = result.output_dir / "final"
    loaded, tokenizer = AutoPeftModelForCausalLM.from_pretrained(final), AutoTokenizer.from_pretrained(final)
    assert torch.equal(logits(loaded), logits(trainer.model))
    assert not torch.allclose(logits(loaded), logits(AutoModelForCausalLM.from_pretrained(model_folder)))

    prompts = [tokenizer(row["prompt"], return_tensors="pt").input_ids for row in read_rows(tmp_path / "rows.jsonl")]
    answers = [loaded.generate(input_ids=ids, max_new_tokens=8)[0, ids.size(1) :].tolist() for ids in prompts]
    assert sum(varied(answers)) / 4 == result.reward_after

    stock = get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), LoraConfig(target_modules="all-linear"))
    stock.save_pretrained(tmp_path / "stock")
    assert load_file(final / "adapter_model.safetensors").keys() == load_file("stock/adapter_model.safetensors").keys()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_stock_transformers_loads_final_with_its_tied_weights_and_scaled_rope(train, tmp_path, dtype):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
    tiny_model(tie_word_embeddings=True, rope_parameters=rope).save_pretrained("yarn")
    tiny_tokenizer().save_pretrained("yarn")
    trainer, result = train(model_name="yarn", lora_rank=0, dtype=dtype)
    loaded = AutoModelForCausalLM.from_pretrained(result.output_dir / "final", dtype=dtype)
    assert torch.equal(logits(loaded), logits(trainer.model))
    assert loaded.config.rope_parameters["rope_type"] == "yarn"
    assert {tensor.dtype for tensor in load_file(result.output_dir / "final/model.safetensors").values()} == {
        torch.float32
    }


def test_gpt2_trains_with_lora(train):
    tiny_model("gpt2").save_pretrained("gpt2")
    tiny_tokenizer().save_pretrained("gpt2")
    trainer, result = train(model_name="gpt2")
    assert read_rows(result.output_dir / "metrics.jsonl")[1]["grad_norm"] > 0
    assert torch.equal(
        logits(AutoPeftModelForCausalLM.from_pretrained(result.output_dir / "final")), logits(trainer.model)
    )


def test_the_seed_decides_the_run_bit_for_bit(train):
    first, again, other = (train(seed=seed, num_steps=3)[1].output_dir for seed in (0, 0, 1))
    for name in ("samples.jsonl", "final/adapter_model.safetensors"):
        assert (first / name).read_bytes() == (again / name).read_bytes() != (other / name).read_bytes()
    assert without_clocks(read_rows(first / "metrics.jsonl")) == without_clocks(read_rows(again / "metrics.jsonl"))


def test_train_overrides_settings_for_one_run_and_a_second_goes_on_from_the_first(settings_for_tiny):
    trainer = LongStrawTrainer(LongStrawConfig(**{**settings_for_tiny, "train_data": None}), [varied, "contains"])
    first = trainer.train(train_data=settings_for_tiny["train_data"], num_steps=1)
    trained = logits(trainer.model)
    second = trainer.train(settings_for_tiny["train_data"], learning_rate=0)
    assert (first.config.num_steps, second.config.num_steps) == (1, 2)
    assert torch.equal(logits(AutoPeftModelForCausalLM.from_pretrained(second.output_dir / "final")), trained)
    for conflict in ({"lora_rank": 4}, {"dtype": "bfloat16"}, {"model_name": "another"}):
        with pytest.raises(UserError):
            trainer.train(settings_for_tiny["train_data"], **conflict)


def test_a_users_own_adapter_is_trained_as_it_is(settings_for_tiny):
    model = tiny_model(lora=LoraConfig(r=2, lora_alpha=3, target_modules=["v_proj"]))
    frozen = {name: p.requires_grad_(False).clone() for name, p in model.named_parameters() if "lora_A" in name}
    config = LongStrawConfig(**{**settings_for_tiny, "model_name": None, "beta": 0.1})
    with pytest.raises(UserError, match="Pass tokenizer="):
        LongStrawTrainer(config, varied, model).train()
    result = LongStrawTrainer(config, varied, model, tiny_tokenizer()).train()
    assert (result.config.lora_rank, result.config.lora_alpha) == (2, 3)
    assert all(torch.equal(model.get_parameter(name), before) for name, before in frozen.items())
    assert not any(model.get_parameter(name).requires_grad for name in frozen)


def test_a_failing_reward_leaves_the_weights_of_the_last_step_and_saves_them(train, model_folder, tmp_path):
    calls = []

    def flaky(**arguments):
        calls.append(1)
        return varied(**arguments) if len(calls) < 4 else [math.nan] * 4

    model = tiny_model(lora=True)
    wanted = logits(train(model=copy.deepcopy(model), prompts_per_step=2, num_steps=1)[0].model)
    with pytest.raises(UserError, match=r"flaky returned nan for .*rows.jsonl, line \d"):
        train(flaky, model, prompts_per_step=2, output_dir="failed")
    assert torch.equal(logits(model), wanted)
    assert all(p.grad is None for p in model.parameters())
    saved = PeftModel.from_pretrained(tiny_model(lora=True).unload(), "failed/checkpoints/step-000001")
    assert torch.equal(logits(saved), wanted)
    assert json.loads((tmp_path / "failed/run.json").read_text())["status"] == "failed"


def test_steps_that_are_not_finite_are_counted_and_then_stop_the_run(train, tmp_path, capsys):
    model = tiny_model(lora=True)
    before = logits(model)
    next(p for p in model.parameters() if p.requires_grad).register_hook(lambda gradient: gradient * math.inf)
    with pytest.raises(UserError, match="not finite 3 steps in a row"):
        train(model=model, num_steps=9, max_skipped_steps=3, output_dir="run")
    lines = read_rows(tmp_path / "run/metrics.jsonl")
    assert [(line["skipped_steps"], line["grad_norm"]) for line in lines] == [(1, None), (2, None), (3, None)]
    assert torch.equal(logits(model), before)
    assert "this step was skipped" in capsys.readouterr().err


def test_no_tensor_leaks_from_step_to_step(train):
    tensor_counts = []

    def census(**arguments):
        tensor_counts.append(sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects()))
        return varied(**arguments)

    gc.collect()
    gc.disable()
    try:
        train(census, num_steps=9, shuffle_dataset=False, beta=0.1, lora_rank=0, dtype="bfloat16")
    finally:
        gc.enable()
    assert tensor_counts[4] == tensor_counts[8]  # the reference keeps each row's state


def test_overlong_prompts_are_reported(train, capsys):
    train(max_context_length=48, overlong="skip")
    assert "2 of 4 prompts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_data": None}, "train_data is not set"),
        ({"model_name": None}, "model_name is not set"),
        ({"train_data": "none.jsonl"}, "does not exist"),
        ({"eval_data": "bare.jsonl"}, "no 'answer' column"),
        ({"train_data": "bare.jsonl"}, "No reward is set"),
        ({"reward": "none.py:f"}, "does not exist"),
        ({"reward_weights": [1, 2]}, "1 rewards but 2 reward_weights"),
        ({"model_name": "./nowhere"}, "is not a folder"),
        ({"model_name": "not a hub id"}, "Cannot find or read the model"),
        ({"model_name": "."}, "no config.json"),
        ({"model_name": "untokenized"}, "tokenizer"),
        ({"max_context_length": 30}, "prompts are over 22 tokens"),
        ({"model_name": "untokenized", "max_context_length": 513}, "only rotary positions can be extended"),
        ({"quantization": "nf4", "lora_rank": 0}, "4-bit weights cannot be trained"),
        ({"max_completion_length": 512}, "no room for a prompt"),
        ({"output_dir": "bare.jsonl/run"}, "not a writable folder"),
    ],
)
def test_mistakes_are_reported_before_the_weights_load(train, tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr(opening, "load_weights", lambda *_: pytest.fail("the weights were loaded"))
    write_rows(tmp_path / "bare.jsonl", [{"prompt": "a"}])
    tiny_config("gpt2").save_pretrained("untokenized")
    with pytest.raises(UserError, match=message):
        train(None, **changes)
    assert not (tmp_path / "runs").exists()


def test_an_unsupported_model_is_refused_from_its_config_alone(train):
    tiny_config("mamba").save_pretrained("mamba")
    with pytest.raises(UnsupportedModelError, match="state-space"):
        train(model_name="mamba")


def test_a_checkpoint_with_weights_missing_is_refused(train, model_folder):
    shutil.copytree(model_folder, "partial")
    weights = load_file(model_folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, "partial/model.safetensors")
    with pytest.raises(UserError, match=r"1 missing \(model.norm.weight\)"):
        train(model_name="partial")


def test_a_folder_that_holds_a_run_is_refused_and_untouched(train):
    folder = train(output_dir="run")[1].output_dir
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match="already holds a run"):
        train(output_dir="run")
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_a_model_left_with_bare_adapter_layers_is_refused(train, lora_rank):
    model = tiny_model()
    train(model=model)
    with pytest.raises(UserError, match="not a PeftModel"):
        train(model=model, lora_rank=lora_rank)


def test_a_model_that_could_not_be_saved_is_refused_before_training(train, tmp_path):
    model = tiny_model()
    model.generation_config.temperature = 0.6
    with pytest.raises(UserError, match="generation_config"):
        train(model=model, lora_rank=0)
    assert not (tmp_path / "runs").exists()


def test_updates_below_16_bit_rounding_survive_loading_saving_and_a_second_run(train, model_folder):
    def moved(folder):
        weights = [AutoModelForCausalLM.from_pretrained(path).lm_head.weight for path in (folder, model_folder)]
        return (weights[0] - weights[1]).abs().median().item()

    trainer, first = train(lora_rank=0, dtype="bfloat16", learning_rate=1e-6, num_steps=1)
    assert moved(first.output_dir / "final") == pytest.approx(1e-6, rel=0.05)
    assert moved(trainer.train().output_dir / "final") == pytest.approx(2e-6, rel=0.05)


def test_responses_longer_than_a_chunk_train_as_in_one_graph(train, step_gradients):
    for chunk_size in (64, 3):
        train(chunk_size=chunk_size, num_steps=1, lora_rank=0, dtype="float16", beta=0.1)
    assert relative_error(*step_gradients) < 0.02


def test_doubtful_data_gets_a_warning(train, tmp_path, capsys):
    (tmp_path / "data").mkdir()
    rows = write_rows(tmp_path / "data/eval.jsonl", [{"prompt": "Why?", "context": "Because."}])
    train(train_data=tmp_path / "data", eval_data=rows, num_steps=1)
    printed = capsys.readouterr().err
    assert "not held out" in printed and "The model never sees it" in printed


def test_a_run_with_no_finite_gradient_fails(train):
    with pytest.raises(UserError, match="not finite 2 steps in a row"):
        train(lambda completions: [1e40 * i for i in range(len(completions))], scale_rewards="none")


def test_the_tokenizer_may_be_a_folder(settings_for_tiny, model_folder):
    trainer = LongStrawTrainer(LongStrawConfig(**settings_for_tiny), varied, tokenizer=model_folder)
    trainer.train(num_steps=1)
    assert trainer.tokenizer.bos_token == "<s>"
