"""Episodes in a run that is killed, that runs out of memory, or that has several ranks."""

import json
from pathlib import Path

import pytest
import yaml

from longstraw.cli.main import main
from longstraw.engine.episodes.replay import EpisodeReplay
from longstraw.engine.episodes.sampler import CallSampler
from tests.episodes import ROWS, SETTINGS, Run, add, save_calling_model, shout
from tests.layouts import ROOT, final_weights, require_same_run, train, train_on_ranks
from tests.runs import start, wait_until
from tests.tiny import read_rows, relative_error, write_rows

HARNESS = f'''
import pathlib, sys, time
sys.path.append({ROOT!r})
from tests.episodes import add, shout

class Logged:
    def reset(self, prompt, **_):
        self.total, self.notes = 0, []
        self.row = prompt[0]["content"].split()[1]
        with open("resets", "a") as file:
            print(self.row, file=file)

    def add(self, a: int, b: int) -> int:
        """Add.

        Args:
            a: One.
            b: Two.
        """
        if self.row == "1" and pathlib.Path("hang").exists():
            pathlib.Path("hanging").touch()
            time.sleep(600)
        self.total += a + b
        self.notes.append(a)
        return self.total

def by_number(environments, completion_ids):
    return [each.total + sum(ids) % 5 for each, ids in zip(environments, completion_ids)]

def by_list(environments, completion_ids):
    return [sum(each.notes) + sum(ids) % 5 for each, ids in zip(environments, completion_ids)]

def solve(episode, prompt, **_):
    import openai
    client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)
    def say(messages):
        reply = client.chat.completions.create(model="m", messages=messages, max_tokens=5, stop="shout")
        return [*messages, reply.choices[0].message, dict(role="user", content="Go on, " * episode.index)]
    history = say(say(prompt))
    say(say([*history[:2], dict(role="user", content="Or else?")]))
    say([dict(role="user", content=prompt[0]["content"][:-5])])
'''


def write_job(folder, **changes):
    Path("harness.py").write_text(HARNESS)
    rows = str(write_rows(Path("rows.jsonl"), ROWS))
    return {**SETTINGS, "model_name": str(folder), "train_data": rows, "num_steps": 3, **changes}


def journalled(step):
    path = Path(f"killed/journal/{step:06d}.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [key for line in lines for key in json.loads(line)["entries"]]


@pytest.mark.default_cases("by_list-300")
@pytest.mark.parametrize(("reward", "replay_tokens"), [("by_list", 300), ("by_number", 128)])
def test_a_run_that_is_killed_among_its_episodes_ends_as_an_uninterrupted_one(calling_model, reward, replay_tokens):
    job = write_job(calling_model, environment_factory="harness.py:Logged", reward=f"harness.py:{reward}")
    job |= {"num_generations": 8, "beta": 0.1, "save_steps": 100, "replay_tokens": replay_tokens, "adam_epsilon": 1e-4}
    Path("job.yaml").write_text(yaml.safe_dump(job))
    assert main(["train", "job.yaml", "--output_dir=whole"]) == 0

    Path("hang").touch()
    killed = start("train", "job.yaml", "--output_dir=killed")
    wait_until(lambda: Path("hanging").exists() and journalled(2))
    killed.kill()
    killed.wait()
    finished = len(journalled(2))
    for name in ("hang", "resets"):
        Path(name).unlink()
    assert main(["train", "job.yaml", "--output_dir=killed", "--resume"]) == 0

    rebuilt = finished if reward == "by_list" else 0
    assert 0 < finished < 8 and Path("resets").read_text().split() == ["1"] * (8 - finished + rebuilt) + ["2"] * 8
    assert Path("killed/samples.jsonl").read_bytes() == Path("whole/samples.jsonl").read_bytes()
    # An episode that is too long for one graph keeps the state that decoding wrote, which rounds by the batch.
    assert relative_error(final_weights("killed"), final_weights("whole")) <= (0 if replay_tokens == 300 else 1e-5)


@pytest.mark.parametrize(("owner", "method", "call"), [(CallSampler, "step", 12), (EpisodeReplay, "backward", 1)])
def test_a_step_that_runs_out_of_memory_is_redone_with_the_same_episodes(
    calling_model, monkeypatch, owner, method, call
):
    wanted = Run(calling_model, tools=[add, shout], num_generations=8)
    original, calls = getattr(owner, method), []

    def failing(*arguments):
        calls.append(method)
        if len(calls) == call:
            raise MemoryError
        return original(*arguments)

    monkeypatch.setattr(owner, method, failing)
    found = Run(calling_model, tools=[add, shout], num_generations=8)
    assert found.metrics[0]["memory/redone"] == 1 and found.samples == wanted.samples
    assert found.metrics[0]["grad_norm"] == pytest.approx(wanted.metrics[0]["grad_norm"], rel=1e-4)


def test_every_layout_of_two_ranks_gives_the_run_of_one_process(calling_model):
    common = {"num_steps": 2, "prompts_per_step": 3, "num_generations": 3, "chunk_size": 48, "replay_tokens": 64}
    common |= {"learning_rate": 1e-3, "adam_epsilon": 1e-4, "save_steps": 1, "data_parallel_size": 1}
    tools = {"tools": ["harness.py:add", "harness.py:shout"], "max_completion_length": 200}
    agent = {"agent": "harness.py:solve", "max_completion_length": 5, "planned_tool_tokens": 8}
    hybrid = save_calling_model(Path("hybrid"), "qwen3_5_text")
    evaluated = {"eval_data": "rows.jsonl", "eval_responses": 2, "max_eval_samples": 3}
    cases = [
        (write_job(hybrid, **{**common, "num_steps": 1, "prompts_per_step": 2}, **agent, beta=0.1), {}),
        (write_job(calling_model, **common, **tools, **evaluated), {"data_parallel_size": 2, "shard_weights": True}),
    ]
    train_on_ranks(2, [{**job, **layout, "output_dir": f"ranks-{n}"} for n, (job, layout) in enumerate(cases)])
    for number, (job, _) in enumerate(cases):
        alone = train({**job, "output_dir": f"alone-{number}"})
        require_same_run(f"ranks-{number}", alone)
    assert read_rows(Path("ranks-1/generations.jsonl")) == read_rows(Path("alone-1/generations.jsonl"))


@pytest.mark.exhaustive
def test_episodes_of_the_other_layer_kinds_give_the_run_of_one_process_on_two_ranks():
    settings = {"prompts_per_step": 2, "num_generations": 2, "chunk_size": 47, "replay_tokens": 32, "save_steps": 1}
    settings |= {"learning_rate": 1e-3, "adam_epsilon": 1e-4, "data_parallel_size": 1}
    settings |= {"agent": "harness.py:solve", "max_completion_length": 5, "planned_tool_tokens": 8}
    families = ("glm_moe_dsa", "nemotron_h", "qwen4_text", "deepseek_v4", "llama4_text")
    jobs = [write_job(save_calling_model(Path(family), family), **settings) for family in families]
    train_on_ranks(2, [{**job, "output_dir": f"ranks-{number}"} for number, job in enumerate(jobs)])
    for number, job in enumerate(jobs):
        require_same_run(f"ranks-{number}", train({**job, "output_dir": f"alone-{number}"}))
