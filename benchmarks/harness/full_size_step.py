"""GRPO steps of a random model of a real one's shape. Run as a process of its own, it prints a line of JSON."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness.command import english
from benchmarks.harness.full_size import SHAPES, byte_tokenizer, random_model
from benchmarks.harness.steps import LORA_RANK, RESPONSES, place_in_group, trl_step


def longstraw_steps(model: Any, prompt: str, response_tokens: int, folder: Path) -> dict[str, Any]:
    """Return the second step beside its plan. The first step also chooses and compiles the kernels."""
    from longstraw import LongStrawConfig, LongStrawTrainer, plan_run

    config = LongStrawConfig(
        device=model.device.type,
        dtype="bfloat16",
        lora_rank=LORA_RANK,
        num_generations=RESPONSES,
        max_context_length=len(prompt) + response_tokens,
        min_completion_length=response_tokens,
        max_completion_length=response_tokens,
    )
    trainer = LongStrawTrainer(config, place_in_group, model, byte_tokenizer())
    run = trainer.train([{"prompt": prompt}], num_steps=2, output_dir=folder / "run").output_dir
    first, last = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert (last["prompt_tokens"], last["completions/min_length"]) == (len(prompt), response_tokens)
    assert last["grad_norm"] > 0 and last["time/sweep"] > 0 and not last["memory/redone"]
    model.config.save_pretrained(folder / "config")
    plan = plan_run(config, model_name=folder / "config", memory_budget=f"{last['memory/budget_bytes'] >> 20}MiB")
    return {
        "seconds": last["time/step"],
        "gpu_bytes": last["memory/peak_bytes"],
        "first_seconds": first["time/step"],
        "metrics": last,
        "plan": plan.as_dict(),
        "kernels": json.loads((run / "run.json").read_text())["kernels"],
    }


def trl_steps(model: Any, prompt: str, response_tokens: int, folder: Path) -> dict[str, Any]:
    """Return TRL's second step. Its first is on a short prompt, which loads the kernels."""
    import torch

    device = model.device.type
    trl_step(model, prompt[:64], 2, True, device, "bfloat16", 1, folder, byte_tokenizer())
    step = trl_step(model, prompt, response_tokens, True, device, "bfloat16", 1, folder, byte_tokenizer())
    assert (step.prompt_tokens, step.response_tokens) == (len(prompt), response_tokens) and step.grad_norm > 0
    return {"seconds": step.seconds, "gpu_bytes": torch.cuda.max_memory_allocated()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=["longstraw", "trl"])
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("prompt_tokens", type=int)
    parser.add_argument("response_tokens", type=int)
    arguments = parser.parse_args()

    positions = max(SHAPES[arguments.model]["max_position_embeddings"], 2 * arguments.prompt_tokens)
    model = random_model(SHAPES[arguments.model] | {"max_position_embeddings": positions}, "cuda")
    prompt = english(arguments.prompt_tokens).encode("ascii", "ignore").decode()[: arguments.prompt_tokens]
    steps = longstraw_steps if arguments.trainer == "longstraw" else trl_steps
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(steps(model, prompt, arguments.response_tokens, Path(folder))))


if __name__ == "__main__":
    main()
