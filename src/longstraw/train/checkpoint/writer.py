"""Checkpoints: when to save one, writing it in the background, and which ones to keep."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from longstraw.config.units import parse_duration
from longstraw.config.views import CheckpointSettings
from longstraw.errors import UserError
from longstraw.models.load.locating import BASE_CONFIG, EMA
from longstraw.models.save.resaving import Resaver
from longstraw.models.save.saving import SavesModel
from longstraw.monitor.terminal import Terminal
from longstraw.plan.goodput.model import young_daly_interval
from longstraw.records.manifest import STATE, checkpoint_name, saved_steps, seal
from longstraw.records.output import remove, writing
from longstraw.records.output_dir import FINAL
from longstraw.records.snapshots import remove_snapshots
from longstraw.train.checkpoint.journal import StepJournal
from longstraw.train.learner import Learner
from longstraw.train.run_folder import RunFolder
from longstraw.train.stopping import Stopper

TrainingState = dict[str, Any]  # all of a run's state after one step, except for its tensors


class Checkpoints:
    """Saves, loads and prunes a run's checkpoints.

    `save` waits for the model's weights to be written. The optimizer's state and the checksums follow in the
    background, from the live tensors, so that they need no second copy. Call `wait` before those change.
    """

    def __init__(
        self,
        settings: CheckpointSettings,
        learner: Learner,
        saver: SavesModel,
        folder: RunFolder,
        journal: StepJournal,
        terminal: Terminal,
        stopper: Stopper,
    ) -> None:
        self._settings = settings
        self._learner = learner
        self._folder = folder
        self._journal = journal
        self._terminal = terminal
        self._stopper = stopper

        model, tokenizer = learner.context.model, learner.context.tokenizer
        # While a CUDA graph is recorded, no other thread may copy from the GPU.
        config = learner.context.config
        samples_on_gpu = learner.context.sizes.on_gpu and config.objective_spec.samples_responses
        records_graphs = samples_on_gpu and config.may_record_graphs
        self.overlaps_steps = not records_graphs

        with writing(folder.path):
            self._weights_saver = Resaver(saver, model, tokenizer, partial(learner.full_state_dict, False))
            self._average_saver: Resaver | None = None
            if settings.ema_decay:
                self._average_saver = Resaver(saver, model, tokenizer, partial(learner.full_state_dict, True))

        self._writer_thread = ThreadPoolExecutor(1, "longstraw-checkpoint")
        self._pending: Future[None] | None = None
        self._model_is_free = threading.Event()  # the writer thread is done with the model's modules
        self.saved_step = 0  # the step of the last complete checkpoint
        self._last_begun_step = 0
        self._last_begun_at = time.monotonic()
        self._last_write_seconds = 0.0

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def load(self, progress: TrainingState) -> None:
        """Load the checkpoint that has this `progress` on all ranks."""
        step = progress["step"]
        self._learner.load_state(self._folder.path / checkpoint_name(step) / STATE, progress)
        self._last_begun_step = step
        self.saved_step = step

    def is_due(self, step: int, step_seconds: float) -> bool:
        """Return whether `save_steps` asks for a checkpoint after `step`.

        If it is auto, the first step is saved, which measures the cost. After that, the step whose end is nearest to
        the Young-Daly interval is, and any step that was long enough for a snapshot.
        """
        every = self._settings.save_interval
        if every is not None:
            return every > 0 and step % every == 0
        if self._learner.snapshots.exist:
            return True
        interval = young_daly_interval(parse_duration(self._settings.mtbf), self._last_write_seconds)
        return time.monotonic() - self._last_begun_at + step_seconds / 2 >= interval

    def save(self, progress: TrainingState) -> None:
        """Begin to save a checkpoint, unless its step is saved already."""
        self.wait()
        if progress["step"] <= self.saved_step:
            return
        self._last_begun_step = progress["step"]
        self._last_begun_at = time.monotonic()
        with self._stopper.deferred():
            if self._learner.has_shards:  # only the main thread may send commands to the workers
                self._pending = self._write_now(progress)
            else:
                self._write_in_background(progress)

    def wait(self) -> None:
        """Wait for a save that is under way. If it fails, warn: that is no reason to lose what is in memory too."""
        try:
            if self._pending:
                self._pending.result()
        except UserError as error:
            last = f"The last whole one is of step {self.saved_step}" if self.saved_step else "There is none yet"
            self._terminal.warn(f"The checkpoint of step {self._last_begun_step} was not saved. {error}. {last}.")
        finally:
            if not self.is_writing:  # a signal may have interrupted the wait
                self._pending = None

    def save_final(self) -> None:
        """Save the weights alone in `final`, unless a previous run has."""
        self.wait()
        if (self._folder.path / FINAL).exists():
            return
        path = self._publish(FINAL, self._save_weights, "the final weights")
        if (path / BASE_CONFIG).exists():
            self._terminal.say(f"load its base model with the config in {path / BASE_CONFIG}, which has the YaRN")

    def save_weights(self, folder: Path) -> None:
        """Write the present weights, and no more, to a new folder."""
        self._weights_saver.save(folder)

    def prune(self, best: dict[str, Any] | None) -> None:
        """Remove all checkpoints but the last `save_total_limit` and the `best`."""
        limit = self._settings.save_total_limit
        if not limit:
            return
        best_step = best["step"] if best else None
        for step in saved_steps(self._folder.path)[:-limit]:
            if step != best_step:
                remove(self._folder.path / checkpoint_name(step))

    def close(self) -> None:
        self._writer_thread.shutdown()

    def _write_now(self, progress: TrainingState) -> Future[None]:
        """Write in this thread, and return the outcome as the writer thread would."""
        outcome = Future[None]()
        try:
            self._write(progress)
            outcome.set_result(None)
        except UserError as error:
            outcome.set_exception(error)
        return outcome

    def _write_in_background(self, progress: TrainingState) -> None:
        """Start the writer thread, and return once the next step can run the model."""
        model_is_free = self._model_is_free = threading.Event()
        self._pending = self._writer_thread.submit(self._write, progress)
        self._pending.add_done_callback(lambda _: model_is_free.set())  # the write may fail before it gets that far
        model_is_free.wait()

    def _write(self, progress: TrainingState) -> None:
        def write(folder: Path) -> None:
            self._save_weights(folder)
            self._model_is_free.set()
            self._learner.save_state(folder / STATE, self._settings.compress_checkpoints)
            seal(folder, progress)
            self._folder.sync_lines()  # a checkpoint must not survive a crash that the lines of its steps do not

        step = progress["step"]
        started = time.monotonic()
        self._publish(checkpoint_name(step), write, f"step {step}")
        self.saved_step = step
        self._last_write_seconds = time.monotonic() - started
        try:
            remove_snapshots(self._folder.path, lambda of_step: of_step <= step)
            self._journal.forget_up_to(step)
            self.prune(progress["best"])
        except UserError as error:
            self._terminal.warn(f"Older checkpoints are left. {error}.")

    def _save_weights(self, folder: Path) -> None:
        self._weights_saver.save(folder)
        if self._average_saver:
            self._average_saver.save(folder / EMA)

    def _publish(self, name: str, write: Callable[[Path], None], what: str) -> Path:
        path = self._folder.publish(name, write)
        self._terminal.say(f"saved {what} in {path}")
        return path
