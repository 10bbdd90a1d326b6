"""Training on episodes: a step beside TRL's, how much is read, a context of a million tokens, and learning a task."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness.command import GIB, PHASES, gib, model_name, print_row, read_lines, require_parts
from benchmarks.harness.process import measure, run_to_the_end
from benchmarks.harness.steps import MODEL

LEAST_SPEEDUP = 15
MOST_READ = 1.1  # of the distinct tokens
LEAST_GAIN, MOST_MINUTES = 0.3, 30


def step(trainer: str, **arguments: Any) -> dict[str, Any]:
    return measure("benchmarks.harness.episodes", trainer, json.dumps(arguments))


def by_phase(result: dict[str, Any]) -> str:
    return ", ".join(f"{result[f'time/{phase}']:.1f}" for phase in PHASES) + " s"


def speed() -> dict[str, bool]:
    work = {"model": MODEL, "context_tokens": 2048, "turns": 6, "turn_tokens": 16, "dtype": ARGUMENTS.dtype}
    runs = [(trainer, step(trainer, **work)) for trainer in ("longstraw", "trl", "longstraw")]
    print_row("Trainer", "Step", "Peak", "Read, sample, replay, sweep", header=True)
    for trainer, run in runs:
        print_row(trainer, f"{run['seconds']:.1f} s", gib(run["peak_bytes"]), by_phase(run) if trainer != "trl" else "")
    before, theirs, after = (run["seconds"] for _, run in runs)
    speedup = 2 * theirs / (before + after)
    print(f"\nlongstraw is {speedup:.1f} times as fast.")
    return {f"the step is {LEAST_SPEEDUP} times as fast as TRL's": speedup >= LEAST_SPEEDUP}


def reading() -> dict[str, bool]:
    print_row("Model", "Context", "tokens/read", "tokens/distinct", "Ratio", header=True)
    targets = {}
    for model, context in (("small Qwen3", 256), ("hybrid-4", 2048)):
        run = step("longstraw", model=model_name(model), context_tokens=context, turns=20, turn_tokens=4)
        ratio = run["tokens/read"] / run["tokens/distinct"]
        print_row(model, f"{context:,}", f"{run['tokens/read']:,}", f"{run['tokens/distinct']:,}", f"{ratio:.2f}")
        targets[f"{model} reads at most {MOST_READ} times the distinct tokens"] = ratio <= MOST_READ
    return targets


def long() -> dict[str, bool]:
    settings = {"num_generations": 4, "memory_budget": "2GiB", "dtype": "float32"}
    run = step("longstraw", model=model_name("hybrid-4"), context_tokens=2**20, turns=200, turn_tokens=2, **settings)
    print_row("Peak", "On disk", "Step", "Read, sample, replay, sweep", "tokens/read", "tokens/distinct", header=True)
    sizes = (gib(run["peak_bytes"]), gib(run["memory/tier/disk_bytes"]))
    print_row(
        *sizes, f"{run['seconds']:.0f} s", by_phase(run), f"{run['tokens/read']:,}", f"{run['tokens/distinct']:,}"
    )
    return {"200 turns over a million tokens fit in 2 GiB": run["peak_bytes"] < 2 * GIB and not run["memory/redone"]}


def learning() -> dict[str, bool]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, started = Path(scratch), time.perf_counter()
        run_to_the_end("longstraw", "dossier", scratch, "--model_name", MODEL)
        for settings in ("sft.yaml", "grpo.yaml"):
            run_to_the_end("longstraw", "train", str(folder / settings))
        minutes = (time.perf_counter() - started) / 60
        before, *_, after = read_lines(folder / "grpo/evals.jsonl")
    gain, low, high = (after[f"difference{end}"] for end in ("", "_low", "_high"))
    print_row("Held-out reward after sft", "After GRPO", "Gain (95% interval)", "All of it", header=True)
    print_row(before["reward"], after["reward"], f"{gain:.2f} ({low:.2f} to {high:.2f})", f"{minutes:.1f} min")
    return {
        f"the reward rises by {LEAST_GAIN}, with an interval above 0": gain >= LEAST_GAIN and low > 0,
        f"it takes under {MOST_MINUTES} minutes": minutes < MOST_MINUTES,
    }


if __name__ == "__main__":
    PARTS = (speed, reading, long, learning)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in PARTS])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="Of the part `speed`.")
    ARGUMENTS = parser.parse_args()
    require_parts(PARTS, ARGUMENTS.only)
