"""The training loop, which runs on rank 0. The workers take part through the `Learner`'s commands."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from longstraw.monitor.terminal import Terminal
from longstraw.objectives.inputs import Inputs
from longstraw.train.callbacks import Callbacks
from longstraw.train.checkpoint.journal import StepJournal
from longstraw.train.checkpoint.random_state import random_state, restore_random_state
from longstraw.train.checkpoint.writer import Checkpoints, TrainingState
from longstraw.train.evaluation import PeriodicEvaluation
from longstraw.train.learner import Learner
from longstraw.train.logging.diagnosis import profiling
from longstraw.train.logging.recorder import Recorder
from longstraw.train.run_folder import RunFolder
from longstraw.train.schedule import learning_rate
from longstraw.train.stopping import Stopper


class Loop:
    """Runs the training steps, and saves and evaluates between them."""

    def __init__(
        self,
        *,
        learner: Learner,
        inputs: Inputs,
        journal: StepJournal,
        checkpoints: Checkpoints,
        evaluation: PeriodicEvaluation,
        recorder: Recorder,
        callbacks: Callbacks,
        folder: RunFolder,
        terminal: Terminal,
        stopper: Stopper,
    ) -> None:
        self.learner = learner
        self.inputs = inputs
        self.journal = journal
        self.checkpoints = checkpoints
        self.evaluation = evaluation
        self.recorder = recorder
        self.callbacks = callbacks
        self.folder = folder
        self.terminal = terminal
        self.stopper = stopper
        self.ledger = folder.record.ledger
        self.config = learner.context.config
        assert self.config.num_steps is not None
        self.num_steps = self.config.num_steps
        self.steps_done = 0
        self.timetable = inputs.timetable(self.config)
        # This is what a checkpoint of the weights would hold. It is None while they belong to no finished step.
        self._progress: TrainingState | None = None

    def run(self, progress: TrainingState | None) -> None:
        """Train from the start, or from the checkpoint that has `progress`. However it ends, the last step is saved."""
        self._resume(progress)
        if self.steps_done == self.num_steps:
            self.learner.optimizer.require_progress()
        try:
            self._begin_callbacks()
            self._save_and_evaluate(self.steps_done)
            while self.steps_done < self.num_steps and not self.callbacks.control.should_training_stop:
                step = self.steps_done + 1
                self.callbacks.begin_step()
                with self._profiling(step):
                    metrics = self._train_step(step)
                self.stopper.check()
                self.learner.optimizer.require_progress()
                self.callbacks.end_step(metrics)
                self._save_and_evaluate(step)
            if self.steps_done < self.num_steps:
                self.terminal.say(f"a callback has stopped the run after step {self.steps_done}")
                self._save_checkpoint()
                self._save_final()
            self.checkpoints.prune(self.evaluation.best)
            self.callbacks.end_run()
        finally:
            self.stopper.defer_from_now()
            self._save_last_step()
            self.learner.objective.release()

    def _train_step(self, step: int) -> dict[str, Any]:
        self.recorder.begin(step)
        if not self.checkpoints.overlaps_steps:
            self._wait_for_save(step)
        self.journal.begin(step)

        # Compute the gradient. The last step's checkpoint may be written meanwhile, as no weight changes yet.
        with self.terminal.phase("data", 1, "batches"):
            examples = self.learner.objective.take(step, self.checkpoints.save_weights)
        result = self.learner.backward(step, examples)
        self.learner.objective.confirm(step, self.checkpoints.save_weights)
        self._wait_for_save(step)
        self.callbacks.call("on_pre_optimizer_step")

        # Update the weights and record the step. A signal waits until both are done.
        with self.stopper.deferred():
            self._progress = None
            with self.terminal.phase("update", 1, "updates"):
                rate = learning_rate(self.config.optimizer, step)
                epoch_before = self.timetable.epochs(step - 1)
                update_metrics = self.learner.update(rate, result.gradient_factor, epoch_before)
            epoch = self.timetable.epochs(step)
            self.inputs.note_progress(step, epoch, self.num_steps)
            metrics = self.recorder.record(step, {**result.metrics, **update_metrics, "epoch": epoch}, result.samples)
            self._progress = self._progress_after(step)
            self.steps_done = step
            self.recorder.announce(metrics, result.samples)
        return metrics

    def _save_and_evaluate(self, step: int) -> None:
        """Do what is due after `step`. Saving comes first, because evaluation may take long."""
        if self.callbacks.control.should_evaluate:
            self.evaluation.ask_for(step)
        if self._is_checkpoint_due(step):
            self._save_checkpoint()
        if step == self.num_steps:
            self._save_final()
        if self.evaluation.is_due(step):
            if self.config.use_ema:  # the weights are about to change places with their average
                self._wait_for_save(step)
            self.ledger.mark("evaluating")
            summaries = self.evaluation.run(step)
            self.checkpoints.wait()
            self.evaluation.update_best(step)
            if summaries:
                self.callbacks.note_evaluation(summaries, self.evaluation.best)

    def _save_checkpoint(self) -> None:
        if not self._progress or self.steps_done <= self.checkpoints.saved_step:
            return
        self.ledger.mark("saving")
        self.checkpoints.save(self._progress)
        if self.callbacks.callbacks:  # which may read it
            self.checkpoints.wait()
            if self.checkpoints.saved_step == self.steps_done:
                self.callbacks.note_checkpoint(self.steps_done)

    def _save_final(self) -> None:
        self.ledger.mark("saving")
        self.checkpoints.save_final()
        self.learner.guard.note_peak("while the weights were saved")

    def _is_checkpoint_due(self, step: int) -> bool:
        return (
            step == self.num_steps
            or self.callbacks.control.should_save
            or self.evaluation.is_scoring_due(step)  # it may turn out to be the best
            or self.timetable.completes(step, self.config.save_epochs)
            or self.checkpoints.is_due(step, self.recorder.step_seconds)
        )

    def _wait_for_save(self, step: int) -> None:
        if self.checkpoints.is_writing:
            self.ledger.mark("saving")
            with self.terminal.phase("save", 1, "checkpoints"):
                self.checkpoints.wait()
            self.ledger.mark("training", step=step)
        self.checkpoints.wait()  # a save that has ended may have a failure to report

    def _save_last_step(self) -> None:
        if self._progress and self._progress["step"] > self.checkpoints.saved_step and self.learner.can_save:
            self.ledger.mark("saving")
            with self.terminal.phase("save", 1, "checkpoints"):
                self.checkpoints.save(self._progress)
                self.checkpoints.wait()

    def _progress_after(self, step: int) -> TrainingState:
        """Return what a checkpoint holds beside tensors. The learning rate follows from `step`."""
        return {
            "step": step,
            "optimizer": self.learner.optimizer.state(),
            "objective": self.learner.objective.state(step),
            "sizes": self.learner.context.sizes.settings,
            "best": self.evaluation.best,
            "random": random_state(self.learner.device),
        }

    def _resume(self, progress: TrainingState | None) -> None:
        """Load the checkpoint that has `progress`, if there is one."""
        self.evaluation.set_best(progress["best"] if progress else None)
        if progress:
            self.steps_done = progress["step"]
            self._progress = progress
            self.checkpoints.load(progress)
            restore_random_state(progress["random"], self.learner.device)
        self.inputs.note_progress(self.steps_done, self.timetable.epochs(self.steps_done), self.num_steps)

    def _begin_callbacks(self) -> None:
        self.callbacks.begin_run(
            self.config,
            self.learner.context.model,
            self.learner.context.tokenizer,
            step=self.steps_done,
            epoch=self.timetable.epochs(self.steps_done),
            epochs=self.timetable.epochs(self.num_steps),
        )

    def _profiling(self, step: int) -> AbstractContextManager[None]:
        if step in (self.config.profile or ()):
            return profiling(self.folder.path, step, self.terminal)
        return nullcontext()
