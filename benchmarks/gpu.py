"""The doctor, the tests that need a GPU, and a timed step beside its plan. All figures go to one file.

It needs no network: the model has random weights, in the shape of a real one.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

from benchmarks.harness.command import PHASES, gib, print_row, require
from benchmarks.harness.full_size import SHAPES
from benchmarks.harness.process import measure, run

MOST_SECONDS, MOST_DOCTOR_SECONDS = 480, 120
MOST_TEST_PROCESSES = 14  # each takes about a GiB of the GPU
TEST_FILES = ("tests/gpu", "tests/kernels", "tests/compat", "tests/state", "tests/engine", "tests/train")


def doctor(_arguments: argparse.Namespace) -> dict[str, Any]:
    code, output, _ = run("longstraw", "doctor", "--device", "cuda", "--json")
    line = next((line for line in output.splitlines() if line.startswith('{"machine"')), None)
    if line is None:
        raise SystemExit(output)
    report = json.loads(line)
    for check in report["checks"]:
        print(f"{check['status']:<9}{check['name']}  {check['problem'] or ''}")
    return {"passed": code == 0, **report}


def tests(_arguments: argparse.Namespace) -> dict[str, Any]:
    processes = min(os.cpu_count() or 1, MOST_TEST_PROCESSES)
    code, output, _ = run("pytest", "-q", "-m", "cuda", "-n", str(processes), "--tb=short", *TEST_FILES)
    print(output)
    return {"passed": code == 0, "summary": output.splitlines()[-1]}


def step(arguments: argparse.Namespace) -> dict[str, Any]:
    found = _measure_step("longstraw", arguments)
    metrics, plan = found["metrics"], found["plan"]
    print_row("", "Step", *PHASES, "Peak memory", header=True)
    measured = [found["seconds"], *(metrics[f"time/{phase}"] for phase in PHASES)]
    print_row("Measured", *(f"{seconds:.1f} s" for seconds in measured), gib(found["gpu_bytes"]))
    predicted = [plan["step_seconds"], *(plan["phases"][phase]["seconds"] for phase in PHASES)]
    print_row("Predicted", *(f"{seconds:.1f} s" for seconds in predicted), gib(metrics["memory/predicted_peak_bytes"]))
    return found


def trl(arguments: argparse.Namespace) -> dict[str, Any]:
    found = _measure_step("trl", arguments)
    print(f"TRL's step takes {found['seconds']:.1f} s and {gib(found['gpu_bytes'])}.")
    return found


def _measure_step(trainer: str, arguments: argparse.Namespace) -> dict[str, Any]:
    work = (arguments.model, str(arguments.prompt_tokens), str(arguments.response_tokens))
    return {"work": work, **measure("benchmarks.harness.full_size_step", trainer, *work)}


def main() -> None:
    parts = {part.__name__: part for part in (doctor, tests, step, trl)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["doctor", "tests", "step"])
    parser.add_argument("--model", choices=SHAPES, default="Qwen3-4B")
    parser.add_argument("--prompt_tokens", type=int, default=32_768)
    parser.add_argument("--response_tokens", type=int, default=1024)
    parser.add_argument("--output", type=Path, default=Path("gpu-figures.json"))
    arguments = parser.parse_args()

    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    figures: dict[str, dict[str, Any]] = {}
    for name in arguments.parts:
        started = time.perf_counter()
        figures[name] = parts[name](arguments) | {"wall_seconds": time.perf_counter() - started}
        arguments.output.write_text(json.dumps(figures, indent=2))
        print(f"\n{name} took {figures[name]['wall_seconds']:.0f} s.\n", flush=True)
    print(f"The figures are in {arguments.output}.")

    targets = {f"{name} passes": found["passed"] for name, found in figures.items() if "passed" in found}
    if "doctor" in figures:
        targets[f"doctor takes at most {MOST_DOCTOR_SECONDS} s"] = (
            figures["doctor"]["wall_seconds"] <= MOST_DOCTOR_SECONDS
        )
    if arguments.parts == parser.get_default("parts"):
        targets[f"all takes at most {MOST_SECONDS} s"] = (
            sum(each["wall_seconds"] for each in figures.values()) <= MOST_SECONDS
        )
    require(targets)


if __name__ == "__main__":
    main()
