"""The script that wrote `version-1-chats/`: a run of `sft` and one of `grpo`, on rows that are read otherwise today.

Release 0.1.0 ran it once, as `TZ=UTC PYTHONPATH=RELEASE/src python chat_runs.py`, in a folder /tmp/example that held
this file, `killed_run.py` and the model of `version-1/`.
"""

import json
import shutil
from pathlib import Path

from longstraw import LongStrawConfig, LongStrawTrainer

# It writes the date and the tools, and keeps only the last turn's thinking.
TEMPLATE = (
    "<s>{{ strftime_now('%d %b') }}{{ tools | length if tools }}{% for m in messages %}[{{ m.role }}]"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SETTINGS = {
    "model_name": "model",
    "device": "cpu",
    "dtype": "float32",
    "lora_rank": 2,
    "num_steps": 1,
    "learning_rate": 0.03,
    "lr_scheduler_type": "constant",
    "adam_epsilon": 0.01,
    "peak_tflops": 1,
    "chat_template_kwargs": {"chat_template": TEMPLATE},
}
OWN_SETTINGS = {
    "sft": {"batch_size": 2},
    "grpo": {"num_generations": 3, "max_completion_length": 4, "check_reward": False},
}


def varied(completion_ids):
    return [sum(ids) % 11 for ids in completion_ids]


def rows(objective):
    for number in range(4):
        turns = [("user", f"Is </s> {number}?"), ("assistant", "<think>Hm</think>No"), ("user", "Sure?")]
        messages = [{"role": role, "content": content} for role, content in turns]
        if objective == "sft":
            yield {"messages": [*messages, {"role": "assistant", "content": "Yes"}], "system": "Be brief."}
        else:
            yield {"prompt": messages, "tools": [{"name": "tide"}]}


def train(objective, /, **settings):
    LongStrawTrainer(LongStrawConfig(**settings), varied if objective == "grpo" else None).train()


def main():
    from killed_run import remove_traces_of_the_machine

    stored = Path("version-1-chats")
    for objective, own in OWN_SETTINGS.items():
        data = Path(f"{objective}.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows(objective)))
        train(objective, **SETTINGS, **own, objective=objective, train_data=str(data), output_dir=objective)
        shutil.copytree(objective, stored / objective, ignore=shutil.ignore_patterns("final"))
        remove_traces_of_the_machine(stored / objective)
        shutil.copy(data, stored)
        train(objective, output_dir=objective, resume=True, num_steps=2)
        shutil.copy(Path(objective, "metrics.jsonl"), stored / f"{objective}-resumed.jsonl")


if __name__ == "__main__":
    main()
