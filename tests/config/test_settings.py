import dataclasses
import re
from pathlib import Path

import pytest
from trl import GRPOConfig

from longstraw import LongStrawConfig, UserError
from longstraw.config.files import read_settings, write_settings

ROOT = Path(__file__).parents[2]


def test_a_setting_that_trl_also_has_keeps_its_default():
    theirs = {field.name: field.default for field in dataclasses.fields(GRPOConfig)}
    ours = LongStrawConfig().model_dump()
    shared = ours.keys() & theirs.keys()
    assert len(shared) > 30
    assert {name for name in shared if ours[name] != theirs[name]} == {
        "seed",
        "num_train_epochs",
        "steps_per_generation",  # TRL counts accumulation steps, and derives its default from them
        "lr_scheduler_type",
        *("save_steps", "save_total_limit", "logging_steps"),
        *("report_to", "debug", "project"),  # these are unset in other words
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"max_steps": 1}, "Did you mean 'num_steps'"),
        ({"num_generations": 1}, "num_generations cannot be 1: a group needs at least 2"),
        ({"num_steps": 1.5}, "num_steps cannot be 1.5"),
        ({"num_steps": True}, "num_steps cannot be True: it should be a number"),
        ({"learning_rate": float("inf")}, "finite"),
        ({"temperature": 0}, "temperature"),
        ({"loss_type": "ppo"}, "'dapo', 'grpo'"),
        ({"chunk_size": "big"}, "integer.*or it should be 'auto'"),
        ({"chunk_size": 0}, "chunk_size cannot be 0"),
        ({"max_context_length": 2**24 + 1}, "16777216"),
        ({"output_dir": "~no-such-user/run"}, "home folder"),
        ({"train_data": "x" * 300}, "name too long"),
        ({"chat_template_kwargs": {"enable_thinking:false": None}}, "a space must follow"),
        ({"stop_strings": [""]}, "stop_strings"),
        ({"min_completion_length": 9, "max_completion_length": 8}, "above max_completion_length"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        LongStrawConfig(**settings)


def test_assignment_is_checked_too():
    config = LongStrawConfig()
    config.train_data = Path("rows.jsonl")
    assert config.updated({}).train_data == "rows.jsonl"
    for key, value in (("top_p", 2), ("topp", 1)):
        with pytest.raises(UserError, match="top_p"):
            setattr(config, key, value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_write_it(tmp_path, encoding):
    path = tmp_path / "run.yaml"
    text = (
        "learning_rate: 1e-5\r\n\r\nNum-Steps: '3'\r\nscale_rewards: false\r\nreward: choice\r\ngradient: Detached\r\n"
    )
    path.write_bytes(text.encode(encoding))
    wanted = {
        "learning_rate": 1e-5,
        "num_steps": 3,
        "scale_rewards": "none",
        "reward": ["choice"],
        "gradient": "detached",
    }
    assert LongStrawConfig(**read_settings(path)) == LongStrawConfig(**wanted)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "line 2.*twice"),
        ("num_steps: 1\nnum-steps: 2", "two spellings"),
        ("seed: [1", "not valid YAML"),
        ("- seed", "key: value"),
        ("seed: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("seed: " + "[" * 5000, "nests deeper"),
        ("a: &a [1, 1]\nb: [*a, *a]", "alias"),
        ("#" * (2**20 + 1), "1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_yaml_is_named(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_settings(tmp_path / "run.yaml")


def test_written_settings_read_back_the_same(tmp_path):
    config = LongStrawConfig(stop_strings=["\n", "null", "\u00e9: "], chat_template_kwargs={"a": [False]}, beta=1e-7)
    write_settings(config, tmp_path / "config.yaml")
    assert LongStrawConfig(**read_settings(tmp_path / "config.yaml")).model_dump() == config.model_dump()


def test_every_shipped_config_is_valid():
    paths = list(ROOT.glob("examples/**/*.yaml"))
    assert paths
    assert all(LongStrawConfig(**read_settings(path)).model_fields_set for path in paths)


def test_the_docs_give_every_setting_and_its_default():
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", (ROOT / "docs/reference/settings.md").read_text(), re.MULTILINE)
    assert [name for name, _ in rows] == list(LongStrawConfig.model_fields)
    documented = {name: default.strip("`") if default.startswith("`") else None for name, default in rows}
    assert LongStrawConfig(**documented).model_dump() == LongStrawConfig().model_dump()
