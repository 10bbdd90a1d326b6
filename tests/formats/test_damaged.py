"""Run folders whose files are valid JSON, but lack keys or have values of other types."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import longstraw
from longstraw.cli.main import main
from longstraw.config.runs import read_record
from longstraw.records.ledger import read_heartbeat
from longstraw.train.setup.resuming import PreviousRun
from tests.tiny import read_rows, varied

STORED = Path(__file__).parent
MOVED = ["--model_name=model", "--train_data=rows.jsonl", "--eval_data=rows.jsonl"]
COMMANDS = {
    "resume": ["train", "--output_dir=run", "--resume", "--num_steps=3", *MOVED],
    "status": ["status", "run"],
    "stop": ["stop", "run"],
    "report": ["report", "run"],
    "eval": ["eval", "run", "--checkpoint=best", "--reward=contains", *MOVED],
    "export": ["export", "run", "--checkpoint=best", "--to=out"],
    "generate": ["generate", "run", "--checkpoint=best", "--prompt=a"],
}
READERS = {
    "run.json": list(COMMANDS),
    "identity.json": ["resume"],
    "config.yaml": ["status", "stop", "report", "eval", "export", "generate"],
    "best.json": ["eval", "export", "generate"],
}


@pytest.fixture(autouse=True)
def _released_run():
    shutil.copytree(STORED / "version-1", ".", dirs_exist_ok=True)


def change(name, keys, value):
    """Set the value under the dotted `keys` in one of the run's files. `...` removes it."""
    path = Path("run", name)
    content = inner = yaml.safe_load(path.read_text()) if path.suffix == ".yaml" else json.loads(path.read_text())
    *outer_keys, key = keys.split(".")
    for outer in outer_keys:
        inner = inner[outer]
    if value is ...:
        del inner[key]
    else:
        inner[key] = value
    path.write_text(json.dumps(content))


def refusal(command, capsys):
    assert main(COMMANDS[command]) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(("name", "command"), [(name, command) for name in READERS for command in READERS[name]])
def test_an_empty_object_is_named_by_every_command_that_reads_it(name, command, capsys):
    Path("run", name).write_text("{}")
    assert f"{Path('run', name).resolve()} is damaged: it lacks" in refusal(command, capsys)


@pytest.mark.parametrize(
    ("name", "keys", "value", "command"),
    [
        ("run.json", "resumes", None, "resume"),
        ("run.json", "status", 3, "status"),
        ("run.json", "name", ["a"], "report"),
        ("run.json", "format_version", "1", "eval"),
        ("identity.json", "settings.objective", "ppo", "resume"),
        ("identity.json", "settings.num_gpus", ..., "resume"),
        ("identity.json", "settings.reward", {"a": 1}, "resume"),
        ("identity.json", "data.train_data.blocks", 3, "resume"),
        ("identity.json", "model_config", [], "resume"),
        ("config.yaml", "num_steps", "many", "status"),
        ("config.yaml", "min_completion_length", [], "eval"),
        ("best.json", "step", "2", "export"),
    ],
)
def test_the_key_at_fault_is_named(name, keys, value, command, capsys):
    change(name, keys, value)
    message = refusal(command, capsys)
    assert f"{name} is damaged" in message and keys.rpartition(".")[2] in message


def test_a_run_of_a_newer_release_with_other_settings_is_still_shown():
    change("config.yaml", "objective", "a later one")
    change("run.json", "later_field", 1)
    assert longstraw.run_status("run").status == read_record(Path("run"))["status"] == "finished"


def test_stored_paths_are_not_looked_up():
    change("identity.json", "settings.train_data", "~no-such-user/rows.jsonl")
    assert PreviousRun.find(Path("run")).step == 2


def test_an_adapters_config_and_a_manifest_are_named(capsys):
    Path("run/checkpoints/step-000002/checkpoint.json").write_text("{}")
    assert "is damaged: checkpoint.json" in refusal("resume", capsys)
    Path("run/final/adapter_config.json").write_text('{"peft_type": "LORA", "r": "wide"}')
    assert "adapter_config.json is damaged: 'r' cannot be 'wide'" in refusal("export", capsys)


@pytest.mark.parametrize("beat", ["{}", '{"time": "noon"}', '{"time": 1, "warnings": 3}'])
def test_a_damaged_heartbeat_counts_as_none(beat):
    Path("run/status.json").write_text(beat)
    assert read_heartbeat(Path("run")) == {}


def test_a_damaged_line_is_skipped_as_one_that_is_cut_is():
    damaged = '{}\n{"step": "one", "time": "noon", "doing": 1, "data": []}\n'
    for path in Path("run").glob("*.jsonl"):
        path.write_text(damaged + path.read_text() + damaged)
    with Path("run/ledger.jsonl").open("a") as ledger:
        ledger.write('{"time": 1798237283, "doing": "training", "step": 2, "flops": 1}\n')
    status = longstraw.run_status("run")
    assert (status.step, status.ledger.flops) == (2, 2 * 366912)
    assert "Held-out reward" in longstraw.write_report("run").read_text()

    moved = {"model_name": "model", "train_data": "rows.jsonl", "eval_data": "rows.jsonl"}
    config = longstraw.LongStrawConfig(**moved, output_dir="run", resume=True, num_steps=3)
    longstraw.LongStrawTrainer(config, varied).train()
    assert [line["step"] for line in read_rows(Path("run/metrics.jsonl"))[2:]] == [1, 2, 3]
    assert "difference" in read_rows(Path("run/evals.jsonl"))[-1]
