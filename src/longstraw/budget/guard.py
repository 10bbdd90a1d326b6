"""Keeping a run inside its memory: a warning at one threshold, and smaller sizes and a redo at the other."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch

from longstraw.config.units import size
from longstraw.context import RunContext
from longstraw.errors import UserError
from longstraw.models.devices import is_out_of_host_memory, is_out_of_memory
from longstraw.monitor.interface import Monitor
from longstraw.plan.budget import Sizing
from longstraw.specs.sizes import Sizes
from longstraw.state import gauges

Result = TypeVar("Result")

_ENGINE_PHASES = ("read", "sample", "reference", "replay", "batch", "sweep")  # the ones that smaller sizes would help
_SECONDS_BETWEEN_LOOKS = 1.0  # at what other processes leave free


class _Shortage(MemoryError):
    def __init__(self, gauge: "_Gauge", used: int) -> None:
        super().__init__(gauge.describe(used))
        self.device = gauge.device


class _Gauge:
    """One pool of memory. Its limit is the budget, or what this process could have if that is less."""

    def __init__(self, name: str, device: torch.device, budget: int | None) -> None:
        self.name, self.device, self._budget = name, device, budget
        self._peak = gauges.peak_bytes(device)
        self._look()

    def read(self) -> tuple[int, int]:
        """What is in use now, and the most since the last reading, as far as the process's peak tells."""
        if time.monotonic() - self._looked >= _SECONDS_BETWEEN_LOOKS:
            self._look()
        used, before, self._peak = gauges.used_bytes(self.device), self._peak, gauges.peak_bytes(self.device)
        return used, self._peak if self._peak > before else 0

    def describe(self, used: int) -> str:
        source = "memory_budget" if self.limit == self._budget else "what is available"
        return f"{self.name} memory reached {size(used)}, {used / self.limit:.0%} of {source} ({size(self.limit)})"

    def _look(self) -> None:
        available = gauges.used_bytes(self.device) + gauges.free_bytes(self.device)
        self.limit, self._looked = min(available, self._budget or available), time.monotonic()


class Guard:
    """A `Monitor` that reads the gauges as each phase goes on."""

    def __init__(self, monitor: Monitor, fit: Sizing, device: torch.device, earlier_peak: int) -> None:
        """`earlier_peak` is the most that the process held on the host before the run began."""
        config = fit.config
        self._monitor, self._fit, self._config, self._device = monitor, fit, config, device
        self.predicted_bytes = fit.predicted_bytes
        self._gauges = [_Gauge("Device", device, config.budget_bytes)]
        if device.type == "cuda":
            self._gauges.append(_Gauge("Host", gauges.HOST, None))
        self._warned: set[str] = set()
        self._context: RunContext | None = None  # while there is work to redo
        self._watching = False
        self._known_peak = earlier_peak if device.type == "cpu" else gauges.peak_bytes(device)
        self.redone = 0

    def retry_on_oom(
        self, context: RunContext, work: Callable[[], Result], undo: Callable[[], None] = lambda: None
    ) -> Result:
        """Do `work`. Each time that it runs out of memory, `undo` it, shrink the policy's sizes and do it again."""
        while True:
            try:
                with self._attempt(context):
                    return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                cause, short = _cause(error), self._short_device(error)
            # Only now is the error gone, and with it the frames that hold the failed step's tensors.
            undo()
            smaller = self._smaller(context, short)
            context.restart_counts()
            gauges.release(self._device)
            self._require_hope(cause, short, can_shrink=smaller != context.sizes)
            changes = [
                f"{name} {value}"
                for name, value in smaller.formatted_settings.items()
                if value != context.sizes.formatted_settings[name]
            ]
            self.warn(f"{cause}. Doing this again with {', '.join(changes) or 'more of the state offloaded'}.")
            context.sizes, self.redone = smaller, self.redone + 1

    def note_peak(self, when: str) -> None:
        """Say so once if something that the guard cannot shrink has taken the process past the budget."""
        budget, peak = self._config.budget_bytes, gauges.peak_bytes(self._device)
        if budget and peak > max(budget, self._known_peak) and "budget" not in self._warned:
            self._warned.add("budget")
            self.warn(
                f"Memory peaked at {size(peak)} {when}, which is over memory_budget {self._config.memory_budget}."
            )
        self._known_peak = peak

    @contextmanager
    def phase(self, name: str, total: int, unit: str = "tokens") -> Iterator[Callable[[int], None]]:
        with self._monitor.phase(name, total, unit) as progress:
            self.note_peak("while the data or the model was loaded")
            if self._context is None or name not in _ENGINE_PHASES:
                yield progress
                self.note_peak(f"in the phase '{name}'")
                return

            def advance(done: int) -> None:
                progress(done)
                self._check()

            readings = [gauge.read() for gauge in self._gauges]  # an earlier peak is not this phase's doing
            if self._device.type == "cpu" and readings[0][0] > self.predicted_bytes > 0:
                gauges.trim()  # or prompts of many lengths would leave ever more holes
            self._watching = True
            try:
                yield advance
            finally:
                self._watching, self._known_peak = False, gauges.peak_bytes(self._device)

    def warn(self, message: str) -> None:
        self._monitor.warn(message)

    @contextmanager
    def _attempt(self, context: RunContext) -> Iterator[None]:
        """A GPU's allocator can enforce the budget. On a CPU, a graph is watched layer by layer as it grows."""

        def before_layer(*_: Any) -> None:
            if self._watching and torch.is_grad_enabled():
                self._check()

        with ExitStack() as undo:
            self._context = context
            undo.callback(setattr, self, "_context", None)
            if self._device.type == "cpu":
                for block in _blocks(context.model):
                    undo.enter_context(block.register_forward_pre_hook(before_layer))
            elif self._config.budget_bytes:
                share = self._config.budget_bytes / torch.cuda.mem_get_info(self._device)[1]
                before = torch.cuda.get_per_process_memory_fraction(self._device)
                undo.callback(torch.cuda.set_per_process_memory_fraction, before, self._device)
                torch.cuda.set_per_process_memory_fraction(min(share, before), self._device)
            yield

    def _check(self) -> None:
        assert self._context is not None
        for gauge in self._gauges:
            used, peak = gauge.read()
            warn_at = self._config.memory_warn_threshold * gauge.limit
            if used > warn_at and gauge.device.type == "cpu":
                gauges.trim()
                used, _ = gauge.read()
            most = max(used, peak)
            if most > self._config.memory_critical_threshold * gauge.limit:
                can_shrink = self._smaller(self._context, gauge.device) != self._context.sizes
                if can_shrink or most > gauge.limit:
                    raise _Shortage(gauge, most)
            if most > warn_at and gauge.name not in self._warned:
                self._warned.add(gauge.name)
                self.warn(f"{gauge.describe(most)}.")

    def _require_hope(self, cause: str, short: torch.device, can_shrink: bool) -> None:
        gauge = next(gauge for gauge in self._gauges if gauge.device == short)
        used, _ = gauge.read()
        if self._config.num_gpus > 1:
            raise UserError(
                f"{cause} on rank {torch.distributed.get_rank()}, and several ranks cannot redo a step. It was not "
                f"applied. Resume with less of {', '.join(self._fit.sizes.names)}."
            )
        if used > gauge.limit:
            problem = f"{size(used)} is held outside the step, perhaps by a reward"
        elif not can_shrink:
            problem = "no size can shrink further"
        else:
            return
        remedy = (
            "Raise memory_budget"
            if gauge.limit == self._config.budget_bytes
            else f"Free some {gauge.name.lower()} memory"
        )
        raise UserError(f"{cause}, and {problem}. The step was not applied. {remedy}.")

    def _smaller(self, context: RunContext, short: torch.device) -> Sizes:
        """One rank cannot go back alone, as the others are in its collectives."""
        if context.world.world_group.size > 1:
            return context.sizes
        if short == self._device:
            return self._fit.shrunk(context.sizes)
        return context.sizes.with_less_on_host(context.usage.peak_bytes["host"])

    def _short_device(self, error: Exception) -> torch.device:
        if isinstance(error, _Shortage):
            return error.device
        return gauges.HOST if is_out_of_host_memory(error) else self._device


def _blocks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, torch.nn.ModuleList) else _blocks(child)


def _cause(error: Exception) -> str:
    detail = next(iter(str(error).splitlines()), type(error).__name__)
    return detail if isinstance(error, _Shortage) else f"The run ran out of memory ({detail[:200].rstrip('. ')})"
