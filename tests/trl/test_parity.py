"""The same arguments, given to TRL's trainer and to ours, give the same gradients and the same logs."""

import copy

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import longstraw.trl
from tests.pairs import PAIRS, as_chats, with_implicit_prompt
from tests.tiny import perturbed, read_rows, relative_error, varied

ARGUMENTS = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
# With Adam's usual epsilon, rounding in a gradient near zero would move the two models apart by a whole step.
ARGUMENTS |= {"learning_rate": 0.01, "adam_epsilon": 0.01, "max_steps": 3, "per_device_train_batch_size": 3}
CHATS = list(map(as_chats, PAIRS))


def lora():
    return LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj", "down_proj"], task_type="CAUSAL_LM")


@pytest.fixture
def compare(model_folder, step_gradients):
    def run(name, rows, adapter="new", own=None, given=None, for_theirs=lambda run: {}, skip=(), **arguments):
        arguments = {**ARGUMENTS, "train_sampling_strategy": "sequential", **arguments}
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(model_folder)
        if adapter == "trained":
            model = perturbed(get_peft_model(model, lora()), 0.03)

        def trainer(package, **extra):
            return getattr(package, f"{name}Trainer")(
                model=copy.deepcopy(model),
                args=getattr(trl, f"{name}Config")(package.__name__, **arguments),
                train_dataset=Dataset.from_list(rows),
                processing_class=AutoTokenizer.from_pretrained(model_folder),
                peft_config=lora() if adapter == "new" else None,
                **copy.deepcopy(given or {}),
                **extra,
            )

        ours = trainer(longstraw.trl, longstraw={"chunk_size": 32, "check_reward": name != "GRPO", **(own or {})})
        start = copy.deepcopy(ours.model.state_dict())
        ours.train()
        theirs = trainer(trl, **for_theirs(ours.result.output_dir))
        theirs.model.load_state_dict(start, strict=False)
        theirs.train()

        steps = theirs.state.global_step
        assert ours.state.global_step == steps and len(step_gradients) == 2 * steps
        for found, wanted in zip(step_gradients[:steps], step_gradients[steps:], strict=True):
            assert relative_error(found, wanted) < 1e-4
        for found, wanted in zip(ours.state.log_history[:-1], theirs.state.log_history[:-1], strict=True):
            for metric in wanted.keys() - set(skip) if skip != "all" else ("learning_rate", "step", "loss"):
                assert found[metric] == pytest.approx(wanted[metric], rel=1e-3, abs=1e-4), metric
        return ours

    return run


@pytest.mark.default_cases("sigmoid", "hinge in chunks", "ipo on chats", "implicit chats from an adapter", "moving")
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        pytest.param(PAIRS, {}, id="sigmoid"),
        pytest.param(PAIRS, {"loss_type": "hinge", "beta": 0.3, "own": {"replay_tokens": 16}}, id="hinge in chunks"),
        pytest.param(CHATS, {"loss_type": "ipo", "own": {"replay_batch_size": 1}}, id="ipo on chats"),
        pytest.param(list(map(with_implicit_prompt, PAIRS)), {}, id="implicit strings"),
        pytest.param(
            list(map(with_implicit_prompt, CHATS)), {"adapter": "trained"}, id="implicit chats from an adapter"
        ),
        pytest.param(PAIRS, {"max_length": 110, "adapter": None}, id="cut"),
        pytest.param(PAIRS, {"adapter": None, "sync_ref_model": True, "ref_model_sync_steps": 1}, id="moving"),
    ],
)
def test_dpo(compare, rows, options):
    compare("DPO", rows, **options)


def test_dpo_with_a_reference_of_its_own_and_accumulation(compare, model_folder):
    reference = perturbed(AutoModelForCausalLM.from_pretrained(model_folder), 0.02)
    compare("DPO", PAIRS, None, given={"ref_model": reference}, gradient_accumulation_steps=2, skip="all")


def completions(pairs):
    return [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]


TOKENS = [{"input_ids": list(range(5, 9 + row)), "completion_mask": [0, 0, 1] + [1] * (1 + row)} for row in range(6)]


@pytest.mark.default_cases("completions", "whole chats, cut", "text", "tokens")
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        pytest.param(
            completions(CHATS), {"num_train_epochs": 1.5, "max_steps": -1, "warmup_steps": 1}, id="completions"
        ),
        pytest.param(completions(PAIRS), {"completion_only_loss": False}, id="prompts too"),
        pytest.param(
            [{"messages": row["prompt"] + row["chosen"]} for row in CHATS], {"max_length": 40}, id="whole chats, cut"
        ),
        pytest.param(
            [{"body": pair["prompt"]} for pair in PAIRS],
            {
                "dataset_text_field": "body",
                "lr_scheduler_type": "cosine_with_min_lr",
                "lr_scheduler_kwargs": {"min_lr_rate": 0.3},
            },
            id="text",
        ),
        pytest.param(
            [{"word": pair["chosen"]} for pair in PAIRS],
            {"given": {"formatting_func": lambda row: row["word"] * 2}},
            id="formatted",
        ),
        pytest.param(TOKENS, {"completion_only_loss": True, "adapter": None}, id="tokens"),
    ],
)
def test_sft(compare, rows, options):
    compare("SFT", rows, skip=("entropy", "mean_token_accuracy"), **options)


def test_grpo_counts_its_batches_as_trl_does_and_keeps_an_adapter_in_the_reference(compare, model_folder, monkeypatch):
    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)

    def our_responses(run):
        samples, tokenizer = iter(read_rows(run / "samples.jsonl")), AutoTokenizer.from_pretrained(model_folder)

        def rollout(texts, _trainer):
            ids = [next(samples)["completion_ids"] for _ in texts]
            return {"prompt_ids": tokenizer(texts).input_ids, "completion_ids": ids, "logprobs": None}

        return {"rollout_func": rollout}

    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "steps_per_generation": 4}
    sampling = {"num_generations": 4, "max_completion_length": 8, "shuffle_dataset": False, "beta": 0.3, "max_steps": 2}
    rows = [{"prompt": pair["prompt"]} for pair in PAIRS[:4]]
    ours = compare("GRPO", rows, "trained", None, {"reward_funcs": varied}, our_responses, "all", **batches, **sampling)
    assert (ours.config.prompts_per_step, ours.config.steps_per_generation, ours.config.seed) == (2, 2, 42)
