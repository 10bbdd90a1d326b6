"""The speed of DPO beside TRL's, and a step on a long pair in 2 GiB."""

import argparse

from benchmarks.harness.command import GIB, english, gib, print_row, require_parts, train_on
from benchmarks.harness.process import measure
from benchmarks.harness.steps import MODEL

LONG_TOKENS = 16_384
TRAINERS = {
    "longstraw": ("longstraw.trl", "on"),
    "TRL": ("trl", "on"),
    "TRL, activation checkpointing off": ("trl", "off"),
}


def speed() -> dict[str, bool]:
    runs = {name: measure("benchmarks.harness.dpo_steps", *arguments) for name, arguments in TRAINERS.items()}
    ours, theirs = runs["longstraw"], runs["TRL"]
    print_row("Trainer", "Step", "Speed against TRL", "Peak memory", header=True)
    for name, run in runs.items():
        print_row(name, f"{run['seconds']:.1f} s", f"{theirs['seconds'] / run['seconds']:.2f}x", gib(run["peak_bytes"]))
    is_same = ours["weights"] == theirs["weights"] and abs(ours["logprob"] - theirs["logprob"]) < 0.01
    return {"both do the same work": is_same, "dpo is 1.8 times as fast": theirs["seconds"] >= 1.8 * ours["seconds"]}


def long() -> dict[str, bool]:
    settings = {"objective": "dpo", "model_name": MODEL, "max_context_length": LONG_TOKENS, "memory_budget": "2GiB"}
    text = english(LONG_TOKENS)
    row = {"prompt": text, "chosen": text[:150], "rejected": text[150:300]}
    run = train_on([row], {**settings, "overlong": "truncate_middle", "device": "cpu"})
    (step,) = run.steps
    print_row("Read", "Peak (predicted)", "Step", "Read, reference, replay, sweep", header=True)
    peak = f"{gib(run.peak_bytes)} ({step['memory/predicted_peak_bytes'] / GIB:.2f})"
    phases = ", ".join(f"{step[f'time/{phase}']:.0f}" for phase in ("read", "reference", "replay", "sweep"))
    print_row(f"{step['tokens/read']:,}", peak, f"{run.seconds:.0f} s", f"{phases} s")
    assert step["tokens/swept"] > LONG_TOKENS - 100 and step["grad_norm"] > 0
    return {"the long pair fits 2 GiB at once": run.peak_bytes < 2 * GIB and not step["memory/redone"]}


def main() -> None:
    parts = (speed, long)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    require_parts(parts, parser.parse_args().only)


if __name__ == "__main__":
    main()
