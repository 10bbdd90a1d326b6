"""One trainer's steps of DPO. Run as a process of its own, it prints a line of JSON."""

import json
import sys
import tempfile
import time
from importlib import import_module
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig

from benchmarks.harness.command import english
from benchmarks.harness.steps import LORA_RANK, MODEL, trained_weights

PROMPT_TOKENS, COMPLETION_TOKENS = 2048, 32


def pairs(prompt_tokens: int, count: int) -> list[dict[str, str]]:
    """No two prompts begin alike, so only a pair's own sides share anything."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(english(count * 100 + prompt_tokens + 200)).input_ids
    rows = []
    for start in range(0, count * 100, 100):
        prompt, rest = ids[start : start + prompt_tokens], ids[start + prompt_tokens :]
        parts = prompt, rest[:COMPLETION_TOKENS], rest[COMPLETION_TOKENS : 2 * COMPLETION_TOKENS]
        rows.append(dict(zip(("prompt", "chosen", "rejected"), map(tokenizer.decode, parts), strict=True)))
    return rows


def main(package: str, checkpointing: str) -> None:
    """The same script for both packages. Its second step is timed."""
    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.time())

    with tempfile.TemporaryDirectory() as folder:
        options = {"use_cpu": True, "bf16": False, "save_strategy": "no", "logging_steps": 1, "max_length": None}
        options |= {"gradient_checkpointing": checkpointing == "on", "train_sampling_strategy": "sequential"}
        trainer = import_module(package).DPOTrainer(
            MODEL,
            args=DPOConfig(folder, per_device_train_batch_size=1, max_steps=2, **options),
            train_dataset=Dataset.from_list(pairs(PROMPT_TOKENS, 2)),
            peft_config=LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear"),
            callbacks=[Clock()],
        )
        trainer.train()
    logprob = trainer.state.log_history[0]["logps/chosen"]
    print(json.dumps({"seconds": ends[1] - ends[0], "logprob": logprob, "weights": trained_weights(trainer.model)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
