"""What further ranks give on a CPU: speed, and less memory on each. Every rank has one thread."""

import argparse
import os

from benchmarks.harness.command import PHASES, Case, gib, print_row, require_parts

LEAST_SPEEDUP, MOST_EXCESS, MOST_SLOWDOWN = 1.5, 0.1, 8


def speed() -> dict[str, bool]:
    """No budget is set, so each rank keeps the graphs that its share of the machine has room for."""
    print_row("Ranks", "Step", "Read, sample, replay, sweep", "Kept tokens", "A rank's state", "Its peak", header=True)
    steps = {}
    for ranks in (1, 2):
        (step,) = Case("SmolLM2-135M", 8192, 32, {"num_gpus": ranks}).train().steps
        phases = ", ".join(f"{step[f'time/{phase}']:.1f}" for phase in PHASES)
        memory = (gib(step[f"memory/{name}"]) for name in ("state_bytes_per_rank", "peak_bytes"))
        print_row(ranks, f"{step['time/step']:.1f} s", f"{phases} s", f"{step['tokens/kept']:,}", *memory)
        steps[ranks] = step
    speedup, state = (steps[1][name] / steps[2][name] for name in ("time/step", "memory/state_bytes_per_rank"))
    print(f"\nTwo ranks are {speedup:.2f}x as fast.")
    return {
        f"two ranks are {LEAST_SPEEDUP}x as fast": speedup >= LEAST_SPEEDUP,
        "a rank holds its share of the state": 1 / state <= 1 / 2 + MOST_EXCESS,
    }


def memory() -> dict[str, bool]:
    """A model that is large beside its step, so that the peak shows whether any rank ever held it whole."""
    print_row("Layout", "A rank's weights", "Its state", "Its peak (predicted)", "Step", "Sampling", header=True)
    targets, alone = {}, None
    layouts = {
        "1 rank": {},
        "4 ranks, experts divided": {"num_gpus": 4, "expert_parallel": True},
        "4 ranks, sharded": {"num_gpus": 4, "shard_weights": True},
        "4 ranks, both": {"num_gpus": 4, "shard_weights": True, "expert_parallel": True},
    }
    for name, layout in layouts.items():
        settings = {"dtype": "float32", "kept_tokens": 0, "chunk_size": 128, "num_generations": 4, **layout}
        (step,) = Case("wide GLM", 512, 4, settings).train().steps
        alone = alone or step
        weights, state = (
            step[f"memory/{kind}_bytes_per_rank"] / alone[f"memory/{kind}_bytes_per_rank"]
            for kind in ("weight", "state")
        )
        peak = f"{gib(step['memory/peak_bytes'])} ({step['memory/predicted_peak_bytes'] / 2**30:.2f})"
        held = f"{gib(step['memory/weight_bytes_per_rank'])}, {weights:.0%}"
        print_row(name, held, f"{state:.0%}", peak, f"{step['time/step']:.1f} s", f"{step['time/sample']:.1f} s")
        if layout.get("shard_weights"):
            is_quick = step["time/step"] <= MOST_SLOWDOWN * alone["time/step"]
            targets[f"{name}: the step takes at most {MOST_SLOWDOWN} times one rank's"] = is_quick
            targets[f"{name}: a rank holds its share"] = max(weights, state) <= 1 / 4 + MOST_EXCESS
            is_less = step["memory/peak_bytes"] < alone["memory/weight_bytes_per_rank"]
            targets[f"{name}: no rank's peak could hold the model"] = is_less
    return targets


def main() -> None:
    parts = (speed, memory)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    os.environ["OMP_NUM_THREADS"] = "1"
    require_parts(parts, parser.parse_args().only)


if __name__ == "__main__":
    main()
