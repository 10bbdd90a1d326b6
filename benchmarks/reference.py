"""Times one whole GRPO step of longstraw and of TRL on the reference work, and checks the targets.

Each run is a new process, and they take turns.
"""

import argparse
import sys
from importlib.metadata import version
from statistics import median
from typing import Any

from benchmarks.process import measure
from benchmarks.steps import TRAINERS

LEAST_SPEEDUP = {"exact": 8.0, "detached": 18.0}
MOST_MEMORY_SHARE = 0.6


def run_once(trainer: str, device: str, dtype: str) -> dict[str, Any]:
    result = measure("benchmarks.steps", trainer, device, dtype)
    return {**result, "peak_bytes": result["gpu_bytes"] or result["peak_bytes"]}


def report(runs: dict[str, list[dict[str, Any]]]) -> list[str]:
    """Print the table, and return the targets that were missed."""
    assert len({run["trained_weights"] for found in runs.values() for run in found}) == 1
    seconds = {trainer: median(run["seconds"] for run in found) for trainer, found in runs.items()}
    peak = {trainer: max(run["peak_bytes"] for run in found) for trainer, found in runs.items()}
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft", "trl"))
    print(f"{runs['trl'][0]['setup']}; {packages}; {len(runs['trl'])} runs each\n")
    print("| Trainer | Step, median (range) | Speed against TRL | Peak memory | Share of TRL's |")
    print("|---|---|---|---|---|")
    missed = []
    for trainer, found in runs.items():
        times = [run["seconds"] for run in found]
        speedup, share = seconds["trl"] / seconds[trainer], peak[trainer] / peak["trl"]
        print(
            f"| {TRAINERS[trainer]} | {seconds[trainer]:.1f} s ({min(times):.1f} to {max(times):.1f}) "
            f"| {speedup:.1f}x | {peak[trainer] / 2**30:.2f} GiB | {share:.0%} |"
        )
        if trainer in LEAST_SPEEDUP and speedup < LEAST_SPEEDUP[trainer]:
            missed.append(f"{trainer} is under {LEAST_SPEEDUP[trainer]:g}x")
        if trainer in LEAST_SPEEDUP and share > MOST_MEMORY_SHARE:
            missed.append(f"{trainer} takes over {MOST_MEMORY_SHARE:.0%} of TRL's memory")
    phases = {phase: median(run["phases"][phase] for run in runs["exact"]) for phase in runs["exact"][0]["phases"]}
    print("\nexact, by phase:", ", ".join(f"{phase} {time:.1f} s" for phase, time in phases.items()))
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    runs: dict[str, list[dict[str, Any]]] = {trainer: [] for trainer in TRAINERS}
    for _ in range(arguments.repeats):
        for trainer, found in runs.items():
            found.append(run := run_once(trainer, arguments.device, arguments.dtype))
            print(f"{TRAINERS[trainer]}: {run['seconds']:.1f} s, {run['peak_bytes'] / 2**30:.2f} GiB", file=sys.stderr)
    if missed := report(runs):
        raise SystemExit(f"Missed: {'; '.join(missed)}.")
    print("Every target is met.")


if __name__ == "__main__":
    main()
