"""What `longstraw plan` predicts for five jobs on GPUs, and small twins of those jobs run beside their plans."""

import argparse
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness.command import Case, gib, print_row, require_parts
from benchmarks.harness.full_size import SHAPES
from benchmarks.harness.process import measure

MOST_GAIN_BY_HAND, MOST_PEAK_ERROR, MOST_MOVED_ERROR = 1.05, 0.15, 0.1


@dataclass(frozen=True)
class Job:
    model: str
    device: str
    gpus: int
    prompts: int
    context: int
    completion: int
    most_minutes: int
    twin: Case  # on a CPU, under a budget that makes it use what the job does


def _twin(model: str, tokens: int, response_tokens: int, budget_mib: int, **settings: Any) -> Case:
    return Case(model, tokens, response_tokens, {"dtype": "float32", "memory_budget": f"{budget_mib}MiB", **settings})


JOBS = [
    Job("Qwen3-4B", "RTX4090", 1, 1, 32_768, 4096, 4, _twin("dense twin", 3072, 256, 1700)),
    Job("Qwen3-8B", "H100", 1, 1, 131_072, 8192, 6, _twin("dense twin", 4096, 128, 1700)),
    Job("Qwen3.6-27B", "H100", 1, 1, 131_072, 4096, 8, _twin("hybrid twin", 4096, 128, 1250)),
    Job("Qwen3.6-27B", "H100", 8, 1, 131_072, 8192, 5, _twin("hybrid twin", 4096, 128, 1250, num_gpus=2)),
    Job(
        "Qwen3.6-27B",
        "H100",
        8,
        128,
        70_000,
        10_000,
        120,
        _twin("hybrid twin", 2048, 128, 1100, num_gpus=2, prompts_per_step=4),
    ),
]


def predicted() -> dict[str, bool]:
    print_row("Model", "GPUs", "Prompts", "Context, completion", "Step", "Sampling", "Best size by hand", header=True)
    targets = {}
    for number, job in enumerate(JOBS, start=1):
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(SHAPES[job.model]))
            settings = {
                "model_name": folder,
                "device": job.device,
                "num_gpus": job.gpus,
                "prompts_per_step": job.prompts,
                "max_context_length": job.context,
                "max_completion_length": job.completion,
            }
            found = measure("benchmarks.harness.by_hand", json.dumps(settings))
        gain = found["seconds"] / found["by_hand_seconds"]
        print_row(
            job.model,
            f"{job.gpus} {job.device}",
            job.prompts,
            f"{job.context:,}, {job.completion:,}",
            f"{found['seconds'] / 60:.1f} min",
            f"{found['sampling_seconds'] / found['seconds']:.0%}",
            f"{gain - 1:.1%} faster",
        )
        targets[f"job {number} takes at most {job.most_minutes} minutes"] = found["seconds"] <= 60 * job.most_minutes
        targets[f"no size set by hand is much faster for job {number}"] = gain <= MOST_GAIN_BY_HAND
    return targets


def twins() -> dict[str, bool]:
    print_row("Twin", "Tokens", "Budget", "Uses", "Peak", "Predicted", "Moved", "Predicted", header=True)
    targets = {}
    for number, job in enumerate(JOBS, start=1):
        case = job.twin
        plan, run = case.plan(), case.train()
        moved_bytes = run.steps[0]["memory/moved_bytes"]
        planned_bytes = sum(phase["moved_bytes"] for phase in plan["phases"].values())
        peak_error = plan["peak_device_bytes"] / run.peak_bytes - 1
        moved_error = planned_bytes / moved_bytes - 1 if moved_bytes else float(planned_bytes > 0)
        print_row(
            f"{number}: {case.model}",
            f"{case.tokens:,}, {case.response_tokens}",
            case.settings["memory_budget"],
            ", ".join(_features(plan)),
            gib(run.peak_bytes),
            f"{peak_error:+.0%}",
            gib(moved_bytes),
            f"{moved_error:+.0%}",
        )
        has_planned_sizes = all(run.steps[0][name] == value for name, value in plan["sizes"].items())
        targets[f"twin {number} runs with the plan's sizes"] = has_planned_sizes
        targets[f"twin {number}'s peak is within {MOST_PEAK_ERROR:.0%}"] = abs(peak_error) <= MOST_PEAK_ERROR
        targets[f"twin {number}'s moved bytes are within {MOST_MOVED_ERROR:.0%}"] = abs(moved_error) <= MOST_MOVED_ERROR
    return targets


def _features(plan: dict[str, Any]) -> list[str]:
    layout = plan["layout"]
    features = {
        "gradient offloaded": plan["tiers"]["gradient"]["disk"],
        "pages borrowed to sample": 0
        < plan["phases"]["sample"]["moved_bytes"]
        <= plan["batch"]["prompts"] * plan["state_bytes"],
        "attention kept": plan["sizes"]["keep_attention"],
        "layers recomputed": plan["sizes"]["recompute_layers"],
        "graphs kept": plan["sizes"]["kept_tokens"],
        "prompts together": plan["batch"]["prompts_at_once"] > 1,
        "context parallel": layout["num_gpus"] > layout["data_parallel_size"],
        "data parallel": layout["data_parallel_size"] > 1,
    }
    return [name for name, is_used in features.items() if is_used]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["predicted", "twins"])
    require_parts([predicted, twins], parser.parse_args().only)


if __name__ == "__main__":
    main()
