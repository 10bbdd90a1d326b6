"""Held-out reward against steps and against time, for the exact, the sampled and the detached gradient.

The task is that of `longstraw needles`. Finished runs in `--folder` are not made again.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.harness.command import print_row
from benchmarks.harness.process import run_to_the_end
from benchmarks.harness.steps import MODEL

GRADIENTS = ("exact", "sampled", "detached")
SETTINGS = {"learning_rate": 2e-4, "max_completion_length": 6, "replay_tokens": 512}


@dataclass(frozen=True)
class Task:
    needles: dict[str, int]
    settings: dict[str, float]
    seeds: int
    sampled_chunk_size: int  # it needs several chunks to choose from


TASKS = {
    "short": Task(
        {"prompt_tokens": 256, "num_keys": 16, "questions": 8, "train_rows": 600, "eval_rows": 64},
        {"num_steps": 12, "eval_steps": 4, "num_generations": 24, "max_extra_generations": 48},
        seeds=3,
        sampled_chunk_size=64,
    ),
    "long": Task(
        {"prompt_tokens": 4096, "num_keys": 8, "questions": 8, "depth": 10, "eval_rows": 40},
        {"num_steps": 12, "eval_steps": 6, "num_generations": 16, "questions_per_document": 4},
        seeds=1,
        sampled_chunk_size=256,
    ),
}


def flags(settings: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in {"model_name": MODEL, **settings}.items()]


def curve(task: Task, folder: Path, gradient: str, seed: int) -> dict[int, tuple[float, float]]:
    """By step: the held-out reward, and the seconds of training until then."""
    run = folder / f"{gradient}-{seed}"
    if not (run / "final").exists():
        data = {"train_data": folder / "train.jsonl", "eval_data": folder / "eval.jsonl", "output_dir": run}
        chunk_size = task.sampled_chunk_size if gradient == "sampled" else "auto"
        own = {"gradient": gradient, "seed": seed, "chunk_size": chunk_size}
        run_to_the_end("longstraw", "train", *flags({**data, **SETTINGS, **own, **task.settings}))
    steps, evals = (
        [*map(json.loads, (run / name).read_text().splitlines())] for name in ("metrics.jsonl", "evals.jsonl")
    )
    return {one["step"]: (one["reward"], sum(step["time/step"] for step in steps[: one["step"]])) for one in evals}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--folder", type=Path, default=Path("runs/learning"))
    arguments = parser.parse_args()
    task, folder = TASKS[arguments.task], arguments.folder / arguments.task
    if not (folder / "eval.jsonl").exists():
        run_to_the_end("longstraw", "needles", str(folder), *flags(task.needles))
    curves = {gradient: [] for gradient in GRADIENTS}
    for seed in range(task.seeds):
        for gradient, found in curves.items():
            found.append(curve(task, folder, gradient, seed))
    steps = list(curves["exact"][0])
    print_row("Gradient", *(f"Step {step}" for step in steps), header=True)
    for gradient, found in curves.items():
        cells = []
        for step in steps:
            rewards, seconds = zip(*(each[step] for each in found), strict=True)
            cell = f"{fmean(rewards):.2f}"
            if step > 0 and task.seeds > 1:
                cell += f" ({min(rewards):.2f} to {max(rewards):.2f})"
            if step > 0:
                cell += f" at {fmean(seconds):.0f} s"
            cells.append(cell)
        print_row(gradient, *cells)


if __name__ == "__main__":
    main()
