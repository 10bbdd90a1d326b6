"""One trainer's steps of sft or pretraining. Run as a process of its own, it prints a line of JSON."""

import json
import random
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import yaml

from benchmarks.harness.steps import LORA_RANK, MODEL, trained_weights

RECIPE = Path(__file__).parents[2] / "examples/minimind.yaml"
STEPS, BATCH_SIZE = 5, 8  # the first step is not timed


def short_rows() -> list[dict[str, str]]:
    """Each step has one row of each length, from 30 to 170 words, of which the last third is the completion."""
    words, draw, rows = " ".join(topics["specialnames"].split()).split(), random.Random(0), []
    for length in list(range(30, 171, 20)) * STEPS:
        own = words[(start := draw.randrange(len(words) - length)) : start + length]
        rows.append({"prompt": " ".join(own[: length * 2 // 3]), "completion": " " + " ".join(own[length * 2 // 3 :])})
    return rows


def ours(objective: str, folder: Path) -> dict[str, Any]:
    from longstraw import LongStrawConfig, LongStrawTrainer

    settings: dict[str, Any] = {"objective": "sft", "model_name": MODEL, "lora_rank": LORA_RANK}
    if objective == "pretrain":
        settings = {"objective": objective, "model_name": folder / "start", "max_context_length": 512}
    config = LongStrawConfig(**settings, batch_size=BATCH_SIZE, shuffle_dataset=False, dtype="float32", device="cpu")
    trainer = LongStrawTrainer(config)
    rows = short_rows() if objective == "sft" else [{"text": "\n".join(topics.values())}]
    run = trainer.train(rows, num_steps=STEPS, save_steps=0, output_dir=folder / "run").output_dir
    ends = [
        line["time"] for line in map(json.loads, (run / "ledger.jsonl").read_text().splitlines()) if "flops" in line
    ]
    first = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    return _result(ends, first["loss"], trainer.model)


def theirs(objective: str, folder: Path) -> dict[str, Any]:
    """With the defaults that are fastest on a CPU: no activation checkpointing, and float32."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments
    from trl import SFTConfig, SFTTrainer

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.time())

    options = {"output_dir": str(folder / "run"), "max_steps": STEPS, "per_device_train_batch_size": BATCH_SIZE}
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "learning_rate": 1e-6}
    options |= {"train_sampling_strategy": "sequential", "save_strategy": "no", "logging_steps": 1, "report_to": "none"}
    model = AutoModelForCausalLM.from_pretrained(MODEL if objective == "sft" else folder / "start", dtype="float32")
    if objective == "sft":
        lora = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
        trainer = SFTTrainer(model, SFTConfig(**options), None, Dataset.from_list(short_rows()), peft_config=lora)
    else:
        ids = AutoTokenizer.from_pretrained(folder / "start")("\n".join(topics.values())).input_ids
        rows = [ids[start : start + 512] for start in range(0, 512 * STEPS * BATCH_SIZE, 512)]
        trainer = Trainer(
            model, TrainingArguments(**options), None, Dataset.from_dict({"input_ids": rows, "labels": rows})
        )
    trainer.add_callback(Clock())
    trainer.train()
    return _result(ends, trainer.state.log_history[0]["loss"], trainer.model)


def write_start(folder: Path) -> None:
    """The recipe's model, at random, with a tokenizer."""
    from transformers import AutoConfig, AutoModelForCausalLM, set_seed

    from longstraw.models.load.new_tokenizer import train_tokenizer

    shape = yaml.safe_load(RECIPE.read_text())["config_overrides"]
    set_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape)).save_pretrained(folder)
    train_tokenizer(topics.values(), shape["vocab_size"], folder)


def _result(ends: list[float], first_loss: float, model: Any) -> dict[str, Any]:
    """From the end of one step to the end of the next, so all that a trainer does between them counts."""
    assert len(ends) == STEPS
    seconds = fmean(later - earlier for earlier, later in pairwise(ends))
    return {"seconds": seconds, "first_loss": first_loss, "trained_weights": trained_weights(model)}


def main(trainer: str, objective: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        if objective == "pretrain":
            write_start(Path(name) / "start")
        print(json.dumps((ours if trainer == "longstraw" else theirs)(objective, Path(name))))


if __name__ == "__main__":
    main(*sys.argv[1:])
