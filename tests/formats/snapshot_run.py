"""The script that wrote `version-1-snapshot/`: a run that was killed near the end of its second step's last sweep.

Release 0.2.0 ran it once, as `PYTHONPATH=RELEASE python -m tests.formats.snapshot_run`, in a folder /tmp/example that
held the model and rows of `version-1/`.
"""

import shutil
from pathlib import Path

from longstraw import LongStrawConfig, LongStrawTrainer
from tests.formats.killed_run import SETTINGS, remove_traces_of_the_machine
from tests.interrupting import kill_late
from tests.tiny import varied


def train(**settings):
    LongStrawTrainer(LongStrawConfig(**settings), varied).train()


def main():
    settings = SETTINGS | {"num_steps": 2, "save_steps": 1, "chunk_size": 4}
    kill_late(lambda folder: train(**settings, output_dir=folder), "run", rests_left=1)
    remove_traces_of_the_machine(Path("run"))
    shutil.copytree("run", "version-1-snapshot/run")
    shutil.copy("whole/final/adapter_model.safetensors", "version-1-snapshot/uninterrupted.safetensors")


if __name__ == "__main__":
    main()
