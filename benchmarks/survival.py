"""What saving every step costs on the reference work, and that a run which is killed again and again ends the same."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.harness.command import model_name, print_row, require_parts
from benchmarks.harness.process import run_to_the_end
from longstraw.records.lines import read_lines
from longstraw.records.manifest import saved_steps
from longstraw.records.status import run_status

STEPS_SAVED, MOST_COST = 6, 0.03
KILLS, STEPS_KILLED, SAVE_STEPS = 20, 90, 3


def saving() -> dict[str, bool]:
    """A shared machine's steps vary by far more than 3%, so the cost is counted, and not taken from a difference.

    The count is a ceiling: all of the writer's processor time, as if no core were free for it, and every wait.
    """
    from benchmarks.harness.steps import MODEL, WORKS, place_in_group
    from longstraw import LongStrawTrainer
    from longstraw.train.checkpoint.writer import Checkpoints

    write, writes, work = Checkpoints._write, [], WORKS["reference"]

    def timed(*arguments: Any) -> None:
        started = time.thread_time(), time.perf_counter()
        write(*arguments)
        writes.append((time.thread_time() - started[0], time.perf_counter() - started[1]))

    Checkpoints._write = timed
    lengths = dict.fromkeys(("min_completion_length", "max_completion_length"), work.response_tokens)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"model_name": MODEL, "output_dir": folder, "num_steps": STEPS_SAVED, "save_steps": 1, **lengths}
        LongStrawTrainer(reward_funcs=place_in_group).train([{"prompt": work.prompts()[0]}], **settings)
        steps = list(read_lines(Path(folder) / "metrics.jsonl"))[1:]
        size = sum(
            path.stat().st_size for path in Path(folder).glob(f"checkpoints/*{STEPS_SAVED}/**/*") if path.is_file()
        )
    assert len(writes) == STEPS_SAVED and all(step["time/sweep"] > 0 for step in steps)
    processor, lasted = (fmean(column) for column in zip(*writes[1:], strict=True))  # the first goes through PEFT
    step, waited = median(one["time/step"] for one in steps), fmean(one["time/save"] for one in steps)
    share = (processor + waited) / step
    print_row("Step", "Checkpoint", "Written in", "Its processor time", "Waited for it", "Cost, at most", header=True)
    print_row(
        f"{step:.1f} s",
        f"{size / 2**20:.0f} MiB",
        *(f"{each:.2f} s" for each in (lasted, processor, waited)),
        f"{share:.1%}",
    )
    return {f"saving every step costs under {MOST_COST:.0%}": share < MOST_COST}


def kills() -> dict[str, bool]:
    """Every third kill waits for a save to begin. The others come at any time, from the opening of the folder on."""
    with tempfile.TemporaryDirectory() as name:
        top, draw = Path(name), random.Random(0)
        whole, run = top / "whole", top / "killed"
        rows = [{"prompt": f"Row {i} says {'word ' * (40 + 10 * i)}"} for i in range(7)]
        (top / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        settings = {
            "model_name": model_name("hybrid-4"),
            "train_data": top / "rows.jsonl",
            "reward": f"{__file__}:noisy",
            "num_steps": STEPS_KILLED,
            "save_steps": SAVE_STEPS,
            "max_completion_length": 4,
            "num_generations": 4,
            "learning_rate": 1e-3,
            "device": "cpu",
        }
        flags = ["train", "--resume", *(f"--{key}={value}" for key, value in settings.items())]
        run_to_the_end("longstraw", *flags, f"--output_dir={whole}")
        step_seconds, in_saves = median(line["time/step"] for line in read_lines(whole / "metrics.jsonl")), 0
        redone, goes_on, saved = [], [], 0
        for kill in range(KILLS):
            command = [sys.executable, "-m", "longstraw", *flags, f"--output_dir={run}"]
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
                _wait(process, lambda kill=kill: len(_starts(run)) > kill)
                goes_on.append(_starts(run)[-1] == saved)
                if kill % 3 == 2:
                    _wait(process, lambda: any(run.glob("checkpoints/*.partial")))
                time.sleep(draw.uniform(0, 0.02 if kill % 3 == 2 else 2 * SAVE_STEPS * step_seconds))
                process.kill()
            saved, in_saves = max(saved_steps(run), default=0), in_saves + any(run.glob("checkpoints/*.partial"))
            redone.append(run_status(run).step - saved)
        run_to_the_end("longstraw", *flags, f"--output_dir={run}")
        is_same = _outcome(run) == _outcome(whole)
        print_row("Kills", "During a save", "Steps redone: all, most", "Weights, metrics and samples", header=True)
        print_row(KILLS, in_saves, f"{sum(redone)}, {max(redone)}", "the same" if is_same else "differ")
    return {
        "the killed run ends the same": is_same,
        "some kills came during a save": in_saves > 0,
        "each restart goes on from the last checkpoint": all(goes_on) and max(redone) <= SAVE_STEPS,
    }


def noisy(completion_ids: list[list[int]]) -> list[float]:
    return [sum(ids) % 7 + random.random() for ids in completion_ids]


def _starts(run: Path) -> list[int]:
    return [mark["step"] for mark in read_lines(run / "ledger.jsonl") if mark["doing"] == "starting"]


def _wait(process: subprocess.Popen[bytes], condition: Any) -> None:
    while not condition():
        assert process.poll() is None, "the run ended before it was killed"
        time.sleep(0.005)


def _outcome(run: Path) -> list[Any]:
    lines = read_lines(run / "metrics.jsonl")
    metrics = [
        {key: value for key, value in line.items() if not key.startswith(("time/", "memory/"))} for line in lines
    ]
    return [metrics, *((run / name).read_bytes() for name in ("samples.jsonl", "final/adapter_model.safetensors"))]


def main() -> None:
    parts = (saving, kills)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    require_parts(parts, parser.parse_args().only)


if __name__ == "__main__":
    main()
