"""One whole exact step on millions of tokens, and on the longest prompts of two quadratic models, in 2 GiB."""

import argparse

from benchmarks.harness.command import GIB, PHASES, Case, gib, print_row, require

BUDGET = {"memory_budget": "2GiB"}
CAPSULE = {**BUDGET, "capsule_ratio": 0.003, "dtype": "float32"}
CASES = {
    "linear": [Case("hybrid-4", 2_097_152, 8, CAPSULE), Case("hybrid-4", 4_456_448, 8, CAPSULE)],
    "quadratic": [Case("hybrid-8", 131_072, 8, CAPSULE), Case("SmolLM2-135M", 16_384, 32, BUDGET)],
}
MOST_GROWTH = 0.15  # of the time for each token, between the linear cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES)
    only = parser.parse_args().only
    columns = (
        "Peak (predicted)",
        "State and gradient: device, disk",
        "Step (predicted)",
        "Read, sample, replay, sweep",
    )
    print_row("Model", "Prompt tokens", *columns, header=True)
    targets, seconds_per_token = {}, []
    for kind in [only] if only else CASES:
        for case in CASES[kind]:
            plan, run = case.plan(), case.train()
            (step,) = run.steps
            print_row(
                case.model,
                f"{case.tokens:,}",
                f"{gib(run.peak_bytes)} ({plan['peak_device_bytes'] / GIB:.2f})",
                ", ".join(f"{step[f'memory/tier/{tier}_bytes'] / 2**20:,.0f}" for tier in ("device", "disk")) + " MiB",
                f"{run.seconds:.0f} s ({plan['step_seconds']:.0f})",
                ", ".join(f"{step[f'time/{phase}']:.0f}" for phase in PHASES) + " s",
            )
            targets[f"{case.model} at {case.tokens:,} tokens fits at once"] = (
                run.peak_bytes < 2 * GIB and not step["memory/redone"]
            )
            seconds_per_token.append(run.seconds / case.tokens)
    if only != "quadratic":
        growth = seconds_per_token[1] / seconds_per_token[0] - 1
        print(f"\nThe time for each token changes by {growth:+.1%} between the first two.")
        targets[f"the time for each token grows by at most {MOST_GROWTH:.0%}"] = growth <= MOST_GROWTH
    require(targets)


if __name__ == "__main__":
    main()
