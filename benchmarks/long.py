"""One whole exact GRPO step of a small hybrid on 2,097,152 tokens, through the command, in under 2 GiB.

Peak resident memory is measured from outside the process.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.process import measure
from benchmarks.steps import MODEL

BUDGET = 2 * 2**30
RESPONSE_TOKENS = 8
SMALL_HYBRID = {
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "max_position_embeddings": 2**23,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,  # three recurrent layers, and then one of attention
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
    "eos_token_id": 2,
}


def place_in_group(completions: list[str]) -> list[int]:
    return list(range(len(completions)))


def prepare(folder: Path, tokens: int) -> None:
    from pydoc_data.topics import topics

    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **SMALL_HYBRID)).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    english = "\n".join(topics.values())
    copies = tokens // len(tokenizer(english, verbose=False).input_ids) + 2  # the command cuts it to length
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": english * copies}))
    print(json.dumps({"seconds": 0}))


def step(folder: Path, tokens: int) -> None:
    from longstraw.cli.main import main

    settings = {
        "model_name": folder,
        "train_data": folder / "rows.jsonl",
        "output_dir": folder / "run",
        "reward": f"{__file__}:place_in_group",
        "max_context_length": tokens + RESPONSE_TOKENS,
        "overlong": "truncate_middle",
        "min_completion_length": RESPONSE_TOKENS,
        "max_completion_length": RESPONSE_TOKENS,
        "capsule_ratio": 0.003,
        "device": "cpu",
        "dtype": "float32",
    }
    assert main(["train", *(f"--{name}={value}" for name, value in settings.items())]) == 0
    metrics = json.loads((folder / "run/metrics.jsonl").read_text())
    assert metrics["prompt_tokens"] == tokens and metrics["time/sweep"] > 0 and metrics["grad_norm"] > 0
    print(json.dumps({"seconds": metrics["time/step"], **metrics}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2**21])
    parser.add_argument("--part", nargs=2, metavar=("prepare|step", "FOLDER"), help="Do one part, in this process.")
    arguments = parser.parse_args()
    if arguments.part:
        return {"prepare": prepare, "step": step}[arguments.part[0]](Path(arguments.part[1]), arguments.tokens[0])

    print("| Prompt tokens | Peak memory | State and gradient: device, disk | Step | Read, sample, replay, sweep |")
    print("|---|---|---|---|---|")
    peaks = []
    for tokens in arguments.tokens:
        with tempfile.TemporaryDirectory() as folder:
            measure("benchmarks.long", f"--tokens={tokens}", "--part", "prepare", folder)
            run = measure("benchmarks.long", f"--tokens={tokens}", "--part", "step", folder)
        peaks.append(run["peak_bytes"])
        tiers = ", ".join(f"{run[f'memory/tier/{tier}_bytes'] / 2**20:,.0f} MiB" for tier in ("device", "disk"))
        phases = ", ".join(f"{run[f'time/{phase}']:.0f}" for phase in ("read", "sample", "replay", "sweep"))
        print(
            f"| {tokens:,} | {peaks[-1] / 2**30:.2f} GiB | {tiers} | {run['seconds']:.0f} s | {phases} s |", flush=True
        )
    if max(peaks) >= BUDGET:
        raise SystemExit("Missed: a step takes over 2 GiB.")
    return None


if __name__ == "__main__":
    main()
