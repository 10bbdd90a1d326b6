"""The verdicts on TRL's fields, for config objects and for recipes."""

import dataclasses
from pathlib import Path

import pytest
import trl
import yaml

from longstraw import UserError
from longstraw.cli.main import main
from longstraw.config.files import read_settings
from longstraw.trl.fields import Fields, defaults_of
from longstraw.trl.translation import translate
from longstraw.trl.verdicts import ALL_CONFIGS, RECIPES, VERDICTS, Kind, as_markdown, verdict_on
from tests.layouts import ROOT
from tests.pairs import PAIRS
from tests.tiny import read_rows, write_rows

CONFIGS = ("GRPOConfig", "SFTConfig", "DPOConfig")


def settings_of(name, config_class=None, **fields):
    args = (config_class or getattr(trl, name))("run", use_cpu=True, **fields)
    return translate(Fields.of(args, name), processes=2)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_field_of_the_installed_trl_has_one_verdict(name):
    fields = {
        field for each in (getattr(trl, name), trl.ModelConfig, trl.ScriptArguments) for field in defaults_of(each)
    }
    assert len(fields) > 120
    assert not [field for field in fields if verdict_on(field, name) is None]
    listed = [field for title in (name, ALL_CONFIGS, RECIPES) for each in VERDICTS[title] for field in each.fields]
    assert len(listed) == len(set(listed))


def test_each_honoured_field_is_read_somewhere():
    code = "".join(path.read_text() for path in Path(ROOT, "src/longstraw/trl").glob("*.py") if path.stem != "verdicts")
    code += Path(ROOT, "src/longstraw/train/callbacks.py").read_text()
    by_hand = [each for own in VERDICTS.values() for each in own if each.kind is Kind.HONOURED and not each.settings]
    unread = {field for each in by_hand for field in each.fields if field.removeprefix("lora_") not in code}
    assert unread == {"save_strategy"}  # its name is put together


def test_the_docs_hold_the_table():
    assert Path(ROOT, "docs/reference/trl.md").read_text().endswith(as_markdown())


@pytest.mark.parametrize("name", CONFIGS)
def test_trls_defaults_hold(name):
    settings = settings_of(name)
    wanted = {"seed": 42, "lr_scheduler_type": "linear", "num_train_epochs": 3, "dtype": "bfloat16", "save_steps": 500}
    assert wanted.items() <= settings.items()
    assert settings.get("batch_size", 8 * settings.get("prompts_per_step", 0)) == 16


def test_a_server_is_used_only_in_server_mode():
    assert "vllm_server_base_url" not in settings_of("GRPOConfig", use_vllm=True)
    settings = settings_of("GRPOConfig", use_vllm=True, vllm_mode="server", vllm_server_port=81)
    assert (settings["vllm_server_base_url"], settings["importance_sampling_mode"]) == (
        "http://127.0.0.1:81",
        "sequence_mask",
    )


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("SFTConfig", {"packing": True, "neftune_noise_alpha": 5}, r"(?s)neftune_noise_alpha is set.*packing is set"),
        ("SFTConfig", {"optim": "adafactor"}, "optim is 'adafactor'"),
        ("SFTConfig", {"lr_scheduler_type": "polynomial"}, "The schedules are"),
        ("DPOConfig", {"loss_type": ["sigmoid", "sft"]}, "one of sigmoid, hinge, ipo"),
        ("GRPOConfig", {"generation_kwargs": {"num_beams": 2}}, "It may hold max_new_tokens"),
        ("GRPOConfig", {"per_device_train_batch_size": 1, "steps_per_generation": 8}, "must hold whole groups"),
        ("GRPOConfig", {"gradient_accumulation_steps": 2, "steps_per_generation": 3}, "a multiple of"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_reason(name, fields, message):
    with pytest.raises(UserError, match=message):
        settings_of(name, **fields)


def test_a_newer_trls_field_is_refused_once_it_is_set_and_a_scripts_own_is_not():
    def subclass(module):
        fields = [("novelty", float, dataclasses.field(default=0.5))]
        made = dataclasses.make_dataclass("Newer", fields, bases=(trl.GRPOConfig,))
        made.__module__ = module
        return made

    assert settings_of("GRPOConfig", subclass("trl.trainer")) == settings_of("GRPOConfig", subclass("mine"), novelty=1)
    with pytest.raises(UserError, match="novelty is set, and is new"):
        settings_of("GRPOConfig", subclass("trl.trainer"), novelty=0.0)


def write_recipe(model_folder, **fields):
    recipe = {"model_name_or_path": str(model_folder), "output_dir": "run", "max_steps": 2, "bf16": False, **fields}
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe) + "learning_rate: 1e-3\neval_strategy: no\n")


def test_the_command_trains_from_a_recipe(model_folder, capsys):
    Path("data").mkdir()
    write_rows(Path("data/train.jsonl"), [{"prompt": pair["prompt"]} for pair in PAIRS])
    Path("mine.py").write_text("def length(completions, **_):\n    return list(map(len, completions))\n")
    lora = {"use_peft": True, "lora_r": 2, "lora_target_modules": "all-linear", "gradient_checkpointing": True}
    batch = {"num_generations": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    write_recipe(model_folder, dataset_name="data", reward_funcs=["mine.length"], chunk_size=32, **lora, **batch)
    assert main(["train", "recipe.yaml", "--max_completion_length=4"]) == 0
    settings = read_settings(Path("run/config.yaml"))
    wanted = {"objective": "grpo", "prompts_per_step": 3, "lora_rank": 2, "learning_rate": 1e-3, "chunk_size": 32}
    assert (wanted | {"max_completion_length": 4, "seed": 42}).items() <= settings.items()
    assert [line["learning_rate"] for line in read_rows(Path("run/metrics.jsonl"))] == [1e-3, 5e-4]
    printed = capsys.readouterr().err
    assert "without effect on the result here: gradient_checkpointing" in printed and "lora_dropout is 0.05" in printed
    assert main(["train", "recipe.yaml", "--max_completion_length=4", "--resume"]) == 0


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_length": 9}, "Give --objective: grpo, sft, dpo"),
        ({"packing": True}, "packing is set"),
        ({"packing": False, "push_to_hub": True}, "uploads nothing"),
        ({"packing": False, "resume_from_checkpoint": "run/checkpoint-5"}, "that longstraw has saved"),
        ({"beta": 0.1, "max_length": 9, "warmup_ratio": 0.1}, "Did you mean 'warmup_steps'"),
        ({"num_generations": "many"}, "not of the kind that TRL takes"),
    ],
)
def test_a_faulty_recipe_is_a_mistake(model_folder, capsys, fields, message):
    write_recipe(model_folder, **fields)
    assert main(["train", "recipe.yaml"]) == 2
    assert message in capsys.readouterr().err
