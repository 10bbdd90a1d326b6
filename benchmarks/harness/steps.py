"""One trainer's GRPO steps on one work. Run as a process of its own, it prints a line of JSON."""

import argparse
import json
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESPONSES = 8
LORA_RANK = 16

OUR_SETTINGS = {"exact": {}, "exact-2GiB": {"memory_budget": "2GiB"}, "detached": {"gradient": "detached"}}
TRAINERS = {
    "exact": "longstraw, exact",
    "exact-2GiB": "longstraw, exact, in 2 GiB",
    "detached": "longstraw, detached",
    "trl": "TRL",
    "trl-no-checkpointing": "TRL, activation checkpointing off",
}


@dataclass(frozen=True)
class Work:
    document_tokens: int
    response_tokens: int
    questions: int = 1
    question_tokens: int = 0

    def prompts(self, model: str = MODEL) -> list[str]:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(model)

        def start_of(text: str, tokens: int) -> str:
            return tokenizer.decode(tokenizer(text, verbose=False).input_ids[:tokens])

        document = start_of(topics["specialnames"], self.document_tokens)
        subjects = [" ".join(topics[name].split()[8:80]) for name in sorted(topics)[: self.questions]]
        return [document + start_of(f" {subject}", self.question_tokens) for subject in subjects]


WORKS = {"reference": Work(2048, 32), "questions": Work(2048, 32, 8, 32), "short": Work(100, 128)}


@dataclass
class Step:
    """The last step of a run."""

    seconds: float
    grad_norm: float
    prompt_tokens: int
    response_tokens: int  # of each
    trained_weights: int
    phases: dict[str, float] = field(default_factory=dict)


def place_in_group(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs within each group, so that no trainer can skip its backward pass."""
    assert len(completion_ids) == RESPONSES
    return [float(place) for place in range(RESPONSES)]


def trained_weights(model: Any) -> int:
    return sum(p.numel() for p in model.parameters() if p.requires_grad)


def longstraw_step(prompts: list[str], response_tokens: int, steps: int, folder: Path, **settings: Any) -> Step:
    from longstraw import LongStrawConfig, LongStrawTrainer

    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    config = LongStrawConfig(
        model_name=MODEL,
        lora_rank=LORA_RANK,
        prompts_per_step=len(prompts),
        num_generations=RESPONSES,
        min_completion_length=response_tokens,
        max_completion_length=response_tokens,
        **settings,
    )
    trainer = LongStrawTrainer(config, place_in_group)
    result = trainer.train(folder / "rows.jsonl", num_steps=steps, output_dir=folder / "run")
    last = json.loads((result.output_dir / "metrics.jsonl").read_text().splitlines()[-1])
    phases = {phase: last[f"time/{phase}"] for phase in ("read", "sample", "replay", "sweep")}
    assert (phases["sweep"] > 0) == (config.gradient == "exact") and not last["memory/redone"]
    lengths = (last["prompt_tokens"] // len(prompts), last["completions/min_length"])
    return Step(last["time/step"], last["grad_norm"], *lengths, trained_weights(trainer.model), phases)


def trl_step(
    model: Any,
    prompt: str,
    response_tokens: int,
    checkpointing: bool,
    device: str,
    dtype: str,
    steps: int,
    folder: Path,
    tokenizer: Any = None,
) -> Step:
    """`model` is a name, or a model that comes with its `tokenizer` and is left as it was."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    marks: list[float] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if device == "cuda":
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    config = GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs=None if tokenizer else {"dtype": getattr(torch, dtype)},
        use_cpu=device == "cpu",
        bf16=dtype == "bfloat16",
        fp16=dtype == "float16",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=RESPONSES,
        num_generations=RESPONSES,
        max_completion_length=response_tokens,
        generation_kwargs={"min_new_tokens": response_tokens},
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **({} if checkpointing else {"activation_checkpointing": False}),
    )
    rows = Dataset.from_list([{"prompt": prompt}] * steps)
    adapter = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    trainer = GRPOTrainer(
        model, place_in_group, config, rows, processing_class=tokenizer, peft_config=adapter, callbacks=[Clock()]
    )
    trainer.train()
    assert any(getattr(module, "gradient_checkpointing", False) for module in trainer.model.modules()) == checkpointing
    last = trainer.state.log_history[steps - 1]
    prompt_tokens = int(last["num_tokens"]) // steps // RESPONSES - response_tokens
    lengths = (prompt_tokens, last["completions/min_length"])
    step = Step(marks[-1] - marks[-2], last["grad_norm"], *lengths, trained_weights(trainer.model))
    trainer.model.unload()
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("trainer", choices=TRAINERS)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("dtype", choices=["auto", "float32", "bfloat16", "float16"])
    arguments = parser.parse_args()

    import torch

    from longstraw.models.devices import choose_device, choose_dtype, device_name, dtype_name

    device = choose_device(arguments.device)
    dtype = dtype_name(choose_dtype(arguments.dtype, device))
    on_gpu = device.type == "cuda"
    steps = 3 if on_gpu else 1  # a GPU spends its first step loading kernels
    work, trainer = WORKS[arguments.work], arguments.trainer
    prompts, tokens = work.prompts(), work.response_tokens
    with tempfile.TemporaryDirectory() as folder:
        if trainer in OUR_SETTINGS:
            settings = {**OUR_SETTINGS[trainer], "device": device.type, "dtype": dtype}
            step = longstraw_step(prompts, tokens, steps, Path(folder), **settings)
        else:  # it shares nothing between questions, so one is timed and stands for each
            step = trl_step(MODEL, prompts[0], tokens, trainer == "trl", device.type, dtype, steps, Path(folder))
            step.seconds *= len(prompts)
    assert (step.prompt_tokens, step.response_tokens) == (work.document_tokens + work.question_tokens, tokens)
    assert 0 < step.grad_norm < torch.inf, "the backward pass did not run"
    gpu_bytes = torch.cuda.max_memory_allocated() if on_gpu else None
    print(json.dumps({**asdict(step), "gpu_bytes": gpu_bytes, "setup": f"{device_name(device)}, {dtype}"}))


if __name__ == "__main__":
    main()
