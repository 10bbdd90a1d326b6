"""Measuring each step, and reporting it to the run folder, the ledger, the terminal and the trackers."""

import time
from collections.abc import Mapping
from typing import Any

import torch

from longstraw.config.settings import LongStrawConfig
from longstraw.kernels.registry import REGISTRY
from longstraw.models.rates import peak_flops
from longstraw.monitor.terminal import Terminal
from longstraw.plan.budget import Sizing
from longstraw.train.learner import Learner
from longstraw.train.logging.heartbeat import Heartbeat
from longstraw.train.logging.trackers import Samples
from longstraw.train.logging.tracking import Tracking
from longstraw.train.run_folder import RunFolder


class Recorder:
    """Reports the steps. For each one, call `begin`, then `record`, and then `announce`."""

    def __init__(
        self,
        learner: Learner,
        sizing: Sizing,
        folder: RunFolder,
        terminal: Terminal,
        tracking: Tracking,
        heartbeat: Heartbeat,
    ) -> None:
        self._learner = learner
        self._sizing = sizing
        self._folder = folder
        self._ledger = folder.record.ledger
        self._terminal = terminal
        self._tracking = tracking
        self._heartbeat = heartbeat
        self._peak_flops = _peak_flops_of_all_ranks(learner.context.config, learner.device)
        self._shown_kernels: set[str] = set()
        self._step_started = 0.0
        self.step_seconds = 0.0  # how long the last step took

    def begin(self, step: int) -> None:
        """Start timing `step`."""
        self._terminal.take_seconds()  # phases between steps belong to none
        self._ledger.mark("training", step=step)
        self._step_started = time.perf_counter()

    def record(self, step: int, results: Mapping[str, Any], samples: Samples) -> dict[str, Any]:
        """Write the lines that must exist before `step` is saved, and return all of the step's metrics."""
        phase_seconds = self._terminal.take_seconds()
        self.step_seconds = time.perf_counter() - self._step_started
        usage = self._learner.gather_usage()
        sizes = self._learner.context.sizes
        flops = self._sizing.flops(sizes, usage.passes)
        phases = ("data", *self._learner.objective.phases, "snapshot", "save", "update")
        restored_seconds = self._learner.snapshots.restored_seconds
        values = {
            **results,
            "time/step": self.step_seconds,
            **{f"time/{phase}": phase_seconds.get(phase, 0.0) for phase in phases},
            "time/restored": restored_seconds,
            "time/mfu": flops / (self.step_seconds + restored_seconds) / self._peak_flops,
            **usage.metrics,
            "memory/predicted_peak_bytes": self._learner.guard.predicted_bytes,
            "memory/budget_bytes": self._sizing.budget_bytes,
            "memory/redone": self._learner.guard.redone,
            **sizes.settings,
        }
        values.pop("step", None)  # a reward function may log a metric of that name
        metrics = {"step": step, **dict(sorted(values.items()))}

        self._note_new_kernels()
        self._folder.append("samples.jsonl", ({"step": step, **sample} for sample in samples))
        self._folder.append("metrics.jsonl", [metrics])
        self._ledger.mark("training", step=step, flops=flops, peak_flops_per_second=self._peak_flops)
        return metrics

    def announce(self, metrics: Mapping[str, Any], samples: Samples) -> None:
        """Show a recorded step wherever a resumed run does not depend on it."""
        self._folder.csv.add(metrics)
        self._heartbeat.note_step(metrics["step"], self.step_seconds + metrics["time/restored"])
        self._tracking.add_step(metrics, samples)
        self._terminal.show_step(metrics, self._learner.context.config.num_steps or 0)

    def _note_new_kernels(self) -> None:
        """Show and record the kernels that this step was the first to use, but for those of checks in float32."""
        used = REGISTRY.used(getattr(torch, self._learner.context.config.dtype))
        new = {label: name for label, name in used.items() if label not in self._shown_kernels}
        for label, name in new.items():
            self._terminal.say(f"kernel for {label}: {name}")
        if new:
            self._shown_kernels.update(new)
            self._folder.record.note_kernels(new)


def _peak_flops_of_all_ranks(config: LongStrawConfig, device: torch.device) -> float:
    if config.peak_tflops:
        return config.num_gpus * (1e12 * config.peak_tflops)
    return config.num_gpus * peak_flops(device, getattr(torch, config.dtype))
