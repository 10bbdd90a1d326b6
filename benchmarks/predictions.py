"""What `longstraw plan` predicts, beside what `longstraw train` then takes."""

from benchmarks.harness.command import Case, Run, gib, print_row, require

MOST_PEAK_ERROR, MOST_TIME_ERROR = 0.15, 0.3
FP32 = {"dtype": "float32"}
CASES = [
    Case("SmolLM2-135M", 2048),
    Case("SmolLM2-135M", 4096, 32, {"memory_budget": "1600MiB"}),
    Case("SmolLM2-135M", 1024, 32, FP32),
    Case("SmolLM2-135M", 1536, 32, {"lora_rank": 0}),
    Case("SmolLM2-135M", 4096, 16, {"gradient": "detached", "beta": 0.05}),
    Case("GPT-2", 960, 64),
    Case("hybrid-4", 131_072, 32, {**FP32, "capsule_ratio": 0.003}),
    Case("hybrid-8", 24_576, 32),
    Case("small GLM", 20_480, 32, FP32),
    Case("small Qwen3", 6144, 48),
    Case("small Mistral", 16_384, 16, FP32),
]


def train_beside_plan(case: Case) -> tuple[Run, float, float]:
    """Return the run, and the relative errors of the plan's peak and of its time."""
    plan, run = case.plan(), case.train()
    return run, plan["peak_device_bytes"] / run.peak_bytes - 1, plan["step_seconds"] / run.seconds - 1


def main() -> None:
    print_row("Model", "Tokens: prompt, response", "Settings", "Peak", "Predicted", "Step", "Predicted", header=True)
    targets = {}
    for number, case in enumerate(CASES, start=1):
        run, peak_error, time_error = train_beside_plan(case)
        print_row(
            case.model,
            f"{case.tokens:,}, {case.response_tokens}",
            ", ".join(f"{name} {value}" for name, value in case.settings.items()),
            gib(run.peak_bytes),
            f"{peak_error:+.0%}",
            f"{run.seconds:.1f} s",
            f"{time_error:+.0%}",
        )
        targets[f"row {number}'s peak is within {MOST_PEAK_ERROR:.0%}"] = abs(peak_error) <= MOST_PEAK_ERROR
        targets[f"row {number}'s time is within {MOST_TIME_ERROR:.0%}"] = abs(time_error) <= MOST_TIME_ERROR
    require(targets)


if __name__ == "__main__":
    main()
