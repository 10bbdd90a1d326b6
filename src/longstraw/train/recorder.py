"""Measuring a step, and telling all who listen: the run folder, the ledger, the terminal and the trackers."""

import time
from collections.abc import Mapping
from typing import Any

from longstraw.models.rates import peak_flops
from longstraw.objectives.policy import Policy
from longstraw.plan.job import Job
from longstraw.plan.placement import TIERS
from longstraw.plan.work import model_flops
from longstraw.runtime.guard import Guard
from longstraw.runtime.terminal import Terminal
from longstraw.state.gauges import HOST, peak_bytes, used_bytes
from longstraw.train.heartbeat import Heartbeat
from longstraw.train.run_folder import RunFolder
from longstraw.train.tracking.clients import Samples
from longstraw.train.tracking.tracking import Tracking

PHASES = ("read", "sample", "reward", "reference", "replay", "sweep", "save", "update")


class Recorder:
    def __init__(
        self,
        policy: Policy,
        job: Job,
        guard: Guard,
        folder: RunFolder,
        terminal: Terminal,
        tracking: Tracking,
        heartbeat: Heartbeat,
    ) -> None:
        self._policy, self._job, self._guard, self._tracking, self._heartbeat = policy, job, guard, tracking, heartbeat
        self.folder, self.ledger, self.terminal = folder, folder.ledger, terminal
        given, model = policy.config.peak_tflops, policy.model
        self._peak_flops = 1e12 * given if given else peak_flops(terminal.device, model.dtype)
        self._started = self.step_seconds = 0.0

    def begin(self, step: int) -> None:
        self.terminal.take_seconds()
        self._policy.restart_counts()
        self.ledger.mark("training", step=step)
        self._started = time.perf_counter()

    def record(self, step: int, results: Mapping[str, Any], samples: Samples) -> dict[str, Any]:
        """Write the lines that a checkpoint of this step needs, and return its metrics."""
        policy, seconds = self._policy, self.terminal.take_seconds()
        self.step_seconds = time.perf_counter() - self._started
        flops = model_flops(self._job, policy.sizes, policy.passes)
        measures = {
            "time/step": self.step_seconds,
            **{f"time/{phase}": seconds.get(phase, 0.0) for phase in PHASES},
            "time/mfu": flops / self.step_seconds / self._peak_flops,
            **{f"memory/tier/{tier}_bytes": policy.usage.peak_bytes[tier] for tier in TIERS},
            "memory/moved_bytes": policy.usage.moved_bytes,
            **{f"tokens/{work}": policy.tokens[work] for work in ("read", "kept", "swept", "reference")},
            "memory/host_bytes": used_bytes(HOST),
            "memory/predicted_peak_bytes": self._guard.predicted_bytes,
            "memory/budget_bytes": self._heartbeat.budget_bytes,
            "memory/redone": self._guard.redone,
            **policy.sizes.settings,
            "memory/peak_bytes": peak_bytes(self.terminal.device),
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
