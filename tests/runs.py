"""Runs in processes of their own, and comparing what two runs left."""

import json
import subprocess
import sys
import time
from pathlib import Path

import yaml

from tests.tiny import read_rows

# It draws from every global generator, logs each call, and sleeps or crashes where a file tells it to.
REWARD = """
import ctypes, pathlib, random, time
import numpy, torch

def noisy(completion_ids, trainer_state):
    step = trainer_state.global_step + 1
    if pathlib.Path(f"sleep-{step}").exists():
        pathlib.Path("sleeping").touch()
        time.sleep(600)
    if pathlib.Path(f"crash-{step}").exists():
        ctypes.string_at(0)
    with open("calls", "a") as file:
        print(step, file=file)
    return [sum(ids) % 7 + random.random() + numpy.random.rand() + torch.rand(()).item() for ids in completion_ids]
"""
_VARYING = ("time/", "memory/", "tokens/reference", "tokens/restored")


def write_job(settings, **changes):
    Path("noisy.py").write_text(REWARD)
    Path("job.yaml").write_text(yaml.safe_dump({**settings, "reward": "noisy.py:noisy", **changes}))


def start(*arguments):
    command = [sys.executable, "-m", "longstraw", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def record(folder):
    return json.loads((Path(folder) / "run.json").read_text())


def outcome(folder):
    """All that must not depend on interruptions."""
    folder = Path(folder)
    metrics = [
        {k: v for k, v in line.items() if not k.startswith(_VARYING)} for line in read_rows(folder / "metrics.jsonl")
    ]
    names = ("samples.jsonl", "evals.jsonl", "generations.jsonl", "best.json")
    files = [*(folder / name for name in names), *sorted(folder.glob("final/**/*.safetensors"))]
    assert files[-1].suffix == ".safetensors"
    contents = {str(file.relative_to(folder)): file.read_bytes() for file in files if file.exists()}
    csv_steps = [line.split(",")[0] for line in (folder / "metrics.csv").read_text().splitlines()]
    return {"metrics": metrics, "csv": csv_steps, **contents}
