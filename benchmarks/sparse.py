"""One exact GRPO step of a small GLM at 32,768 tokens, beside the longest prompt that stock autograd fits in 3 GiB.

Each run is a new process, whose peak resident memory is measured from outside.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness.models import SMALL_GLM, random_model
from benchmarks.harness.process import measure
from benchmarks.harness.steps import MODEL

BUDGET = 3 * 2**30
PROMPT_TOKENS, RESPONSES, RESPONSE_TOKENS = 32_768, 8, 32
STOCK_STEP = 256  # the search for the stock model's longest prompt goes up by this


def small_glm():
    from longstraw.models.targets import add_lora

    return add_lora(random_model("small GLM"), 16, 32, False, ["all-linear"])


def longstraw_step(tokens: int, folder: Path) -> dict:
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    from longstraw import LongStrawConfig, LongStrawTrainer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.decode(tokenizer("\n".join(topics.values()), verbose=False).input_ids[:tokens])
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": prompt}))
    lengths = {"min_completion_length": RESPONSE_TOKENS, "max_completion_length": RESPONSE_TOKENS}
    config = LongStrawConfig(device="cpu", kept_tokens=0, num_generations=RESPONSES, **lengths)
    trainer = LongStrawTrainer(config, lambda completions: list(range(len(completions))), small_glm(), tokenizer)
    result = trainer.train(folder / "rows.jsonl", num_steps=1, output_dir=folder / "run")
    metrics = json.loads((result.output_dir / "metrics.jsonl").read_text())
    assert metrics["prompt_tokens"] == tokens and metrics["time/sweep"] > 0 and metrics["grad_norm"] > 0
    return {"seconds": metrics["time/step"], **{name: metrics[f"time/{name}"] for name in ("read", "sweep")}}


def stock_step(tokens: int, checkpointing: bool) -> dict:
    """Less than a step: forward and backward over the prompt and one response."""
    import torch

    model = small_glm().train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.randint(SMALL_GLM["vocab_size"], (1, tokens + RESPONSE_TOKENS))
    started = time.perf_counter()
    logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=RESPONSE_TOKENS).logits[0]
    torch.nn.functional.cross_entropy(logits, ids[0, tokens:]).backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in model.parameters())
    return {"seconds": time.perf_counter() - started}


def run(trainer: str, tokens: int) -> dict:
    result = {**measure("benchmarks.sparse", "--one", trainer, str(tokens)), "tokens": tokens}
    print(
        f"{trainer} at {tokens:,}: {result['seconds']:.1f} s, {result['peak_bytes'] / 2**30:.2f} GiB", file=sys.stderr
    )
    return result


def longest_that_fits(trainer: str) -> dict:
    fits = run(trainer, 8 * STOCK_STEP)
    assert fits["peak_bytes"] < BUDGET
    while (longer := run(trainer, fits["tokens"] + STOCK_STEP))["peak_bytes"] < BUDGET:
        fits = longer
    return fits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=2, metavar=("TRAINER", "TOKENS"), help="Make one run, in this process.")
    if one := parser.parse_args().one:
        trainer, tokens = one[0], int(one[1])
        with tempfile.TemporaryDirectory() as folder:
            ours = trainer == "longstraw"
            print(json.dumps(longstraw_step(tokens, Path(folder)) if ours else stock_step(tokens, trainer != "stock")))
        return

    ours = run("longstraw", PROMPT_TOKENS)
    rows = {
        "longstraw, a whole exact step": ours,
        "Stock autograd, one response": longest_that_fits("stock"),
        "The same with activation checkpointing": longest_that_fits("checkpointing"),
    }
    print("| Trainer | Prompt tokens | Peak memory | Time |\n|---|---|---|---|")
    for name, row in rows.items():
        print(f"| {name} | {row['tokens']:,} | {row['peak_bytes'] / 2**30:.2f} GiB | {row['seconds']:.1f} s |")
    print(f"\nlongstraw: read {ours['read']:.1f} s, sweep {ours['sweep']:.1f} s")
    if ours["peak_bytes"] >= BUDGET:
        raise SystemExit("Missed: longstraw takes over 3 GiB.")


if __name__ == "__main__":
    main()
