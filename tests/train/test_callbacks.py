"""Callbacks, a PEFT config and the model card, with `LongStrawTrainer`."""

from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from peft import IA3Config, LoraConfig, PeftConfig, PrefixTuningConfig
from transformers import TrainerCallback

from longstraw import LongStrawConfig, LongStrawTrainer, UserError, export_run, plan_run
from longstraw.records.manifest import verified
from tests.runs import outcome
from tests.tiny import read_rows, varied


class Listener(TrainerCallback):
    def __init__(self):
        self.events = []

    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step == 1
        control.should_evaluate = control.should_training_stop = state.global_step == 3

    def on_log(self, args, state, control, logs, **_):
        self.events.append(
            (next(name for name in ("reward", "eval_reward", "train_loss") if name in logs), state.global_step)
        )

    def on_save(self, args, state, control, checkpoint, **_):
        self.events.append(("save", verified(checkpoint)["step"]))

    def on_epoch_end(self, args, state, control, model, **_):
        self.events.append(("epoch", state.epoch))


def test_a_callback_hears_of_the_run_and_can_save_evaluate_and_stop_it(settings_for_tiny):
    settings = {"num_steps": 9, "prompts_per_step": 2, "save_steps": 0, "logging_steps": 2, "eval_data": "rows.jsonl"}
    listener = Listener()
    trainer = LongStrawTrainer(LongStrawConfig(**settings_for_tiny | settings), varied, callbacks=[listener])
    result = trainer.train(output_dir="run")
    assert listener.events == [
        ("eval_reward", 0),
        ("save", 1),
        ("epoch", 1),
        ("reward", 2),
        ("save", 3),
        ("eval_reward", 3),
        ("epoch", 1.5),
        ("train_loss", 3),
    ]
    rewards = [line["reward"] for line in read_rows(Path("run/metrics.jsonl"))]
    assert trainer.state.log_history[1]["reward"] == pytest.approx(sum(rewards[:2]) / 2) and len(rewards) == 3
    assert result.reward_after == trainer.state.log_history[2]["eval_reward"]

    export_run("run", "exported")
    card = ModelCard.load("exported/README.md")
    assert card.data.library_name == "peft" and str(Path.cwd().parent) not in str(card)
    assert "for 3 steps" in card.text and f"| {result.reward_before:.3f} | {result.reward_after:.3f} |" in card.text


@pytest.mark.default_cases("DoRA and a norm")
@pytest.mark.parametrize(
    "adapter",
    [
        pytest.param(
            LoraConfig(r=2, use_dora=True, target_modules={"q_proj", "up_proj"}, modules_to_save=["norm"]),
            id="DoRA and a norm",
        ),
        pytest.param(IA3Config(), id="IA3"),
    ],
)
def test_a_peft_config_makes_the_adapter_is_planned_and_is_resumed_from_the_folder(settings_for_tiny, adapter):
    config = LongStrawConfig(**settings_for_tiny, use_adaptive_entropy=True, entropy_target=9, entropy_coef_delta=0.3)
    trainer = LongStrawTrainer(config, varied, peft_config=adapter)
    trainer.train(output_dir="whole", num_steps=3)
    trained = sum(weight.nbytes for weight in trainer.model.parameters() if weight.requires_grad)
    assert plan_run(trainer.config).parts["optimizer"] == 3 * trained
    assert type(PeftConfig.from_pretrained("whole/final")) is type(adapter)
    LongStrawTrainer(config, varied, peft_config=adapter).train(output_dir="run")
    LongStrawTrainer(None, varied).train(output_dir="run", resume=True, num_steps=3)
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"peft_config": LoraConfig(target_modules=["nothing"])}, "peft_config cannot be used.*nothing"),
        ({"peft_config": PrefixTuningConfig(num_virtual_tokens=2)}, "prompt learning"),
        ({"callbacks": [print]}, "must be a transformers.TrainerCallback"),
    ],
)
def test_what_cannot_be_used_is_refused(settings_for_tiny, arguments, message):
    with pytest.raises(UserError, match=message):
        LongStrawTrainer(LongStrawConfig(**settings_for_tiny), varied, **arguments).train()
