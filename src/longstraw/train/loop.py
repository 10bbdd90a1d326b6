"""The training loop."""

from contextlib import nullcontext
from dataclasses import dataclass

from longstraw.objectives.inputs import Inputs
from longstraw.train.batches import Batches
from longstraw.train.checkpoint.journal import StepJournal
from longstraw.train.checkpoint.random_state import random_state, restore_random_state
from longstraw.train.checkpoint.writer import Checkpoints, Progress
from longstraw.train.held_out import HeldOut
from longstraw.train.learner import Learner
from longstraw.train.logging.diagnosis import profiling
from longstraw.train.logging.recorder import Recorder
from longstraw.train.schedule import learning_rate
from longstraw.train.stopping import Stopper


@dataclass
class Loop:
    learner: Learner
    inputs: Inputs
    batches: Batches
    journal: StepJournal
    checkpoints: Checkpoints
    held_out: HeldOut
    recorder: Recorder
    stopper: Stopper

    def __post_init__(self) -> None:
        self.context, self.objective, self.optimizer = (
            self.learner.context,
            self.learner.objective,
            self.learner.optimizer,
        )
        self._config, self._terminal, self._ledger = self.context.config, self.recorder.terminal, self.recorder.ledger
        assert self._config.num_steps is not None
        self._num_steps = self._config.num_steps
        self._timetable = self.batches.timetable
        self._progress: Progress | None = None  # while it describes the weights

    def run(self, progress: Progress | None) -> None:
        """From the start, or from the checkpoint that has `progress`. However it ends, the last whole step is saved."""
        self._reach(done := self._restore(progress))
        if done == self._num_steps:
            self.optimizer.require_progress()
        try:
            self._between_steps(done)
            for step in range(done + 1, self._num_steps + 1):
                self._step(step)
                self._between_steps(step)
            self.checkpoints.prune(self.held_out.best)
        finally:
            self.stopper.defer_from_now()
            self._save_and_wait()
            self.objective.release()

    def _step(self, step: int) -> None:
        traces = step in (self._config.profile or ())
        tracing = profiling(self.recorder.folder.path, step, self._terminal)
        with tracing if traces else nullcontext():
            self.recorder.begin(step)
            if not self.checkpoints.runs_beside_steps:
                self._wait_for_save(step)
            self.journal.begin(step)
            with self._terminal.phase("data", 1, "batches"):
                examples = self.batches.take(step)
            result = self.learner.backward(step, examples)
            self._wait_for_save(step)
            with self.stopper.deferred():
                self._progress = None
                with self._terminal.phase("update", 1, "updates"):
                    rate, epoch = learning_rate(self._config.optimizer, step), self._timetable.epochs(step - 1)
                    update = self.learner.update(rate, result.gradient_factor, epoch)
                results = {**result.metrics, **update, "epoch": self._reach(step)}
                metrics = self.recorder.record(step, results, result.samples)
                self._note_progress(step)
                self.recorder.announce(metrics, result.samples)
        self.stopper.check()
        self.optimizer.require_progress()

    def _between_steps(self, step: int) -> None:
        """The weights are saved before they are scored, which may take long."""
        examines, is_last = self.held_out.is_due(step), step == self._num_steps
        is_due = is_last or self.held_out.scores(step) or self._timetable.completes(step, self._config.save_epochs)
        if self._progress and (is_due or self.checkpoints.is_due(step, self.recorder.step_seconds)):
            self.checkpoints.save(self._progress)
        if is_last:
            self._ledger.mark("saving")
            self.checkpoints.save_final()
            self.learner.guard.note_peak("while the weights were saved")
        if examines:
            if self._config.use_ema:  # the weights change places with their average
                self._wait_for_save(step)
            self._ledger.mark("evaluating")
            self.held_out.examine(step)
            self.checkpoints.wait()
            self.held_out.consider(step)

    def _wait_for_save(self, step: int) -> None:
        if self.checkpoints.is_writing:
            self._ledger.mark("saving")
            with self._terminal.phase("save", 1, "checkpoints"):
                self.checkpoints.wait()
            self._ledger.mark("training", step=step)
        self.checkpoints.wait()

    def _save_and_wait(self) -> None:
        if self._progress and self._progress["step"] > self.checkpoints.saved_step and self.learner.can_save:
            self._ledger.mark("saving")
            with self._terminal.phase("save", 1, "checkpoints"):
                self.checkpoints.save(self._progress)
                self.checkpoints.wait()

    def _note_progress(self, step: int) -> None:
        """The order of the rows and the schedule follow from the step."""
        self._progress = {
            "step": step,
            "optimizer": self.optimizer.state(),
            "objective": self.objective.state(step),
            "sizes": self.context.sizes.settings,
            "best": self.held_out.best,
            "random": random_state(self._terminal.device),
        }

    def _restore(self, progress: Progress | None) -> int:
        self.held_out.name_best(progress["best"] if progress else None)
        if progress is None:
            return 0
        self._progress, step = progress, progress["step"]
        self.checkpoints.load(progress, self.batches.take(step))
        restore_random_state(progress["random"], self._terminal.device)
        return step

    def _reach(self, step: int) -> float:
        """That step is done. Returns the epoch."""
        self.inputs.note_progress(step, epoch := self._timetable.epochs(step), self._num_steps)
        return epoch
