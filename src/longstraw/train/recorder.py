"""Measuring a step, and telling all who listen: the run folder, the ledger, the terminal and the trackers."""

import time
from collections.abc import Mapping
from typing import Any

from longstraw.models.rates import peak_flops
from longstraw.plan.job import Job
from longstraw.plan.work import model_flops
from longstraw.runtime.terminal import Terminal
from longstraw.train.heartbeat import Heartbeat
from longstraw.train.learner import Learner
from longstraw.train.run_folder import RunFolder
from longstraw.train.tracking.clients import Samples
from longstraw.train.tracking.tracking import Tracking

PHASES = ("read", "sample", "reward", "reference", "replay", "sweep", "save", "update")


class Recorder:
    def __init__(
        self,
        learner: Learner,
        job: Job,
        folder: RunFolder,
        terminal: Terminal,
        tracking: Tracking,
        heartbeat: Heartbeat,
    ) -> None:
        self._learner, self._job, self._tracking, self._heartbeat = learner, job, tracking, heartbeat
        policy = self._policy = learner.policy
        self.folder, self.ledger, self.terminal = folder, folder.ledger, terminal
        given, model = policy.config.peak_tflops, policy.model
        self._peak_flops = job.layout.ranks * (1e12 * given if given else peak_flops(terminal.device, model.dtype))
        self._started = self.step_seconds = 0.0

    def begin(self, step: int) -> None:
        self.terminal.take_seconds()
        self.ledger.mark("training", step=step)
        self._started = time.perf_counter()

    def record(self, step: int, results: Mapping[str, Any], samples: Samples) -> dict[str, Any]:
        """Write the lines that a checkpoint of this step needs, and return its metrics."""
        policy, guard, seconds = self._policy, self._learner.guard, self.terminal.take_seconds()
        self.step_seconds = time.perf_counter() - self._started
        tally = self._learner.tally()
        flops = model_flops(self._job, policy.sizes, tally.passes)
        measures = {
            "time/step": self.step_seconds,
            **{f"time/{phase}": seconds.get(phase, 0.0) for phase in PHASES},
            "time/mfu": flops / self.step_seconds / self._peak_flops,
            **tally.measures,
            "memory/predicted_peak_bytes": guard.predicted_bytes,
            "memory/budget_bytes": self._heartbeat.budget_bytes,
            "memory/redone": guard.redone,
            **policy.sizes.settings,
        }
        metrics = {"step": step, **dict(sorted({**results, **measures, "step": step}.items()))}
        self.folder.append("samples.jsonl", ({"step": step, **sample} for sample in samples))
        self.folder.append("metrics.jsonl", [metrics])
        self.ledger.mark("training", step=step, flops=flops, peak_flops_per_second=self._peak_flops)
        return metrics

    def announce(self, metrics: Mapping[str, Any], samples: Samples) -> None:
        self.folder.csv.add(metrics)
        self._heartbeat.note_step(metrics["step"], self.step_seconds)
        self._tracking.add_step(metrics, samples)
        self.terminal.show_step(metrics, self._policy.config.num_steps or 0)
