"""Snapshots inside one step of a million tokens in 2 GiB: their cost, ten SIGKILLs, and a SIGTERM at every fifth."""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from benchmarks.harness.command import GIB, Case, as_flags, english, gib, print_row, read_lines, require_parts
from longstraw import run_status
from longstraw.records.ledger import read_heartbeat
from longstraw.records.snapshots import manifest_numbers, snapshot_summary

RESPONSE_TOKENS = 32
SNAPSHOTS, KILLS = 10, 10
MOST_COST, MOST_PROCESSOR_TIME = 0.05, 1.3
_SECONDS_PER_POLL = 0.02
_scratch = tempfile.TemporaryDirectory(prefix="longstraw-benchmark-")


@dataclass(frozen=True)
class Start:
    """One process of a run."""

    exit_code: int
    processor_seconds: float  # from the start of its step on
    peak_bytes: int


class Job:
    def __init__(self, name: str, tokens: int, interval: float | str) -> None:
        self.run = Path(_scratch.name) / name
        rows = Path(_scratch.name) / "rows.jsonl"
        rows.write_text(json.dumps({"prompt": english(tokens)}))
        settings = {"memory_budget": "2GiB", "dtype": "float32", "train_data": rows, "output_dir": self.run}
        settings["snapshot_interval"] = interval if isinstance(interval, str) else f"{interval:.2f}s"
        self._flags = as_flags(Case("hybrid-4", tokens, RESPONSE_TOKENS, settings).all_settings())

    def start(self, ends: Callable[[float], bool] = lambda seconds: False, number: int = signal.SIGKILL) -> Start:
        """Run until `ends` holds for the seconds since this process began its step, and then send a signal."""
        marks = len(self._step_marks())
        command = [sys.executable, "-m", "longstraw", "train", *self._flags, "--resume"]
        with (self.run.parent / "output.log").open("a") as log:
            process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        began, at_start, used, peak_bytes, is_signalled = None, 0.0, 0.0, 0, False
        while process.poll() is None:
            with suppress(psutil.Error):
                used = sum(process.cpu_times()[:2])
                peak_bytes = max(peak_bytes, process.memory_info().rss)
                if began is None and len(self._step_marks()) > marks:
                    began, at_start = time.monotonic(), used
                if began and not is_signalled and ends(time.monotonic() - began):
                    process.send_signal(number)
                    is_signalled = True
            time.sleep(_SECONDS_PER_POLL)
        assert is_signalled or not process.returncode, (self.run.parent / "output.log").read_text()[-3000:]
        return Start(process.returncode, used - at_start, peak_bytes)

    @property
    def step(self) -> dict:
        (step,) = read_lines(self.run / "metrics.jsonl")
        return step

    @property
    def result(self) -> list:
        """All that must not depend on interruptions."""
        varying = ("time/", "memory/", "tokens/restored")
        metrics = {name: value for name, value in self.step.items() if not name.startswith(varying)}
        names = ("final/adapter_model.safetensors", "samples.jsonl")
        return [metrics, *((self.run / name).read_bytes() for name in names)]

    def phase(self) -> str | None:
        """The phase of the last heartbeat, which comes every two seconds."""
        return read_heartbeat(self.run).get("phase")

    def resumed_at(self) -> float:
        """When a process last went on from a snapshot, having tokenized the prompt and checked the files."""
        marks = read_lines(self.run / "ledger.jsonl")
        return max((mark["time"] for mark in marks if "restored_seconds" in mark), default=0)

    def is_writing(self) -> bool:
        folder = self.run / "snapshot-000001/rank-0"
        following = max(manifest_numbers(folder), default=0) + 1
        return any(folder.glob(f"data-{following:06d}-*"))

    def _step_marks(self) -> list[str]:
        with suppress(FileNotFoundError):
            return [line for line in (self.run / "ledger.jsonl").read_text().splitlines() if '"training"' in line]
        return []


@cache
def uninterrupted(tokens: int) -> tuple[Job, Start]:
    job = Job("whole", tokens, interval="0")
    return job, job.start()


def cost(tokens: int) -> dict[str, bool]:
    whole, plain = uninterrupted(tokens)
    job = Job("cost", tokens, whole.step["time/step"] / (SNAPSHOTS + 0.5))
    start, taken = job.start(), run_status(job.run).ledger.snapshots
    print_row("Snapshots", "Step", "Of that, waiting for them", "Processor time", "Peak memory", header=True)
    for count, own, of_own in ((0, whole, plain), (taken, job, start)):
        seconds = (own.step["time/step"], own.step["time/snapshot"], of_own.processor_seconds)
        print_row(count, *(f"{each:.1f} s" for each in seconds), gib(of_own.peak_bytes))
    share = job.step["time/step"] / whole.step["time/step"] - 1
    print(f"\nThey change the step's time by {share:+.1%}.")
    return {
        f"{SNAPSHOTS} snapshots cost under {MOST_COST:.0%}": taken >= SNAPSHOTS and share < MOST_COST,
        "snapshots change no bit, and fit in 2 GiB": job.result == whole.result and start.peak_bytes < 2 * GIB,
    }


def kills(tokens: int) -> dict[str, bool]:
    whole, _ = uninterrupted(tokens)
    interval = whole.step["time/step"] / KILLS  # it must be longer than the replay, which has no rest
    job = Job("killed", tokens, interval)

    def after(intervals: float) -> Callable[[float], bool]:
        return lambda seconds: seconds > intervals * interval

    def during(phase: str) -> Callable[[float], bool]:
        return lambda seconds: job.phase() == phase

    def while_writing(phase: str) -> Callable[[float], bool]:
        return lambda seconds: seconds > interval / 2 and job.phase() == phase and job.is_writing()

    moments = [after(1.4), while_writing("read"), after(0.6), during("sample"), during("replay")]
    moments += [while_writing("sweep"), after(1.9), after(0.8), while_writing("sweep"), after(1.6)]
    print_row("Kill", "In the phase", "While writing", "Snapshot that is left", "Work to redo", header=True)
    losses, phases, peaks = [], set(), []
    for number, moment in enumerate(moments, 1):
        seen: dict = {}

        def ends(seconds: float, moment: Callable[[float], bool] = moment, seen: dict = seen) -> bool:
            if is_now := moment(seconds):
                seen.update(phase=job.phase(), time=time.time())
            return is_now

        start = job.start(ends)
        assert start.exit_code == -signal.SIGKILL, "the step ended before its last kill"
        left = snapshot_summary(job.run)
        assert left, "no snapshot is left"
        losses.append(seen["time"] - max(left["time"], job.resumed_at()))
        phases |= {seen["phase"], "snapshot" if job.is_writing() else seen["phase"]}
        peaks.append(start.peak_bytes)
        kept = f"{left['phase']}, after {left['seconds']:.0f} s"
        print_row(number, seen["phase"], "yes" if job.is_writing() else "no", kept, f"{losses[-1]:.1f} s")
    peaks.append(job.start().peak_bytes)
    print(f"\nThe interval is {interval:.1f} s, and the highest peak {gib(max(peaks))}.")
    return {
        "the killed run ends bit for bit as the uninterrupted one": job.result == whole.result,
        "kills fall in the read, the sampling, the sweep and a snapshot": phases
        >= {"read", "sample", "sweep", "snapshot"},
        "no kill costs more than one interval": max(losses) <= interval,
        "each start fits in 2 GiB": max(peaks) < 2 * GIB,
    }


def signals(tokens: int) -> dict[str, bool]:
    whole, plain = uninterrupted(tokens)
    job, starts = Job("stopped", tokens, interval="auto"), []
    while not starts or starts[-1].exit_code:
        starts.append(job.start(lambda seconds: seconds > whole.step["time/step"] / 5, signal.SIGTERM))
        assert starts[-1].exit_code in (0, 128 + signal.SIGTERM) and len(starts) < 20
    ratio = sum(start.processor_seconds for start in starts) / plain.processor_seconds
    print_row("Stops", "Processor time, in each start", "Uninterrupted", "Ratio", header=True)
    each = ", ".join(f"{start.processor_seconds:.0f}" for start in starts)
    print_row(len(starts) - 1, f"{each} s", f"{plain.processor_seconds:.0f} s", f"{ratio:.2f}x")
    return {
        f"the stopped run takes at most {MOST_PROCESSOR_TIME}x the processor time": ratio <= MOST_PROCESSOR_TIME,
        "the stopped run ends bit for bit as the uninterrupted one": job.result == whole.result,
    }


def main() -> None:
    parts = [cost, kills, signals]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    parser.add_argument("--tokens", type=int, default=1_048_576)
    arguments = parser.parse_args()
    require_parts(parts, arguments.only, arguments.tokens)


if __name__ == "__main__":
    main()
