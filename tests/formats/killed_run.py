"""The script that wrote `version-1-killed/`: a LoRA run that was killed in its third step of four.

Release 0.1.0 ran it once, as `PYTHONPATH=RELEASE/src python killed_run.py`, in a folder /tmp/example that held this
file and the model and rows of `version-1/`. The stored run names that folder, so the tests also move it.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from longstraw import LongStrawConfig, LongStrawTrainer

SETTINGS = {
    "model_name": "model",
    "train_data": "rows.jsonl",
    "device": "cpu",
    "dtype": "float32",
    "lora_rank": 2,
    "num_steps": 4,
    "prompts_per_step": 2,
    "num_generations": 3,
    "max_completion_length": 4,
    "chunk_size": 8,
    "beta": 0.1,
    "learning_rate": 0.03,
    "adam_epsilon": 0.01,  # or Adam would blow another processor's rounding of a gradient near 0 up to a whole step
    "save_steps": 2,
    "check_reward": False,
    "peak_tflops": 1,
}


def noisy_reward(on_call):
    """Return a reward that tells `on_call` each step it is called in. It draws from Python's global generator."""

    def noisy(completion_ids, trainer_state):
        on_call(trainer_state.global_step + 1)
        return [sum(ids) % 11 + 5 * random.random() for ids in completion_ids]

    return noisy


def train_until_killed():
    """Die while scoring the second group of step 3, when both groups' responses are in the journal."""
    steps = []

    def die_in_time(step):
        steps.append(step)
        if steps.count(3) == 2:
            while Path("run/journal/000002.jsonl").exists():  # it goes once a thread has saved step 2
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

    LongStrawTrainer(LongStrawConfig(**SETTINGS, output_dir="run"), noisy_reward(die_in_time)).train()


def remove_traces_of_the_machine(run):
    for name in ("process.json", "status.json", "run.lock", "train.log"):
        (run / name).unlink(missing_ok=True)
    record = json.loads((run / "run.json").read_text())
    record["command"][0] = "python"
    record["hardware"].update(device="CPU", host_memory_bytes=2**34, platform="Linux")
    (run / "run.json").write_text(json.dumps(record, indent=2) + "\n")


def main():
    assert subprocess.run([sys.executable, "killed_run.py", "die"]).returncode == -signal.SIGKILL
    remove_traces_of_the_machine(Path("run"))
    shutil.copytree("run", "version-1-killed/run")

    LongStrawTrainer(LongStrawConfig(**SETTINGS, output_dir="whole"), noisy_reward(lambda step: None)).train()
    Path("version-1-killed/uninterrupted").mkdir()
    for name in ("final/adapter_model.safetensors", "samples.jsonl", "metrics.jsonl"):
        shutil.copy(Path("whole", name), "version-1-killed/uninterrupted")


if __name__ == "__main__":
    if sys.argv[1:] == ["die"]:
        train_until_killed()
    else:
        main()
