"""One exact GRPO step at 32,768 tokens in 2 GiB, for small models with the newest kinds of layer, beside its plan."""

from benchmarks.harness.command import GIB, Case, gib, print_row, require
from benchmarks.predictions import MOST_PEAK_ERROR, train_beside_plan

MODELS = ("small Nemotron-H", "small Qwen4", "small DeepSeek-V4")
SETTINGS = {"memory_budget": "2GiB", "dtype": "float32"}


def main() -> None:
    print_row("Model", "Peak", "Predicted", "Step", "Predicted", header=True)
    targets = {}
    for model in MODELS:
        run, peak_error, time_error = train_beside_plan(Case(model, 32_768, 32, SETTINGS))
        print_row(model, gib(run.peak_bytes), f"{peak_error:+.0%}", f"{run.seconds:.1f} s", f"{time_error:+.0%}")
        targets[f"{model} fits in 2 GiB"] = run.peak_bytes <= 2 * GIB
        targets[f"the peak of {model} is within {MOST_PEAK_ERROR:.0%}"] = abs(peak_error) <= MOST_PEAK_ERROR
    require(targets)


if __name__ == "__main__":
    main()
