"""One trainer's step on episodes of fixed lengths. Run as a process of its own, it prints a line of JSON.

No small model calls tools on demand, so the tokenizer parses every turn as a call, for both trainers alike.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness.command import english, place_in_group, read_lines
from benchmarks.harness.steps import LORA_RANK, RESPONSES

RESULT_TOKENS = 16  # with those that the template puts around a result
_CALL = {"type": "function", "function": {"name": "look", "arguments": {"text": "{content}"}}}
_EVERY_TURN_CALLS = {
    "start_anchor": "<|im_start|>assistant\n",
    "defaults": {"role": "assistant"},
    "fields": {"tool_calls": {"open_pattern": r"(?=[\s\S])", "repeats": True, "transform": _CALL}},
}


def look(text: str) -> str:
    """Look something up.

    Args:
        text: What to look for.
    """
    return "There is nothing like it here"


def task(model: str, context_tokens: int) -> tuple[Any, list[dict[str, str]]]:
    """Return the tokenizer, and a prompt of exactly so many tokens."""
    from transformers import AutoTokenizer

    from longstraw.agents.dossier import CHAT_TEMPLATE
    from longstraw.data.tokens import tokenize

    tokenizer = AutoTokenizer.from_pretrained(model, chat_template=CHAT_TEMPLATE, padding_side="left")
    tokenizer.response_template = _EVERY_TURN_CALLS
    ids = tokenize(tokenizer, english(context_tokens), add_special_tokens=False)
    length = context_tokens
    for _ in range(10):
        prompt = [{"role": "user", "content": tokenizer.decode(ids[:length].tolist()) + "."}]
        text = tokenizer.apply_chat_template(prompt, tools=[look], add_generation_prompt=True, tokenize=False)
        excess = len(tokenize(tokenizer, text, add_special_tokens=False)) - context_tokens
        if not excess:
            return tokenizer, prompt
        length -= excess
    raise AssertionError("No prompt has that length.")


def episode_tokens(turns: int, turn_tokens: int) -> int:
    return turns * turn_tokens + (turns - 1) * RESULT_TOKENS


def longstraw_step(
    model: str, context_tokens: int, turns: int, turn_tokens: int, folder: Path, **settings: Any
) -> dict[str, Any]:
    from longstraw import LongStrawConfig, LongStrawTrainer

    tokenizer, prompt = task(model, context_tokens)
    length = episode_tokens(turns, turn_tokens) + turns - 1  # unlike TRL, we close a cut turn with an end token
    config = LongStrawConfig(
        model_name=model,
        lora_rank=LORA_RANK,
        max_context_length=context_tokens + length + 1,
        max_completion_length=length,
        min_completion_length=turn_tokens,
        max_turn_length=turn_tokens,
        max_tool_calling_iterations=turns - 1,
        **{"num_generations": RESPONSES, "device": "cpu", **settings},
    )
    trainer = LongStrawTrainer(config, place_in_group, tokenizer=tokenizer, tools=[look])
    run = trainer.train([{"prompt": prompt}], num_steps=1, output_dir=folder / "run").output_dir
    (step,) = read_lines(run / "metrics.jsonl")
    assert {len(sample["completion_ids"]) for sample in read_lines(run / "samples.jsonl")} == {length}
    assert (step["prompt_tokens"], step["episodes/turns"]) == (context_tokens, turns)
    return {"seconds": step["time/step"], **step}


def trl_step(model: str, context_tokens: int, turns: int, turn_tokens: int, folder: Path, dtype: str) -> dict[str, Any]:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    marks: list[float] = []
    lengths: set[int] = set()

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    def reward(completion_ids: list[list[int]], **_: Any) -> list[int]:
        lengths.update(map(len, completion_ids))
        return place_in_group(completion_ids)

    tokenizer, prompt = task(model, context_tokens)
    config = GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": getattr(torch, dtype)},
        use_cpu=True,
        bf16=dtype == "bfloat16",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=RESPONSES,
        num_generations=RESPONSES,
        max_completion_length=episode_tokens(turns, turn_tokens),
        max_tool_calling_iterations=turns - 1,
        generation_kwargs={"min_new_tokens": turn_tokens, "max_new_tokens": turn_tokens},
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    adapter = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    rows = Dataset.from_list([{"prompt": prompt}])
    trainer = GRPOTrainer(
        model, reward, config, rows, processing_class=tokenizer, peft_config=adapter, callbacks=[Clock()], tools=[look]
    )
    trainer.train()
    assert lengths == {episode_tokens(turns, turn_tokens)}
    return {"seconds": marks[-1] - marks[-2], **trainer.state.log_history[0]}


def main() -> None:
    trainer, arguments = sys.argv[1], json.loads(sys.argv[2])
    with tempfile.TemporaryDirectory() as folder:
        step = (trl_step if trainer == "trl" else longstraw_step)(folder=Path(folder), **arguments)
    assert step["grad_norm"] > 0, "the backward pass did not run"
    assert step["completions/mean_length"] == arguments["turns"] * arguments["turn_tokens"]
    print(json.dumps(step))


if __name__ == "__main__":
    main()
