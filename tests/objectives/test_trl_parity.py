"""Whole runs beside TRL's `GRPOTrainer`, which is handed the responses that we sampled.

TRL computes its own rewards, advantages, masks, old and reference log-probabilities, loss and update.
"""

import copy

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from longstraw.objectives.grpo.losses import LOSS_TYPES
from tests.tiny import as_optimizer_sees, random_ids, read_rows, relative_error, stock_logprobs, varied, write_rows

# With Adam's usual epsilon, rounding in a gradient near zero would move the two models apart by a whole step.
SHARED = {
    "num_generations": 4,
    "max_completion_length": 8,
    "num_iterations": 2,
    "learning_rate": 0.03,
    "adam_epsilon": 0.01,
    "max_grad_norm": 0,
    "lr_scheduler_type": "constant",
    "shuffle_dataset": False,
}
NOT_COMPARED = {"step", "epoch", "grad_norm"}  # TRL logs no norm when it does not clip


def sometimes(completion_ids, **_):
    return [None if i % 4 == 1 else sum(ids) / 300 for i, ids in enumerate(completion_ids)]


def flat_on_row_1(prompts, completion_ids, **_):
    return [1.0 if "Row 1" in p else score for p, score in zip(prompts, varied(completion_ids), strict=True)]


@pytest.fixture
def compare(train, settings_for_tiny, model_folder, step_gradients, tmp_path, monkeypatch):
    # TRL deals a batch's responses out to its steps at random. Ours keeps each group whole, as this does.
    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)

    def run(reward_funcs=(varied,), lora=True, prompts=2, steps=4, skip=(), **settings):
        settings = {**SHARED, **settings}
        torch.manual_seed(0)
        ours = AutoModelForCausalLM.from_pretrained(model_folder)
        theirs = copy.deepcopy(ours)
        adapter = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
        if lora:
            ours = get_peft_model(ours, copy.deepcopy(adapter))
        start = copy.deepcopy(ours.state_dict())
        _, result = train(
            list(reward_funcs), ours, lora_rank=4 * lora, prompts_per_step=prompts, num_steps=steps, **settings
        )
        samples = iter(read_rows(result.output_dir / "samples.jsonl"))
        tokenizer = AutoTokenizer.from_pretrained(model_folder)

        def our_responses(texts, _trainer):
            completion_ids = [next(samples)["completion_ids"] for _ in texts]
            return {"prompt_ids": tokenizer(texts).input_ids, "completion_ids": completion_ids, "logprobs": None}

        arguments = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
        trainer = GRPOTrainer(
            theirs,
            list(reward_funcs),
            GRPOConfig(tmp_path, per_device_train_batch_size=4 * prompts, max_steps=steps, **arguments, **settings),
            Dataset.from_list(read_rows(tmp_path / "rows.jsonl")),
            processing_class=tokenizer,
            peft_config=adapter if lora else None,
            rollout_func=our_responses,
        )
        trainer.model.load_state_dict(start)
        trainer.train()

        assert len(step_gradients) == 2 * steps
        for found, wanted in zip(step_gradients[:steps], step_gradients[steps:], strict=True):
            assert relative_error(found, wanted) < 1e-4
        metrics = read_rows(result.output_dir / "metrics.jsonl")
        if "steps_per_generation" in settings:  # TRL logs a whole batch's responses at its first step
            skip = {name for name in trainer.state.log_history[0] if not name.startswith(("loss", "kl", "clip"))}
        for found, wanted in zip(metrics, trainer.state.log_history, strict=False):
            for name in wanted.keys() - NOT_COMPARED - {"step_time", *skip}:
                assert found[name] == pytest.approx(wanted[name], rel=1e-3, abs=1e-4), name
        return metrics

    return run


@pytest.mark.default_cases(
    "dapo-no KL", "bnpo-no KL", "grpo-KL", "dr_grpo-no KL", "luspo-KL", "cispo-no KL", "sapo-no KL", "vespo-KL"
)
@pytest.mark.parametrize("beta", [0.0, 0.3], ids=["no KL", "KL"])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_each_loss_type_at_two_iterations_of_two_prompts(compare, loss_type, beta):
    metrics = compare(loss_type=loss_type, beta=beta, **({"epsilon_high": 1.1} if loss_type == "cispo" else {}))
    # The comparison means little unless lengths differ, clipping bites and the policy leaves its reference.
    assert metrics[0]["completions/min_length"] < metrics[0]["completions/max_length"]
    assert all(0 < metrics[1].get(name, 0.5) < 1 for name in ("clip_ratio/region_mean", "cispo_clip_ratio"))
    assert not beta or metrics[2]["kl"] > 0.01


@pytest.mark.default_cases("one prompt and iteration", "two-sided clipping", "optimizer")
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"prompts": 1, "num_iterations": 1}, id="one prompt and iteration"),
        pytest.param({"scale_rewards": "batch"}, id="batch scaling"),
        pytest.param({"scale_rewards": "batch", "beta": 0.3}, id="batch scaling with KL"),
        pytest.param({"scale_rewards": "batch", "loss_type": "sapo", "prompts": 1}, id="batch scaling with sapo"),
        pytest.param({"scale_rewards": "none"}, id="no scaling"),
        pytest.param({"importance_sampling_level": "sequence", "epsilon": 0.05, "beta": 0.3}, id="sequence level"),
        pytest.param({"importance_sampling_level": "sequence", "loss_type": "luspo"}, id="sequence level with luspo"),
        pytest.param({"importance_sampling_level": "sequence", "loss_type": "cispo"}, id="sequence level with cispo"),
        pytest.param({"epsilon": 0.1, "epsilon_high": 0.28, "delta": 1.15}, id="two-sided clipping"),
        pytest.param({"temperature": 0.7, "beta": 0.3, "use_bias_correction_kl": False}, id="temperature and plain KL"),
        pytest.param({"mask_truncated_completions": True}, id="truncated masked"),
        pytest.param(
            {"mask_truncated_completions": True, "loss_type": "grpo", "beta": 0.3}, id="truncated masked with grpo"
        ),
        pytest.param({"lora": False, "beta": 0.3, "learning_rate": 0.005}, id="all weights"),
        pytest.param({"reward_funcs": [varied, sometimes], "reward_weights": [0.2, 1.5]}, id="weighted rewards"),
        pytest.param({"reward_funcs": [sometimes]}, id="missing rewards"),
        # At 0.2 the one other group is all clipped. A flat group is not read again only to measure its entropy.
        pytest.param({"reward_funcs": [flat_on_row_1], "epsilon": 0.9, "skip": ["entropy"]}, id="flat group"),
        pytest.param({"reward_funcs": [flat_on_row_1], "beta": 0.3}, id="flat group with KL"),
        pytest.param(
            {"max_grad_norm": 0.05, "weight_decay": 0.5, "lr_scheduler_type": "cosine", "warmup_steps": 1},
            id="optimizer",
        ),
    ],
)
def test_each_setting(compare, settings):
    compare(**settings)


@pytest.mark.default_cases("dapo", "bnpo with batch scaling", "grpo with batch scaling and KL")
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"num_iterations": 1}, id="dapo"),
        pytest.param({"loss_type": "bnpo", "scale_rewards": "batch"}, id="bnpo with batch scaling"),
        pytest.param({"loss_type": "grpo", "scale_rewards": "batch", "beta": 0.3}, id="grpo with batch scaling and KL"),
        pytest.param(  # at the usual epsilon, every token of the third step is clipped
            {"loss_type": "dr_grpo", "prompts": 1, "scale_rewards": "batch", "epsilon": 0.5},
            id="dr_grpo, one prompt",
        ),
        pytest.param({"loss_type": "cispo", "epsilon_high": 1.1, "temperature": 0.7}, id="cispo"),
    ],
)
def test_steps_per_generation(compare, settings):
    metrics = compare(steps_per_generation=2, **settings)
    assert metrics[1].get("clip_ratio/region_mean", metrics[1].get("cispo_clip_ratio")) > 0  # it has an older policy


ADAPTIVE = {"use_adaptive_entropy": True, "entropy_coef": 0.2, "entropy_coef_delta": 0.3, "entropy_coef_max": 0.6}
TWO_REWARDS = {"reward_funcs": [flat_on_row_1, sometimes], "reward_weights": [0.2, 1.5]}
# Normalized, one response's advantage is 0 but for rounding, whose sign decides whether its tokens count as clipped.
CLIP_RATIOS = [f"clip_ratio/{name}" for name in ("region_mean", "low_mean", "low_min", "high_mean", "high_max")]
NORMALIZED = {"multi_objective_aggregation": "normalize_then_sum"}
SYNCED = {"lora": False, "beta": 0.5, "learning_rate": 0.005, "sync_ref_model": True, "ref_model_sync_steps": 2}


@pytest.mark.default_cases("bonus", "adaptive bonus and quantile", "normalized", "off-policy mask", "moving reference")
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"entropy_coef": 0.5, "temperature": 0.7, "reward_funcs": [flat_on_row_1]}, id="bonus"),
        pytest.param({"entropy_coef": 0.5, "loss_type": "grpo"}, id="bonus with grpo"),
        pytest.param({"entropy_coef": 0.5, "scale_rewards": "batch"}, id="bonus with batch scaling"),
        pytest.param({"entropy_coef": 0.5, "steps_per_generation": 2}, id="bonus with two parts"),
        pytest.param({**ADAPTIVE, "entropy_target": 9, "top_entropy_quantile": 0.4}, id="adaptive bonus and quantile"),
        pytest.param({**ADAPTIVE, "entropy_target": 0, "entropy_coef_min": 0.1}, id="adaptive bonus that falls"),
        pytest.param({"top_entropy_quantile": 0.3, "beta": 0.3}, id="quantile with KL"),
        pytest.param({**NORMALIZED, **TWO_REWARDS, "skip": CLIP_RATIOS}, id="normalized"),
        pytest.param({**NORMALIZED, "scale_rewards": "none", "beta": 0.3}, id="normalized with KL"),
        pytest.param({"off_policy_mask_threshold": 0.02, "epsilon": 0.9}, id="off-policy mask"),
        pytest.param({**SYNCED, "ref_model_mixup_alpha": 0.8}, id="moving reference"),
        pytest.param({**SYNCED, "ref_model_sync_steps": 1, "steps_per_generation": 2}, id="moving with two parts"),
    ],
)
def test_entropy_terms_masks_and_a_moving_reference(compare, settings):
    compare(**settings)


@pytest.mark.default_cases("dapo-sequence_mask", "vespo-token_mask")
@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
@pytest.mark.parametrize("loss_type", ["dapo", "vespo"])
def test_each_correction_for_the_sampler(train, model_folder, step_gradients, tmp_path, loss_type, mode):
    """The row brings responses whose log-probabilities are off by so much that both limits bite."""
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    prompt, responses = torch.tensor(tokenizer("A prompt").input_ids), random_ids(12).view(4, 3)
    gaps = torch.tensor([[0.1, 0.05, -0.1], [0.5, 0.1, 0.1], [-0.6, 0.0, -0.1], [-0.1, 0.1, -0.1]])
    sampled = torch.stack([stock_logprobs(model, prompt, ids).detach() for ids in responses]) - gaps
    row = {"prompt": "A prompt", "completion_ids": responses.tolist(), "logprobs": sampled.tolist()}
    row["rewards"] = [1, 0, 2, 5]
    limits = {
        "importance_sampling_mode": mode,
        "importance_sampling_clip_min": 0.7,
        "importance_sampling_clip_max": 1.4,
    }
    settings = {"loss_type": loss_type, "max_grad_norm": 0, "num_generations": 4}
    data = str(write_rows(tmp_path / "supplied.jsonl", [row]))
    train(None, train_data=data, lora_rank=0, num_steps=1, **settings, **limits)

    arguments = GRPOConfig(
        tmp_path, use_cpu=True, bf16=False, **settings, **{f"vllm_{k}": v for k, v in limits.items()}
    )
    trainer = GRPOTrainer(model, varied, arguments, Dataset.from_list([{"prompt": "a"}]), processing_class=tokenizer)
    trainer.use_vllm, trainer.current_gradient_accumulation_steps = True, 1
    rewards = torch.tensor(row["rewards"]).float()
    inputs = {"prompt_ids": prompt.expand(4, -1), "completion_ids": responses, "sampling_per_token_logps": sampled}
    inputs |= {f"{part}_mask": torch.ones_like(inputs[f"{part}_ids"]) for part in ("prompt", "completion")}
    inputs |= {
        "advantages": (rewards - rewards.mean()) / (rewards.std() + 1e-4),
        "num_items_in_batch": torch.tensor(12),
    }
    trainer.compute_loss(trainer.model.train(), inputs).backward()
    assert relative_error(step_gradients[0], as_optimizer_sees(model)) < 1e-4
