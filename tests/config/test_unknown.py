"""The message for names that are not settings, against the installed TRL's own and some of verl's."""

import dataclasses
import re
from pathlib import Path

import pytest
from trl import GRPOConfig, ModelConfig, SFTConfig

from longstraw import LongStrawConfig, UserError
from longstraw.cli.main import main
from longstraw.config.other_trainers import ADVICE, RENAMED

SETTINGS = LongStrawConfig.model_fields


def refusal(**settings):
    with pytest.raises(UserError) as caught:
        LongStrawConfig(**settings)
    return str(caught.value)


@pytest.mark.parametrize("theirs", [GRPOConfig, SFTConfig, ModelConfig])
def test_every_setting_of_trl_is_ours_or_gets_advice_from_the_tables(theirs):
    names = {field.name for field in dataclasses.fields(theirs) if field.init} - SETTINGS.keys()
    assert len(names) > 10
    renamed = {name: setting for setting, listed in RENAMED.items() for name in listed.split()}
    for name in names:
        message = refusal(**{name: 1})
        if name in renamed:
            assert f"Did you mean '{renamed[name]}'?" in message
        else:
            assert any(advice in message for advice in ADVICE), message


def test_the_tables_point_only_at_settings_and_list_none():
    assert RENAMED.keys() <= SETTINGS.keys()
    assert set(re.findall(r"`(\w+)`", " ".join(ADVICE))) <= SETTINGS.keys()
    assert not SETTINGS.keys() & " ".join([*RENAMED.values(), *ADVICE.values()]).split()


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("use_vllm", "`vllm_server_base_url`"),
        ("ref_model", "Did you mean 'ref_model_name'"),
        ("push_to_hub", "longstraw export"),
        ("gradient_checkpointing", "`memory_budget`"),
        ("vllm_importance_sampling_correction", "Did you mean 'importance_sampling_correction'"),
        ("actor_rollout_ref.actor.optim.lr", "Did you mean 'learning_rate'"),
        ("actor_rollout_ref.rollout.n", "Did you mean 'num_generations'"),
        ("actor_rollout_ref.rollout.temperature", "Did you mean 'temperature'"),
        ("actor_rollout_ref.rollout.val_kwargs.n", "Did you mean 'eval_responses'"),
        ("actor_rollout_ref.rollout.val_kwargs.temperature", "decoded greedily"),
        ("actor_rollout_ref.rollout.name", "`vllm_server_base_url`"),
        ("actor_rollout_ref.model.path", "Did you mean 'model_name'"),
        ("critic.optim.lr", "no critic"),
        ("reward_model.model.path", "Name a reward model in `reward`"),
        ("custom_reward_function.name", "file.py:function"),
        ("trainer.esi_redundant_time", "nothing like this setting of verl's"),
        ("max_step", "Did you mean 'num_steps'"),
        ("logging_step", "Did you mean 'logging_steps'"),
    ],
)
def test_another_trainers_name_is_explained(name, advice):
    assert advice in refusal(**{name: 1})


@pytest.mark.parametrize("name", ["colour", "use_flash", "sync_weights", "num_heads", "verbose", "x"])
def test_no_unrelated_setting_is_suggested(name):
    assert refusal(**{name: 1}) == f"Unknown setting '{name}'. `longstraw train --help` lists all settings."


def test_all_unknown_keys_are_named_at_once():
    message = refusal(use_vllm=True, seed=1, learning_rat=1, vllm_mode="server", trainer={"total_epochs": 2})
    assert [line.partition(". ")[0] for line in message.splitlines()[1:-1]] == [
        "  'use_vllm', 'vllm_mode'",
        "  'learning_rat'",
        "  'trainer.total_epochs'",
    ]


@pytest.mark.parametrize("command", [["train"], ["eval", "run"]], ids=["train", "eval"])
def test_those_of_the_file_and_of_the_flags_are_named_together(command, capsys):
    Path("job.yaml").write_text("seed: 1\npush_to_hub: true\ndata:\n  train_files: a.parquet\n")
    assert main([*command, "job.yaml", "--use-vllm", "--max_steps", "3", "--seed=2", "+trainer.nnodes=2"]) == 2
    named = re.findall(r"^  '([\w.]+)'", capsys.readouterr().err, re.MULTILINE)
    assert named == ["push_to_hub", "data.train_files", "use_vllm", "max_steps", "trainer.nnodes"]


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        (["train", "--detatch"], "Did you mean 'detach'?"),
        (["status", "run", "--jsn", "--long"], "--jsn. Did you mean 'json'? Unknown flag --long. See"),
        (["train", "--description", "trainer.nnodes=2", "--top_p", "3"], "top_p cannot be"),
    ],
)
def test_a_commands_own_flags_and_values_are_told_from_settings(arguments, wanted, capsys):
    assert main(arguments) == 2
    assert wanted in capsys.readouterr().err
