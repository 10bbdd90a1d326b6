import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

from longstraw.cli.main import main
from longstraw.cli.settings import SettingsParser, settings_from
from longstraw.monitor import terminal
from tests.tiny import read_rows

REWARD_FILE = """
import os

def varied(completion_ids, **_):
    return [sum(ids) % int(os.environ["MODULUS"]) for ids in completion_ids]
"""


def parse(*arguments):
    return settings_from(SettingsParser("train", "").parse(arguments))


@pytest.fixture(autouse=True)
def _restored_environment():
    with patch.dict(os.environ):
        yield


@pytest.fixture
def settings_file(settings_for_tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "scoring.py").write_text(REWARD_FILE)
    (tmp_path / ".env").write_text("\ufeffMODULUS=7\r\nJUDGE_API_KEY=do-not-write-this-down\r\n")
    settings = {
        **settings_for_tiny,
        "reward": "scoring.py:varied",
        "train_data": "rows.jsonl",
        "eval_data": "rows.jsonl",
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    return "run.yaml"


def test_flags_override_the_file(tmp_path):
    (tmp_path / "run.yaml").write_text("num_steps: 5\nseed: 3\ntop_p: 7\nmin_p: 0.1\nshuffle_dataset: true")
    flags = "run.yaml --num-steps 9 --top_p=0.5 --min_p null --shuffle_dataset false --mask-truncated-completions"
    config = parse(*flags.split())
    assert (config.num_steps, config.seed, config.top_p, config.min_p) == (9, 3, 0.5, None)
    assert (config.shuffle_dataset, config.mask_truncated_completions) == (False, True)


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        (["--reward", "choice"], ["choice"]),
        (["--reward", "choice", "a.py:f"], ["choice", "a.py:f"]),
        (["--reward", "choice", "--reward", "a.py:f"], ["choice", "a.py:f"]),
        (["--reward", "[choice, a.py:f]"], ["choice", "a.py:f"]),
        (["--reward_weights", "1", "-0.5"], [1, -0.5]),
        (["--reward_weights", "[1,1e-2]"], [1, 0.01]),
        (["--stop_strings", "[END]"], ["[END]"]),
        (["--stop_strings", '["\\n", "#"]'], ["\n", "#"]),
        (["--chat_template_kwargs", '{"enable_thinking": false}'], {"enable_thinking": False}),
        (["--scale_rewards", "none"], "none"),
        (["--chunk_size", "64"], 64),
        (["--output_dir", "007"], "007"),
    ],
)
def test_flag_values(arguments, value):
    assert getattr(parse(*arguments), arguments[0][2:]) == value


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["--help"], 0, "train"),
        (["train", "--help"], 0, "--max_completion_length"),
        (["train", "--num_step", "3"], 2, "Did you mean 'num_steps'?"),
        (["train", "--top_p", "3"], 2, "top_p cannot be '3'"),
        (["train", "--top_p"], 2, "expected one argument"),
        (["train", "none.yaml"], 2, "Cannot read none.yaml"),
        (["trian"], 2, "Did you mean 'train'?"),
        (["needles", "here", "--num_key", "3"], 2, "Did you mean 'num_keys'?"),
    ],
)
def test_help_and_mistakes_are_answered_without_torch(arguments, code, text):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "longstraw", *arguments], capture_output=True, text=True
    )
    lines = result.stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines if line.startswith("import time:")}
    messages = [line for line in lines if not line.startswith("import time:")]
    assert "pydantic" in imported and "torch" not in imported
    assert (result.returncode, len(messages)) == (code, code // 2)
    assert text in (messages[0] if code else result.stdout)


def test_train_and_then_train_again_from_the_runs_own_settings(settings_file, tmp_path, capsys, monkeypatch):
    assert main(["train", settings_file, "--output_dir", "first"]) == 0
    out, err = capsys.readouterr()
    assert [line.split(":")[0] for line in out.splitlines()] == [
        "Held-out reward before training",
        "Held-out reward after training",
        "Trained model",
    ]
    assert all(text in err for text in ("LoRA, rank 16, alpha 32", "chunk_size", "step 2/2  reward", "device", "host"))
    assert not any(b"do-not-write" in path.read_bytes() for path in Path("first").rglob("*") if path.is_file())

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert main(["train", "../first/config.yaml"]) == 0
    assert "gets a new folder" in capsys.readouterr().err
    (second,) = Path("runs").iterdir()
    assert read_rows(second / "samples.jsonl") == read_rows(tmp_path / "first/samples.jsonl")
    assert main(["train", "../first/config.yaml", "--output_dir", "../first"]) == 2


def test_a_terminal_gets_a_bar_for_each_phase(settings_file, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(["train", settings_file]) == 0
    bars = [line for line in capsys.readouterr().err.splitlines() if "tokens/s" in line and "left" in line]
    assert all(any(phase in bar for bar in bars) for phase in ("read", "sample", "replay", "sweep"))


def test_a_log_file_gets_lines_from_long_phases(settings_file, capsys, monkeypatch):
    monkeypatch.setattr(terminal, "SECONDS_BETWEEN_LOG_LINES", 0)
    assert main(["train", settings_file]) == 0
    err = capsys.readouterr().err
    assert "\x1b" not in err
    assert any(line.startswith("sweep") and "tokens/s" in line for line in err.splitlines())


def test_text_from_a_user_cannot_steer_the_terminal(settings_file, tmp_path, capsys):
    (tmp_path / "scoring.py").write_text("def varied(**_): raise ValueError('\\x1b[2J[bold]')")
    assert main(["train", settings_file]) == 2
    err = capsys.readouterr().err
    assert "\\x1b[2J[bold]" in err and "\x1b" not in err and "Traceback" not in err


def test_needles_writes_rows_that_train_takes_and_overwrites_nothing(model_folder):
    model = ["--model_name", str(model_folder)]
    command = ["needles", "task", *model, "--prompt_tokens", "400", "--train-rows", "2", "--eval_rows", "1"]
    assert [main(command), main(command)] == [0, 2]
    flags = "--train_data task/train.jsonl --max_completion_length 4 --max_context_length 404 --output_dir run"
    assert main(["train", *model, *flags.split()]) == 0
    assert [380 < line["prompt_tokens"] <= 400 for line in read_rows(Path("run/metrics.jsonl"))] == [True] * 2
