"""What must not move the peak or the time: more responses, more steps, and state on disk."""

import argparse
import random
from statistics import median

from benchmarks.harness.command import GIB, Case, gib, print_row, require_parts

MODEL = "SmolLM2-135M"
BUDGET = {"memory_budget": "2GiB"}
MOST_GROWTH, MOST_SLOWDOWN = 0.02, 0.25
REPEATS = 3


def responses() -> dict[str, bool]:
    print_row("Responses", "Peak, median (range)", "Against 2", header=True)
    peaks = {}
    for count in (2, 8, 64):
        settings = {**BUDGET, "chunk_size": 512, "replay_batch_size": 2, "kept_tokens": 0, "num_generations": count}
        runs = [Case(MODEL, 2048, 32, settings).train() for _ in range(1 if count == 64 else REPEATS)]
        assert not any(run.steps[-1]["memory/redone"] for run in runs)
        found = [run.peak_bytes / 2**20 for run in runs]
        peaks[count] = median(found)
        spread = f"{peaks[count]:,.0f} MiB ({min(found):,.0f} to {max(found):,.0f})"
        print_row(count, spread, f"{peaks[count] / peaks[2] - 1:+.1%}")
    return {
        "8 responses add under 2% to the peak of 2": peaks[8] < (1 + MOST_GROWTH) * peaks[2],
        "64 responses fit in 2 GiB": peaks[64] < 2048,
    }


def steps() -> dict[str, bool]:
    """The longest prompt comes first. Each later one has a length of its own, and so new shapes of matrix."""
    print_row("Peak in MiB after step", *(shown := (1, 2, 5, 10, 20)), "From outside", header=True)
    targets, lengths = {}, random.Random(0).sample(range(1500, 4000), 19)
    for model in (MODEL, "small GLM"):
        run = Case(model, 1024, 16, BUDGET).train(shorter=lengths)
        peaks = {step["step"]: step["memory/peak_bytes"] for step in run.steps}
        print_row(model, *(f"{peak / 2**20:,.0f}" for peak in (*map(peaks.get, shown), run.peak_bytes)))
        most = min((1 + MOST_GROWTH) * peaks[2], 2 * GIB)
        targets[f"{model}'s peak grows under 2% from step 2 to 20"] = run.peak_bytes < most
    return targets


def disk() -> dict[str, bool]:
    """A small capsule rules out kept graphs, so neither run has any."""
    tiers = {"In memory": {"kept_tokens": 0}, "On disk": {"capsule_ratio": 0.003}}
    runs = {tier: [] for tier in tiers}
    for tier in (*tiers, *reversed(tiers)):
        runs[tier].append(Case(MODEL, 8192, 32, tiers[tier]).train())
    seconds = {tier: median(run.seconds for run in found) for tier, found in runs.items()}
    print_row("State", "Steps", "Against memory", "Peak", "Moved", header=True)
    for tier, found in runs.items():
        times, change = ", ".join(f"{run.seconds:.1f}" for run in found), seconds[tier] / seconds["In memory"] - 1
        moved = found[0].steps[0]["memory/moved_bytes"]
        print_row(tier, f"{times} s", f"{change:+.0%}", gib(max(run.peak_bytes for run in found)), gib(moved))
    return {"state on disk is at most 25% slower": seconds["On disk"] <= (1 + MOST_SLOWDOWN) * seconds["In memory"]}


def main() -> None:
    parts = (responses, steps, disk)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    require_parts(parts, parser.parse_args().only)


if __name__ == "__main__":
    main()
