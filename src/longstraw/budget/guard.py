"""The memory guard. It warns at one threshold, and at a higher one retries the work with smaller sizes."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any, Protocol, TypeVar

import torch

from longstraw.config.units import size
from longstraw.context import RunContext
from longstraw.errors import UserError
from longstraw.models.devices import is_out_of_host_memory, is_out_of_memory
from longstraw.monitor.interface import Monitor
from longstraw.plan.budget import Sizing
from longstraw.snapshots.step_state import ShortOfMemory
from longstraw.specs.sizes import Sizes
from longstraw.state import gauges

T = TypeVar("T")

_ENGINE_PHASES = ("read", "sample", "reference", "replay", "batch", "sweep")  # the ones that smaller sizes would help
_SECONDS_BETWEEN_LIMIT_UPDATES = 1.0  # other processes change how much memory is free
_MOST_ERROR_CHARACTERS = 200
_MOST_TRIES_FROM_A_SNAPSHOT = 3  # with the same chunk, after which the chunk is taken for the cause


class SavedWork(Protocol):
    """The snapshots of the work that the guard retries."""

    @property
    def exist(self) -> bool: ...

    def discard(self) -> None: ...


class _MemoryPool:
    """The device's or the host's memory. Its limit is the budget, or what this process could have if that is less."""

    def __init__(self, name: str, device: torch.device, budget_bytes: int | None) -> None:
        self.name = name
        self.device = device
        self._budget_bytes = budget_bytes
        self._last_peak = gauges.peak_bytes(device)
        self._update_limit()

    def read(self) -> tuple[int, int]:
        """Return the bytes in use, and the process's peak if it has risen since the last reading, or else 0."""
        if time.monotonic() - self._limit_updated_at >= _SECONDS_BETWEEN_LIMIT_UPDATES:
            self._update_limit()
        used = gauges.used_bytes(self.device)
        peak = gauges.peak_bytes(self.device)
        new_peak = peak if peak > self._last_peak else 0
        self._last_peak = peak
        return used, new_peak

    def describe(self, used: int) -> str:
        """Say how close `used` bytes are to the limit."""
        source = "memory_budget" if self.limit == self._budget_bytes else "what is available"
        return f"{self.name} memory reached {size(used)}, {used / self.limit:.0%} of {source} ({size(self.limit)})"

    def _update_limit(self) -> None:
        available = gauges.used_bytes(self.device) + gauges.free_bytes(self.device)
        self.limit = min(available, self._budget_bytes or available)
        self._limit_updated_at = time.monotonic()


class _ThresholdPassed(MemoryError):
    """The guard's own out-of-memory error, raised at the critical threshold before any allocation fails."""

    def __init__(self, pool: _MemoryPool, used: int) -> None:
        super().__init__(pool.describe(used))
        self.device = pool.device


class Guard:
    """A `Monitor` that wraps another one, and checks the memory in use each time that a phase reports progress."""

    def __init__(self, monitor: Monitor, sizing: Sizing, device: torch.device, earlier_peak: int) -> None:
        """`earlier_peak` is the most bytes that the process held on the host before the run began."""
        self._monitor = monitor
        self._sizing = sizing
        self._config = sizing.config
        self._device = device
        self._pools = [_MemoryPool("Device", device, self._config.budget_bytes)]
        if device.type == "cuda":
            self._pools.append(_MemoryPool("Host", gauges.HOST, None))
        self._warned_about: set[str] = set()
        self._context: RunContext | None = None  # set only inside `retry_on_oom`
        self._in_engine_phase = False
        self._known_peak = earlier_peak if device.type == "cpu" else gauges.peak_bytes(device)
        self.predicted_bytes = sizing.predicted_bytes
        self.redone = 0  # how many times work has been retried

    def retry_on_oom(
        self,
        context: RunContext,
        work: Callable[[], T],
        undo: Callable[[], None] = lambda: None,
        snapshots: SavedWork | None = None,
    ) -> T:
        """Run `work`. Each time that it runs out of memory, call `undo`, shrink `context.sizes` and run it again.

        A snapshot is of use only with its own chunk, so where `work` has one, the other sizes shrink first.
        """
        world_group = context.world.world_group
        first_sizes, tries = context.sizes, 0  # since the work last began from its start
        while True:
            try:
                with self._enforcing_budget(context):
                    return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                cause = _describe_error(error)
                full_device = self._device_of(error)
                if world_group.size > 1 and not isinstance(error, ShortOfMemory):
                    raise UserError(
                        f"{cause} on rank {world_group.rank}, where several ranks cannot redo a step. It was not "
                        f"applied. Resume with less of {', '.join(self._sizing.sizes.names)}."
                    ) from None
            # Only now is the error gone, and with it the frames that hold the failed step's tensors.
            undo()
            smaller = self._smaller_sizes(context, context.sizes, full_device, keeps_chunk=True)
            goes_on = bool(snapshots and snapshots.exist) and tries < _MOST_TRIES_FROM_A_SNAPSHOT
            goes_on = goes_on and smaller != context.sizes
            if not goes_on:
                smaller = self._smaller_sizes(context, first_sizes, full_device)
            goes_on, fields = world_group.broadcast_json([goes_on, asdict(smaller)])
            smaller = Sizes.from_json(fields)
            context.counts.restart()
            gauges.release(self._device)
            self._raise_if_retry_is_futile(cause, full_device, can_shrink=smaller != first_sizes)
            action = "Going on from the step's snapshot" if goes_on else "Doing this again"
            self.warn(f"{cause}. {action} with {_describe_change(context.sizes, smaller)}.")
            context.sizes = smaller
            self.redone += 1
            tries += 1
            if not goes_on:
                first_sizes, tries = smaller, 0
                if snapshots:
                    snapshots.discard()

    def note_peak(self, when: str) -> None:
        """Warn once if something that the guard cannot shrink has taken the process past the budget."""
        budget_bytes = self._config.budget_bytes
        peak = gauges.peak_bytes(self._device)
        if budget_bytes and peak > max(budget_bytes, self._known_peak) and "budget" not in self._warned_about:
            self._warned_about.add("budget")
            self.warn(
                f"Memory peaked at {size(peak)} {when}, which is over memory_budget {self._config.memory_budget}."
            )
        self._known_peak = peak

    @contextmanager
    def phase(self, name: str, total: int, unit: str = "tokens") -> Iterator[Callable[[int], None]]:
        """Open the phase on the wrapped monitor. In a phase that can be retried, progress also checks the memory."""
        with self._monitor.phase(name, total, unit) as progress:
            self.note_peak("while the data or the model was loaded")
            if self._context is None or name not in _ENGINE_PHASES:
                yield progress
                self.note_peak(f"in the phase '{name}'")
                return

            def progress_and_check(done: int) -> None:
                progress(done)
                self._check_memory(is_before_a_rest=True)

            readings = [pool.read() for pool in self._pools]  # so that an earlier peak is not blamed on this phase
            device_used, _ = readings[0]
            # Prompts of many lengths fragment the heap, and what sampling allocates is too large for a graph's holes.
            changes_use = name in ("sample", "replay") and bool(self._config.budget_bytes)
            if self._device.type == "cpu" and (changes_use or 0 < self.predicted_bytes < device_used):
                gauges.trim()
            was_in_engine_phase, self._in_engine_phase = self._in_engine_phase, True
            try:
                yield progress_and_check
            finally:
                self._in_engine_phase = was_in_engine_phase
                self._known_peak = gauges.peak_bytes(self._device)

    def warn(self, message: str) -> None:
        self._monitor.warn(message)

    @contextmanager
    def _enforcing_budget(self, context: RunContext) -> Iterator[None]:
        """Have a GPU's allocator enforce the budget. On a CPU, check the memory before each block of a graph."""

        def before_block(*_: Any) -> None:
            if self._in_engine_phase and torch.is_grad_enabled():
                self._check_memory(is_before_a_rest=False)

        with ExitStack() as cleanup:
            self._context = context
            cleanup.callback(setattr, self, "_context", None)
            if self._device.type == "cpu":
                for block in _blocks(context.model):
                    cleanup.enter_context(block.register_forward_pre_hook(before_block))
            elif self._config.budget_bytes:
                _, total_bytes = torch.cuda.mem_get_info(self._device)
                earlier_fraction = torch.cuda.get_per_process_memory_fraction(self._device)
                cleanup.callback(torch.cuda.set_per_process_memory_fraction, earlier_fraction, self._device)
                fraction = min(self._config.budget_bytes / total_bytes, earlier_fraction)
                torch.cuda.set_per_process_memory_fraction(fraction, self._device)
            yield

    def _check_memory(self, is_before_a_rest: bool) -> None:
        """Warn once past the warning threshold, and leave the work past the critical one.

        A step is left at its next rest if that is near, or if other ranks must leave it too. If no size can shrink,
        the work goes on up to the limit itself.
        """
        context = self._context
        assert context is not None
        state, is_alone = context.step_state, context.world.world_group.size == 1
        for pool in self._pools:
            used, new_peak = pool.read()
            warning_bytes = self._config.memory_warn_threshold * pool.limit
            if used > warning_bytes and pool.device.type == "cpu":
                gauges.trim()
                used, _ = pool.read()
            highest = max(used, new_peak)
            if highest > self._config.memory_critical_threshold * pool.limit:
                # One rank cannot retry alone, because the others wait in its collectives.
                can_retry = is_alone or state.is_active
                can_shrink = can_retry and self._smaller_sizes(context, context.sizes, pool.device) != context.sizes
                if can_shrink and state.is_active and (is_before_a_rest or not is_alone):
                    state.shortage = ShortOfMemory(pool.describe(highest), is_on_host=pool.device != self._device)
                elif can_shrink or highest > pool.limit:
                    raise _ThresholdPassed(pool, highest)
            if highest > warning_bytes and pool.name not in self._warned_about:
                self._warned_about.add(pool.name)
                self.warn(f"{pool.describe(highest)}.")

    def _raise_if_retry_is_futile(self, cause: str, full_device: torch.device, can_shrink: bool) -> None:
        pool = next(pool for pool in self._pools if pool.device == full_device)
        used, _ = pool.read()
        if used > pool.limit:
            problem = f"{size(used)} is held outside the step, perhaps by a reward"
        elif not can_shrink:
            problem = "no size can shrink further"
        else:
            return
        if pool.limit == self._config.budget_bytes:
            remedy = "Raise memory_budget"
        else:
            remedy = f"Free some {pool.name.lower()} memory"
        raise UserError(f"{cause}, and {problem}. The step was not applied. {remedy}.")

    def _smaller_sizes(
        self, context: RunContext, sizes: Sizes, full_device: torch.device, keeps_chunk: bool = False
    ) -> Sizes:
        """Return sizes that need less of `full_device`'s memory than these, or the same if there are none."""
        if full_device != self._device:
            return sizes.with_less_on_host(context.counts.usage.peak_bytes["host"])
        return sizes.halved_but_chunk() if keeps_chunk else self._sizing.shrunk(sizes)

    def _device_of(self, error: Exception) -> torch.device:
        """Return the device whose memory ran out."""
        if isinstance(error, _ThresholdPassed):
            return error.device
        if isinstance(error, ShortOfMemory):
            return gauges.HOST if error.is_on_host else self._device
        return gauges.HOST if is_out_of_host_memory(error) else self._device


def _blocks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yield the members of the outermost `ModuleList`s, which are a model's blocks."""
    for child in module.children():
        if isinstance(child, torch.nn.ModuleList):
            yield from child
        else:
            yield from _blocks(child)


def _describe_error(error: Exception) -> str:
    lines = str(error).splitlines()
    detail = lines[0] if lines else type(error).__name__
    if isinstance(error, _ThresholdPassed | ShortOfMemory):
        return detail
    return f"The run ran out of memory ({detail[:_MOST_ERROR_CHARACTERS].rstrip('. ')})"


def _describe_change(before: Sizes, after: Sizes) -> str:
    changes = []
    for name, value in after.formatted_settings.items():
        if value != before.formatted_settings[name]:
            changes.append(f"{name} {value}")
    return ", ".join(changes) or "more of the state offloaded"
