"""Snapshots inside a step: when the ranks pause for one, and going on from one."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from longstraw.config.runs import is_run
from longstraw.config.units import duration, size
from longstraw.context import RunContext
from longstraw.errors import Stopped
from longstraw.parallel.signals import SignalHandler
from longstraw.plan.budget import Sizing
from longstraw.plan.snapshots import ASSUMED_SECONDS, snapshot_interval
from longstraw.records.ledger import Ledger
from longstraw.records.snapshots import UnusableSnapshot
from longstraw.snapshots.step_state import ShortOfMemory, StepState
from longstraw.state.tiers.storage import scratch_folder
from longstraw.train.checkpoint.snapshot_store import SnapshotStore
from longstraw.train.optimizer import Optimizer

T = TypeVar("T")

# Before its interval is over, a step takes a snapshot only for so many seconds of unsaved work.
_LEAST_WORTH = 1.0
_WORTH_FOR_THE_GUARD = 10.0  # keeping its chunk may take a few tries


class SnapshotLog(NamedTuple):
    """Where rank 0 reports snapshots."""

    ledger: Ledger
    say: Callable[[str], None]


class _Report(NamedTuple):
    """What a rank tells the others in a pause."""

    is_due: bool
    signal: int
    has_failed: bool  # the user's code has raised
    mismatch: str | None
    shortage: tuple[str, bool] | None
    unsaved_seconds: float
    write_seconds: float | None
    write_failure: str | None


class Snapshots:
    """One rank's part in the snapshots of a run's steps. All ranks construct it and call its methods together.

    The engine calls `rest` wherever a snapshot could be taken. A context-parallel group that has a reason pauses there,
    and the other groups join it at a rest or a barrier of their own. So a snapshot is one moment of all ranks.
    """

    def __init__(
        self,
        context: RunContext,
        optimizer: Optimizer,
        sizing: Sizing,
        digests: Mapping[str, Any],
        signals: SignalHandler,
        log: SnapshotLog | None,
    ) -> None:
        self._context = context
        self._world = context.world
        self._optimizer = optimizer
        self._digests = digests
        self._signals = signals
        self._log = log
        self._cost_seconds = ASSUMED_SECONDS  # the same on all ranks, so that all are due together
        self._interval = snapshot_interval(context.config, self._cost_seconds)
        self._has_room = bool(self._interval) and self._check_room(sizing)
        self._has_taken = False  # in the present step, on all ranks alike
        self._seconds_after_rest: dict[str, float] = {}  # until the next rest, when each phase last had one
        self._store: SnapshotStore
        self.begin_step(0)

    @property
    def exist(self) -> bool:
        """Whether the present step has a snapshot."""
        return self._store.number > 0

    def begin_step(self, step: int) -> None:
        if self._has_taken:  # no pause has followed the step's last snapshot
            self._note_costs(self._world.world_group.all_gather_json(self._store.write_seconds))
        self._has_taken = False
        self._step = step
        self._store = SnapshotStore(self._context, self._optimizer, self._digests, step)
        self._can_write = self._has_room
        self._phase = "read"
        self._has_failed = False
        self._is_restored = False
        self._began_at = self._saved_at = self._rested_at = time.monotonic()
        self.restored_seconds = 0.0  # the time that earlier processes have spent on what the step did not redo
        self._is_first_try = True

    def run(self, work: Callable[[], T], undo: Callable[[], None]) -> T:
        """Run a step's `work` from any snapshot. If that turns out not to fit, `undo` the work and start over."""
        while True:
            saved = self._load()
            if not self._interval and saved is None:
                return work()
            try:
                with self._attempt(saved):
                    result = work()
                    self._context.step_state.confirm()
                    return result
            except UnusableSnapshot as error:
                problem = str(error)
            undo()
            self._context.counts.restart()
            self._store.set_aside(problem)
            self.restored_seconds = 0.0

    def discard(self) -> None:
        self._store.discard()

    def rest(self, phase: str) -> None:
        now = time.monotonic()
        self._seconds_after_rest[self._phase] = now - self._rested_at
        self._phase, self._rested_at = phase, now
        state, cp_group = self._context.step_state, self._world.cp_group
        has_reason = bool(self._is_due() or self._signals.pending() or state.mismatch or state.shortage)
        if cp_group.size > 1:
            has_reason = bool(cp_group.all_gather(torch.tensor([has_reason], dtype=torch.uint8)).any())
        if has_reason:
            self._world.scheduler.pause()

    def confirm(self) -> None:
        if self._is_restored:
            self._is_restored = False
            if self._context.step_state.mismatch:
                self._world.scheduler.pause()
            self._world.scheduler.barrier()

    def wait_for_copies(self) -> None:
        self._store.wait_for_copies()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Let a signal interrupt rewards and tools. If they end the step, its spans are still open for a snapshot."""
        try:
            with self._signals.at_once():
                yield
        except (Exception, Stopped):
            self._has_failed = True
            with self._signals.deferred():
                self._world.scheduler.pause()
            raise

    def on_pause(self) -> None:
        """Take a snapshot if one is called for, and leave the step if any rank must."""
        if self._log:
            self._log.ledger.mark("saving")
        with self._context.monitor.phase("snapshot", 1, "snapshots"):
            reports = self._gather_reports()
            signal = max(report.signal for report in reports)
            has_failed = any(report.has_failed for report in reports)
            mismatch = next(filter(None, (report.mismatch for report in reports)), None)
            shortage = next(filter(None, (report.shortage for report in reports)), None)

            worth_seconds = _LEAST_WORTH if signal or has_failed else _WORTH_FOR_THE_GUARD
            is_leaving = bool(signal or has_failed or shortage)
            is_worth_it = is_leaving and max(report.unsaved_seconds for report in reports) >= worth_seconds
            takes_one = self._can_write and not mismatch and (is_worth_it or any(each.is_due for each in reports))
            if takes_one:
                self._take(waits=is_leaving)
        if self._log:
            self._log.ledger.mark("training", step=self._step, **({"snapshots": 1} if takes_one else {}))

        if signal:
            self._stop(signal)
        if mismatch and not has_failed:
            raise UnusableSnapshot(mismatch)
        if shortage and not has_failed:
            raise ShortOfMemory(*shortage)

    def _load(self) -> dict[str, Any] | None:
        loaded = self._store.load()
        is_first_try, self._is_first_try = self._is_first_try, False
        self._is_restored = loaded is not None
        if loaded is None:
            return None
        summary, records = loaded
        if is_first_try:
            self.restored_seconds = summary["seconds"]
            self._note_costs([summary["cost_seconds"]])
            if self._log:
                self._log.ledger.mark("training", step=self._step, restored_seconds=self.restored_seconds)
                self._log.say(
                    f"step {self._step} goes on from its snapshot, taken after {duration(summary['seconds'])} "
                    f"in the phase '{summary['phase']}'"
                )
        return records

    @contextmanager
    def _attempt(self, saved: Mapping[str, Any] | None) -> Iterator[None]:
        context = self._context
        state = context.step_state = StepState(self, saved, next(context.model.parameters()).device)
        self._has_failed = False
        self._saved_at = self._rested_at = time.monotonic()
        with self._signals.deferred(), self._world.pausing(self):
            try:
                yield
            finally:
                context.step_state = StepState()
                self._store.wait()
                state.close()
        if self._store.failure:
            self._warn_of_failure(self._store.failure)

    def _is_due(self) -> bool:
        """A snapshot is begun early enough to be durable an interval after the one before it was begun.

        The next rest, and the write, may each take twice as long as they last did. A phase that has not been timed
        may have no rest for long, so a step that is long enough for snapshots takes one as that phase begins.
        """
        ahead = self._seconds_after_rest.get(self._phase)
        if ahead is None:
            seconds = _LEAST_WORTH if self._has_taken or self.exist else self._interval / 2
        else:
            seconds = max(self._interval / 2 - ahead, self._interval - 2 * (self._cost_seconds + ahead))
        return self._can_write and time.monotonic() - self._saved_at >= seconds

    def _gather_reports(self) -> list[_Report]:
        """Finish the last snapshot, and return every rank's report."""
        self._store.wait()
        state, stopped = self._context.step_state, self._signals.pending()
        shortage = None
        if state.shortage:
            world_group = self._world.world_group
            where = f" on rank {world_group.rank}" if world_group.size > 1 else ""
            shortage = (f"{state.shortage}{where}", state.shortage.is_on_host)
        own = _Report(
            is_due=self._is_due(),
            signal=stopped.signal_number if stopped else 0,
            has_failed=self._has_failed,
            mismatch=state.mismatch,
            shortage=shortage,
            unsaved_seconds=time.monotonic() - self._saved_at,
            write_seconds=self._store.write_seconds,
            write_failure=self._store.failure,
        )
        reports = [_Report(*fields) for fields in self._world.world_group.all_gather_json(own)]
        if failure := next(filter(None, (report.write_failure for report in reports)), None):
            self._can_write = False
            self._warn_of_failure(failure)
        else:
            self._note_costs([report.write_seconds for report in reports])
        return reports

    def _take(self, waits: bool) -> None:
        """Begin a snapshot. If it `waits`, all ranks' parts are durable when this returns."""
        self._saved_at, self._has_taken = time.monotonic(), True
        seconds = self.restored_seconds + self._saved_at - self._began_at
        summary = {"phase": self._phase, "seconds": seconds, "time": time.time(), "cost_seconds": self._cost_seconds}
        self._store.begin_writing(self._context.step_state, summary)
        if waits:
            self._gather_reports()
            if self._log and self._can_write:
                self._log.say(f"saved a snapshot of step {self._step}, after {duration(seconds)} of it")

    def _stop(self, signal: int) -> None:
        """Leave the step, with the ranks in sync for a checkpoint. A worker's barrier raises `Abandoned`."""
        if self._world.is_rank0:
            self._world.scheduler.abandon()
            raise Stopped(signal)
        self._world.scheduler.barrier()

    def _note_costs(self, seconds_by_rank: Iterable[float | None]) -> None:
        if measured := [seconds for seconds in seconds_by_rank if seconds is not None]:
            self._cost_seconds = max(measured)
            self._interval = snapshot_interval(self._context.config, self._cost_seconds)

    def _warn_of_failure(self, failure: str) -> None:
        self._store.failure = None
        self._context.monitor.warn(f"Step {self._step} takes no more snapshots. {failure}.")

    def _check_room(self, sizing: Sizing) -> bool:
        """Return whether all ranks can write their snapshots to the run's folder, and warn if they cannot."""
        config, world_group = self._context.config, self._world.world_group
        run = Path(config.output_dir or "")
        sees_run = world_group.all_gather_json(is_run(run))
        problem = None
        if not all(sees_run):
            problem = f"Rank {sees_run.index(False)} cannot see {run}"
        elif self._world.is_rank0:
            needed, offloaded = (world_group.size * count for count in sizing.snapshot_disk_bytes)
            if config.checkpoint.save_interval not in (None, 1):  # an earlier step may keep its snapshot
                needed *= 2
            free = shutil.disk_usage(run).free + sum(path.stat().st_size for path in run.glob("snapshot-*/*/*"))
            if offloaded and scratch_folder(config.offload_dir).stat().st_dev == run.stat().st_dev:
                free = max(0, free - offloaded)
            if needed > free:
                problem = f"Snapshots need up to {size(needed)} of disk, and {run} has {size(free)} for them"
        if problem and self._world.is_rank0:
            self._context.monitor.warn(f"{problem}. The run takes no snapshots, so a failure costs its whole step.")
        return not world_group.broadcast_json(problem)
