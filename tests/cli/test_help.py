import re

import pytest

from longstraw import LongStrawConfig
from longstraw.cli.main import COMMANDS, main
from longstraw.cli.settings import SettingsParser, given_settings
from longstraw.config.table import GROUPS

SETTINGS = list(LongStrawConfig.model_fields)
TAKES_MODEL = ["eval", "generate", "export"]


@pytest.fixture
def help_of(capsys, monkeypatch):
    """Return a function that gives a command's help, with no line wrapped."""
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("NO_COLOR", "1")

    def run(command):
        with pytest.raises(SystemExit) as stopped:
            main([command, "--help"])
        assert stopped.value.code == 0
        return capsys.readouterr().out

    return run


def settings_in(text):
    return [name for name in re.findall(r"^  --(\w+)", text, re.MULTILINE) if name in SETTINGS]


def sections_of(text):
    """Return the settings under each heading that has any."""
    sections = {block.partition(":")[0]: settings_in(block) for block in text.split("\n\n")}
    return {title: names for title, names in sections.items() if names}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(help_of, command):
    assert COMMANDS[command].SUMMARY in help_of(command)


def test_train_lists_every_setting_once_with_the_usual_ones_first(help_of):
    text = help_of("train")
    assert sorted(settings_in(text)) == sorted(SETTINGS)
    sections = sections_of(text)
    assert list(sections) == ["Usual settings", *GROUPS]
    usual = sections.pop("Usual settings")
    assert {"model_name", "train_data", "reward", "num_steps", "learning_rate", "output_dir"} <= set(usual)
    assert len(usual) <= 12
    assert all(set(names) <= GROUPS[title].model_fields.keys() for title, names in sections.items())


def test_train_says_which_objectives_use_a_setting(help_of):
    text = help_of("train")
    assert re.search(r"--mlm_probability VALUE\s+.* Default: 0.15. Only for mlm.\n", text)
    assert re.search(r"--weight_decay VALUE\s+.* Default: 0.0.\n", text)


@pytest.mark.parametrize(
    ("command", "usual", "shown", "hidden"),
    [
        ("check", "train_data", "prompt_column check_reward chunk_size", "learning_rate loss_type save_steps"),
        ("plan", "max_context_length", "shard_weights beta kept_tokens", "train_data reward learning_rate"),
        ("eval", "eval_data", "pass_threshold temperature use_ema", "num_steps num_generations num_gpus"),
        ("generate", "temperature", "stop_strings memory_budget seed", "eval_data reward learning_rate"),
        ("export", "dtype", "tokenizer_name quantization", "temperature device chunk_size"),
        ("verify", "gradient", "chunk_size sweep_share seed", "train_data memory_budget temperature"),
    ],
)
def test_a_command_shows_only_its_own_settings(help_of, command, usual, shown, hidden):
    text = help_of(command)
    title, first = next(iter(sections_of(text).items()))
    assert title == "Usual settings" and usual in first
    assert set(shown.split()) <= set(settings_in(text))
    assert not set(hidden.split()) & set(settings_in(text))
    assert not re.search(r":\n\n", text)  # no heading is left without a flag
    assert "`longstraw train --help` lists them all" in text


def test_a_command_can_give_a_setting_its_own_help(help_of):
    assert re.search(r"--dtype \S+\s+.*are written. Default: float32.\n", help_of("export"))


@pytest.mark.parametrize("command", ["train", "check", "plan", "verify", *TAKES_MODEL])
def test_a_command_accepts_every_setting_even_if_its_help_hides_it(command):
    takes_model = command in TAKES_MODEL
    arguments = ["model"] if takes_model else []
    arguments += [f"--{name}=7" for name in SETTINGS]
    given = given_settings(SettingsParser(command, "", takes_model).parse(arguments))
    assert {name: str(value) for name, value in given.items()} == dict.fromkeys(SETTINGS, "7")
