"""Times one whole GRPO step of longstraw and of TRL on the same work, and checks the targets.

Each run is a new process, and they take turns.
"""

import argparse
import sys
from importlib.metadata import version
from statistics import median
from typing import Any

from benchmarks.harness.process import measure
from benchmarks.harness.steps import TRAINERS

LEAST_SPEEDUP = {
    "reference": {"exact": 15, "exact-2GiB": 8, "detached": 25},
    "questions": {"exact": 40},
    "short": {"exact": 1.5},
}
MOST_MEMORY_SHARE = {"exact-2GiB": 0.6}
BASELINES = {
    "reference": ["trl", "trl-no-checkpointing"],
    "questions": ["trl"],
    "short": ["trl", "trl-no-checkpointing"],
}


def run_once(work: str, trainer: str, device: str, dtype: str) -> dict[str, Any]:
    result = measure("benchmarks.harness.steps", work, trainer, device, dtype)
    return {**result, "peak_bytes": result["gpu_bytes"] or result["peak_bytes"]}


def report(runs: dict[str, list[dict[str, Any]]], least_speedup: dict[str, float]) -> list[str]:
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
        ratios = [theirs["seconds"] / time for theirs, time in zip(runs["trl"], times, strict=True)]
        print(
            f"| {TRAINERS[trainer]} | {seconds[trainer]:.1f} s ({min(times):.1f} to {max(times):.1f}) "
            f"| {speedup:.1f}x ({min(ratios):.1f} to {max(ratios):.1f}) "
            f"| {peak[trainer] / 2**30:.2f} GiB | {share:.0%} |"
        )
        if speedup < least_speedup.get(trainer, 0):
            missed.append(f"{trainer} is under {least_speedup[trainer]:g}x")
        if share > MOST_MEMORY_SHARE.get(trainer, share):
            missed.append(f"{trainer} takes over {MOST_MEMORY_SHARE[trainer]:.0%} of TRL's memory")
    phases = {phase: median(run["phases"][phase] for run in runs["exact"]) for phase in runs["exact"][0]["phases"]}
    print("\nexact, by phase:", ", ".join(f"{phase} {time:.1f} s" for phase, time in phases.items()))
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=LEAST_SPEEDUP, default="reference")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    runs: dict[str, list[dict[str, Any]]] = {
        name: [] for name in (*LEAST_SPEEDUP[arguments.work], *BASELINES[arguments.work])
    }
    for _ in range(arguments.repeats):
        for trainer, found in runs.items():
            found.append(run := run_once(arguments.work, trainer, arguments.device, arguments.dtype))
            print(f"{TRAINERS[trainer]}: {run['seconds']:.1f} s, {run['peak_bytes'] / 2**30:.2f} GiB", file=sys.stderr)
    if missed := report(runs, LEAST_SPEEDUP[arguments.work]):
        raise SystemExit(f"Missed: {'; '.join(missed)}.")
    print("Every target is met.")


if __name__ == "__main__":
    main()
