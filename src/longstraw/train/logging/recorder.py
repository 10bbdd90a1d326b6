"""Measuring a step, and telling all who listen: the run folder, the ledger, the terminal and the trackers."""

import time
from collections.abc import Mapping
from typing import Any

import torch

from longstraw.models.rates import peak_flops
from longstraw.monitor.terminal import Terminal
from longstraw.plan.budget import Sizing
from longstraw.train.learner import Learner
from longstraw.train.logging.heartbeat import Heartbeat
from longstraw.train.logging.trackers import Samples
from longstraw.train.logging.tracking import Tracking
from longstraw.train.run_folder import RunFolder


class Recorder:
    def __init__(
        self,
        learner: Learner,
        sizing: Sizing,
        folder: RunFolder,
        terminal: Terminal,
        tracking: Tracking,
        heartbeat: Heartbeat,
    ) -> None:
        self._learner, self._sizing, self._tracking, self._heartbeat = learner, sizing, tracking, heartbeat
        context = self._context = learner.context
        self.folder, self.ledger, self.terminal = folder, folder.ledger, terminal
        given, dtype = context.config.peak_tflops, getattr(torch, context.config.dtype)
        self._peak_flops = context.config.num_gpus * (1e12 * given if given else peak_flops(terminal.device, dtype))
        self._started = self.step_seconds = 0.0

    def begin(self, step: int) -> None:
        self.terminal.take_seconds()
        self.ledger.mark("training", step=step)
        self._started = time.perf_counter()

    def record(self, step: int, results: Mapping[str, Any], samples: Samples) -> dict[str, Any]:
        """Write the lines that a checkpoint of this step needs, and return its metrics."""
        context, guard, seconds = self._context, self._learner.guard, self.terminal.take_seconds()
        self.step_seconds = time.perf_counter() - self._started
        tally = self._learner.tally()
        flops = self._sizing.flops(context.sizes, tally.passes)
        measures = {
            "time/step": self.step_seconds,
            **{
                f"time/{phase}": seconds.get(phase, 0.0)
                for phase in ("data", *self._learner.objective.phases, "save", "update")
            },
            "time/mfu": flops / self.step_seconds / self._peak_flops,
            **tally.measures,
            "memory/predicted_peak_bytes": guard.predicted_bytes,
            "memory/budget_bytes": self._heartbeat.budget_bytes,
            "memory/redone": guard.redone,
            **context.sizes.settings,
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
        self.terminal.show_step(metrics, self._context.config.num_steps or 0)
