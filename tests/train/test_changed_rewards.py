"""Resuming after a reward was mended gives the run whose reward changes at the checkpoint, bit for bit."""

import random
from contextlib import contextmanager
from pathlib import Path

import pytest

from longstraw import UserError
from longstraw.train.loop import Loop
from tests.runs import outcome
from tests.tiny import read_rows, varied

REWARD = """
import random

def sign(step):
    return {sign}

def score(completion_ids, trainer_state):
    step = trainer_state.global_step + 1
    with open("calls", "a") as file:
        print(step, file=file)
    return [sign(step) * (sum(ids) % 11) + random.random() for ids in completion_ids]
"""


def write_reward(sign):
    Path("signed.py").write_text(REWARD.format(sign=sign))
    Path("calls").write_text("")


def scored_steps():
    return list(map(int, Path("calls").read_text().split()))


@contextmanager
def killed_in(step, monkeypatch):
    """End the run after the gradient of `step`, with no checkpoint but the first, as SIGKILL would."""
    wait_for_save = Loop._wait_for_save

    def die(self, this_step):
        wait_for_save(self, this_step)
        if this_step == step:
            raise UserError("killed")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="killed"):
        patch.setattr(Loop, "_save_last_step", lambda self: None)
        patch.setattr(Loop, "_is_checkpoint_due", lambda self, step: step == 1)
        patch.setattr(Loop, "_wait_for_save", die)
        yield


def test_kept_responses_are_scored_again_and_those_of_other_weights_are_dropped(train, monkeypatch, capsys):
    settings = {"reward": "signed.py:score", "num_steps": 5, "prompts_per_step": 2, "learning_rate": 0.1}
    write_reward("-1 if step == 1 else 1")
    train(None, output_dir="whole", **settings)
    write_reward("-1")
    with killed_in(5, monkeypatch):
        train(None, output_dir="cut", **settings)

    write_reward("1")
    capsys.readouterr()
    with killed_in(3, monkeypatch):
        train(None, output_dir="cut", resume=True, **settings)
    assert "The code of the reward score has changed" in capsys.readouterr().err
    assert scored_steps() == [2, 2, 3, 3]
    assert read_rows(Path("cut/metrics.jsonl"))[1]["time/sample"] == 0

    write_reward("1  # mended")
    train(None, output_dir="cut", resume=True, **settings)
    assert "has changed" not in capsys.readouterr().err
    assert scored_steps() == [4, 4, 5, 5]
    assert outcome("cut") == outcome("whole")


def test_a_checkpoints_groups_are_scored_again_and_only_once(train, monkeypatch):
    calls = []

    def signed(sign):
        def score(completion_ids):
            calls.append(1)
            return [sign * value + random.random() for value in varied(completion_ids)]

        return score

    settings = {"num_steps": 4, "num_iterations": 3, "prompts_per_step": 2, "beta": 0.1, "output_dir": "run"}
    with killed_in(4, monkeypatch):
        train(signed(-1), **settings)
    calls.clear()
    with killed_in(3, monkeypatch):
        train(signed(1), resume=True, **settings)
    assert len(calls) == 2
    first, second = read_rows(Path("run/metrics.jsonl"))
    mean = sum(varied([line["completion_ids"] for line in read_rows(Path("run/samples.jsonl"))])) / 8
    assert first["reward"] == pytest.approx(0.5 - mean, abs=0.5) and mean > 1
    assert second["reward"] == pytest.approx(0.5 + mean, abs=0.5)

    calls.clear()
    train(signed(1), resume=True, **settings)  # the checkpoint still has the old scores, and the journal the new ones
    metrics = read_rows(Path("run/metrics.jsonl"))
    assert len(calls) == 2  # for the new batch of step 4
    assert metrics[1]["reward"] == metrics[2]["reward"] == second["reward"]
    assert metrics[1]["grad_norm"] == second["grad_norm"]
