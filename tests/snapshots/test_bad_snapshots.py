"""A snapshot that cannot be trusted is named and set aside, and one that cannot be written costs no run."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from longstraw.records import snapshots
from longstraw.snapshots import files
from tests.interrupting import at_rests, kill_late, restored_tokens, trainer_of
from tests.layouts import PROMPTS, gradient, job
from tests.runs import outcome
from tests.tiny import read_rows, relative_error, saved, tiny_model, varied, write_rows

SNAPSHOT = Path("cut/snapshot-000001")


@pytest.fixture
def settings():
    return job("llama", num_steps=1, prompts_per_step=2)


def largest_file():
    return max(SNAPSHOT.glob("rank-0/*.bin"), key=lambda path: path.stat().st_size)


def manifest():
    (path,) = SNAPSHOT.glob("rank-0/manifest-*.json")
    return path


def flip_a_bit():
    data = bytearray(largest_file().read_bytes())
    data[len(data) // 2] ^= 1
    largest_file().write_bytes(data)


def edit_manifest(**changes):
    manifest().write_text(json.dumps(json.loads(manifest().read_text()) | changes))


DAMAGE = {
    "a flipped bit": (flip_a_bit, "is damaged: rank-0/data-000001-"),
    "a cut file": (lambda: largest_file().write_bytes(largest_file().read_bytes()[:-1]), "does not match its checksum"),
    "a missing file": (lambda: largest_file().unlink(), "cannot be read (No such file"),
    "an empty manifest": (lambda: manifest().write_text(""), "manifest-000001.json cannot be read"),
    "a list for a manifest": (lambda: manifest().write_text("[]"), "manifest-000001.json cannot be read"),
    "an edited manifest": (lambda: edit_manifest(records={}), "manifest-000001.json does not match its checksum"),
    "a newer format": (lambda: edit_manifest(format_version=snapshots.FORMAT_VERSION + 1), "is in format 2"),
}


def require_set_aside(capsys, cause):
    said = capsys.readouterr().err
    assert cause in said and "snapshot-000001.1, and step 1 starts again" in said
    assert restored_tokens("cut") == [0] and Path("cut/set-aside/snapshot-000001.1/rank-0").is_dir()
    assert not SNAPSHOT.exists()


def test_any_damage_is_named_and_the_step_starts_again(settings, capsys):
    train = trainer_of(settings)
    kill_late(train, "cut")
    shutil.copytree("cut", "intact")
    for damage, cause in DAMAGE.values():
        damage()
        train("cut")
        require_set_aside(capsys, cause)
        assert outcome("cut") == outcome("whole")
        shutil.rmtree("cut")
        shutil.copytree("intact", "cut")
    train("cut")
    assert restored_tokens("cut")[0] > 0


@pytest.mark.parametrize("what", ["sizes", "sizes of batches", "weights", "data", "settings"])
def test_a_snapshot_of_another_run_is_named(settings, capsys, what):
    changes = {
        "sizes": {"chunk_size": 8},
        "sizes of batches": {"replay_tokens": 64},
        "weights": {
            "model_name": saved(tiny_model(num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.3))
        },
        "data": {"train_data": str(write_rows(Path("other.jsonl"), [{"prompt": f"{each}!"} for each in PROMPTS]))},
        "settings": {"temperature": 0.5},
    }[what]
    train = trainer_of(settings)
    kill_late(train, "cut")
    shutil.rmtree("cut/journal")
    train("cut", **changes)
    require_set_aside(capsys, f"is from other {what.split()[0]}")
    train("new", **changes)
    assert relative_error(gradient("cut"), gradient("new")) < 1e-5


def test_a_snapshot_of_another_reference_model_is_named(settings, capsys):
    saved(tiny_model(), "reference")
    train = trainer_of(settings | {"beta": 0.1, "ref_model_name": "reference"})
    kill_late(train, "cut")
    saved(tiny_model(initializer_range=0.3), "reference")
    train("cut")
    require_set_aside(capsys, "is from other weights")


@pytest.mark.parametrize(
    "mended",
    [lambda **call: [value**2 for value in varied(**call)], lambda completion_ids: [1.0] * len(completion_ids)],
)
def test_a_gradient_of_other_rewards_is_never_applied(settings, capsys, mended):
    """With the first, the same responses get other gradients. With the second, they get none at all."""
    rewards = [varied]

    def reward(completion_ids):
        return rewards[-1](completion_ids=completion_ids)

    train = trainer_of(settings, reward)
    kill_late(train, "cut")
    rewards.append(mended)
    shutil.rmtree("cut/journal")
    train("cut")
    require_set_aside(capsys, "holds the gradient of other")
    train("new")
    assert outcome("cut") == outcome("new")


def test_what_a_kill_leaves_of_a_first_snapshot_is_deleted_in_silence(settings, capsys):
    train = trainer_of(settings)
    kill_late(train, "cut")
    manifest().unlink()
    train("cut")
    assert "Warning" not in capsys.readouterr().err and outcome("cut") == outcome("whole")
    assert not [*Path("cut").glob("snapshot-*"), *Path("cut").glob("set-aside")]


def test_with_too_little_disk_the_run_says_so_first_and_trains_without(settings, capsys, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2000))
    trainer_of(settings)("run", snapshot_interval="0.001s")
    said = capsys.readouterr().err
    assert said.index("Snapshots need up to") < said.index("step 1/1") and "The run takes no snapshots" in said
    assert not any(mark.get("snapshots") for mark in read_rows(Path("run/ledger.jsonl")))


def test_a_disk_that_fills_up_costs_only_the_steps_snapshots(settings, capsys, monkeypatch):
    train, append, written = trainer_of(settings), files._append, []

    def until_full(part, path, file):
        written.append(path.name)
        if "data-000002" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        append(part, path, file)

    train("whole")
    monkeypatch.setattr(files, "_append", until_full)
    with at_rests(lambda number: number % 3 == 0):
        train("run")
    assert "Step 1 takes no more snapshots" in capsys.readouterr().err
    assert sum("data-000002" in name for name in written) == 1 and outcome("run") == outcome("whole")
