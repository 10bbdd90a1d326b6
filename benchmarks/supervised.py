"""The speed of sft and of pretraining beside TRL and transformers, and sft on a long row in 2 GiB."""

import argparse
from statistics import median

from benchmarks.harness.command import GIB, english, gib, print_row, require_parts, train_on
from benchmarks.harness.process import measure
from benchmarks.harness.steps import MODEL

REPEATS, LONG_TOKENS = 2, 16_384


def _beside(objective: str, other: str) -> dict[str, bool]:
    print_row(objective, "Step, median (range)", "Peak memory", "First loss", header=True)
    turns = [
        [measure("benchmarks.harness.supervised_steps", name, objective) for name in ("longstraw", other)]
        for _ in range(REPEATS)
    ]
    for name, runs in zip(("longstraw", other), zip(*turns, strict=True), strict=True):
        times = [run["seconds"] for run in runs]
        spread = f"{median(times):.1f} s ({min(times):.1f} to {max(times):.1f})"
        print_row(name, spread, gib(max(run["peak_bytes"] for run in runs)), f"{runs[0]['first_loss']:.4f}")
    ratios = [theirs["seconds"] / ours["seconds"] for ours, theirs in turns]
    print(f"\nlongstraw is {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) as fast.")
    ours, theirs = turns[0]
    is_same = (
        ours["trained_weights"] == theirs["trained_weights"] and abs(ours["first_loss"] - theirs["first_loss"]) < 0.01
    )
    return {f"{objective} does the same work": is_same, f"{objective} is as fast as {other}": median(ratios) >= 1}


def sft() -> dict[str, bool]:
    return _beside("sft", "SFTTrainer")


def pretrain() -> dict[str, bool]:
    return _beside("pretrain", "Trainer")


def long() -> dict[str, bool]:
    settings = {"objective": "sft", "model_name": MODEL, "max_context_length": LONG_TOKENS, "memory_budget": "2GiB"}
    row = {"prompt": english(LONG_TOKENS), "completion": english(64)}
    run = train_on([row], {**settings, "overlong": "truncate_middle", "device": "cpu"})
    (step,) = run.steps
    print_row("Tokens", "Trained", "Peak (predicted)", "Step", "Read, batch, sweep", header=True)
    peak = f"{gib(run.peak_bytes)} ({step['memory/predicted_peak_bytes'] / GIB:.2f})"
    phases = ", ".join(f"{step[f'time/{phase}']:.0f}" for phase in ("read", "batch", "sweep"))
    print_row(f"{step['prompt_tokens']:,}", step["trained_tokens"], peak, f"{run.seconds:.0f} s", f"{phases} s")
    assert step["prompt_tokens"] == LONG_TOKENS and step["grad_norm"] > 0
    return {"the long row fits 2 GiB at once": run.peak_bytes < 2 * GIB and not step["memory/redone"]}


def main() -> None:
    parts = (sft, pretrain, long)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    require_parts(parts, parser.parse_args().only)


if __name__ == "__main__":
    main()
