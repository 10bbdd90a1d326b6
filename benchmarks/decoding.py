"""Sampling on the reasoning work, the use of the decoder's slots, and a step with its state on disk.

Give `--baseline` the `src` folder of another checkout to time that beside this one, and `--llama-cpp` a built checkout
of llama.cpp to time that too. Each run is a new process, and they take turns.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial, update_wrapper
from pathlib import Path
from statistics import median

from benchmarks.harness.command import Case, Run, gib, print_row, require_parts
from benchmarks.harness.process import measure
from benchmarks.harness.steps import MODEL, RESPONSES

PROMPT_TOKENS, RESPONSE_TOKENS = 2048, 512
TRANSFORMERS_TOKENS = 16  # it is slow, and its first tokens are its fastest
REASONING = Case("SmolLM2-135M", PROMPT_TOKENS, RESPONSE_TOKENS, {"dtype": "float32"})
REFERENCE = Case("SmolLM2-135M", PROMPT_TOKENS, 32, {"dtype": "float32"})
ON_DISK = Case("SmolLM2-135M", 16_384, 32, {"dtype": "float32", "memory_budget": "2GiB", "capsule_ratio": 0.003})

LEAST_SAMPLING_SPEEDUP, LEAST_STEP_SPEEDUP, LEAST_DISK_SPEEDUP = 2.5, 1.5, 1.15
LEAST_OCCUPANCY = 0.85


def reasoning(arguments: argparse.Namespace) -> dict[str, bool]:
    runs = _in_turns(REASONING, arguments)
    print_row("Trainer", "Sampling, in each run", "A token", "Step", "Peak memory", header=True)
    for name, found in runs.items():
        per_token = 1000 * _median(found, "time/sample") / RESPONSE_TOKENS
        sampling, steps = _listed(found, "time/sample"), _listed(found, "time/step")
        print_row(name, sampling, f"{per_token:.0f} ms", steps, gib(max(run.peak_bytes for run in found)))
    if not arguments.baseline:
        return {}
    sampling, step = _speedup(runs, "time/sample"), _speedup(runs, "time/step")
    print(f"\nSampling is {sampling:.2f}x as fast as the baseline's, and the step {step:.2f}x.")
    return {
        f"sampling is {LEAST_SAMPLING_SPEEDUP}x as fast": sampling >= LEAST_SAMPLING_SPEEDUP,
        f"the step is {LEAST_STEP_SPEEDUP}x as fast": step >= LEAST_STEP_SPEEDUP,
    }


def peers(arguments: argparse.Namespace) -> dict[str, bool]:
    """Time the decoding alone, of the same responses' length after the same prompt's, with no adapter for the peers."""
    print_row("Decoder", "A token of 8 rows", header=True)

    def seconds(side: str, tokens: int = RESPONSE_TOKENS) -> float:
        return measure("benchmarks.harness.decoders", side, str(PROMPT_TOKENS), str(tokens))["seconds"]

    print_row("The machine's floor", f"{1000 * seconds('floor'):.0f} ms")
    print_row("longstraw", f"{1000 * seconds('longstraw'):.0f} ms")
    if arguments.llama_cpp:
        print_row("llama.cpp, with the prompt shared", f"{1000 * _llama_cpp_seconds(arguments.llama_cpp):.0f} ms")
    label = f"transformers' continuous batching, over the first {TRANSFORMERS_TOKENS} tokens"
    print_row(label, f"{1000 * seconds('transformers', TRANSFORMERS_TOKENS):.0f} ms")
    return {}


def slots(_arguments: argparse.Namespace) -> dict[str, bool]:
    found = measure("benchmarks.harness.occupancy", first_key="occupancy")
    print(
        f"{found['responses']} responses of {found['shortest']} to {found['longest']} tokens in {found['slots']} "
        f"slots: {found['occupancy']:.1%} full until the queue is empty, and {found['overall']:.1%} over all."
    )
    return {f"slots are {LEAST_OCCUPANCY:.0%} full": found["occupancy"] >= LEAST_OCCUPANCY}


def disk(arguments: argparse.Namespace) -> dict[str, bool]:
    speedup = _compare_steps(ON_DISK, arguments)
    return {f"the step on disk is {LEAST_DISK_SPEEDUP}x as fast": speedup >= LEAST_DISK_SPEEDUP} if speedup else {}


def reference(arguments: argparse.Namespace) -> dict[str, bool]:
    speedup = _compare_steps(REFERENCE, arguments)
    return {"the reference work is no slower": speedup >= 1} if speedup else {}


def _compare_steps(case: Case, arguments: argparse.Namespace) -> float | None:
    runs = _in_turns(case, arguments)
    print_row("Trainer", "Step, in each run", "Read", "Sample", "Sweep", "Peak memory", header=True)
    for name, found in runs.items():
        phases = (f"{_median(found, f'time/{phase}'):.1f} s" for phase in ("read", "sample", "sweep"))
        print_row(name, _listed(found, "time/step"), *phases, gib(max(run.peak_bytes for run in found)))
    if not arguments.baseline:
        return None
    print(f"\nThe step is {_speedup(runs, 'time/step'):.2f}x as fast as the baseline's.")
    return _speedup(runs, "time/step")


def _in_turns(case: Case, arguments: argparse.Namespace) -> dict[str, list[Run]]:
    cases = {"longstraw": case}
    if arguments.baseline:
        cases["baseline"] = replace(case, source=arguments.baseline)
    runs: dict[str, list[Run]] = {name: [] for name in cases}
    for _ in range(arguments.repeats):
        for name, one in cases.items():
            runs[name].append(one.train())
    return runs


def _median(runs: list[Run], metric: str) -> float:
    return median(run.steps[-1][metric] for run in runs)


def _listed(runs: list[Run], metric: str) -> str:
    return ", ".join(f"{run.steps[-1][metric]:.1f} s" for run in runs)


def _speedup(runs: dict[str, list[Run]], metric: str) -> float:
    return _median(runs["baseline"], metric) / _median(runs["longstraw"], metric)


def _llama_cpp_seconds(checkout: Path) -> float:
    """Return the time of a token in all rows, for the model in fp32 with llama.cpp's defaults otherwise."""
    from huggingface_hub import snapshot_download

    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    threads = str(measure("benchmarks.harness.decoders", "threads", first_key="threads")["threads"])
    with tempfile.TemporaryDirectory() as folder:
        converted = f"{folder}/model.gguf"
        convert = [
            sys.executable,
            checkout / "convert_hf_to_gguf.py",
            model,
            "--outtype",
            "f32",
            "--outfile",
            converted,
        ]
        subprocess.run(convert, check=True, capture_output=True)
        work = f"-npp {PROMPT_TOKENS} -ntg {RESPONSE_TOKENS} -npl {RESPONSES} -pps -kvu -c 8192 --output-format jsonl"
        bench = [checkout / "build/bin/llama-batched-bench", "-m", converted, "-t", threads, *work.split()]
        output = subprocess.run(bench, check=True, capture_output=True, text=True).stdout
    return json.loads(output[output.index("{") : output.rindex("}") + 1])["t_tg"] / RESPONSE_TOKENS


def main() -> None:
    parts = (reasoning, peers, slots, disk, reference)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    require_parts([update_wrapper(partial(part, arguments), part) for part in parts], arguments.only)


if __name__ == "__main__":
    main()
