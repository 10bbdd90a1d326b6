"""Writing checkpoints in the background, when to, and which to keep."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel

from longstraw.config.units import parse_duration
from longstraw.errors import UserError
from longstraw.models.load.locating import BASE_CONFIG, EMA
from longstraw.models.save.resaving import Resaver
from longstraw.models.save.saving import SavesModel
from longstraw.monitor.terminal import Terminal
from longstraw.plan.goodput.model import young_daly_interval
from longstraw.records.manifest import STATE, checkpoint_name, saved_steps, seal
from longstraw.records.output import remove, writing
from longstraw.train.checkpoint.journal import StepJournal
from longstraw.train.learner import Learner
from longstraw.train.run_folder import FINAL, RunFolder
from longstraw.train.stopping import Stopper

Progress = dict[str, Any]  # all of a run's state after one step, but for its tensors


class Checkpoints:
    """The writer reads the live tensors, so it takes no second copy of them. Call `wait` before they change."""

    def __init__(
        self,
        learner: Learner,
        saver: SavesModel,
        folder: RunFolder,
        journal: StepJournal,
        terminal: Terminal,
        stopper: Stopper,
    ) -> None:
        self._learner, self._folder, self._journal, context = learner, folder, journal, learner.context
        self._config, self._terminal, self._stopper = context.config, terminal, stopper
        # transformers copies a whole model's weights as it saves them, and a step may need all of the budget.
        # While a CUDA graph is recorded, no other thread may copy from the GPU.
        has_room = isinstance(context.model, PeftModel) or not context.config.memory_budget
        self.runs_beside_steps = has_room and not (context.config.cuda_graphs and context.sizes.on_gpu)
        with writing(folder.path):
            self._savers = {
                name: Resaver(saver, context.model, context.tokenizer, partial(learner.whole_state, name == EMA))
                for name in ("", EMA)[: 1 + bool(context.config.ema_decay)]
            }
        self._writer = ThreadPoolExecutor(1, "longstraw-checkpoint")
        self._under_way: Future[None] | None = None
        self._begun_step = self.saved_step = 0
        self._begun_at = time.monotonic()
        self.seconds: float | None = None  # that the last one took to write

    @property
    def is_writing(self) -> bool:
        return self._under_way is not None and not self._under_way.done()

    def load(self, progress: Progress, examples: Sequence[Any]) -> None:
        """`examples` are those of its step."""
        self._learner.restore(self._folder.path / checkpoint_name(progress["step"]) / STATE, progress, examples)
        self._begun_step = self.saved_step = progress["step"]

    def is_due(self, step: int, step_seconds: float) -> bool:
        """For `auto`, at the step that ends nearest to the Young-Daly interval. The first one measures the cost."""
        if self._config.save_steps != "auto":
            every = self._config.steps_of(self._config.save_steps)
            return bool(every) and step % every == 0
        interval = young_daly_interval(parse_duration(self._config.mtbf), self.seconds or 0.0)
        return time.monotonic() - self._begun_at + step_seconds / 2 >= interval

    def save(self, progress: Progress) -> None:
        """Begin to, unless that step is saved."""
        self.wait()
        if progress["step"] > self.saved_step:
            self._begun_step, self._begun_at = progress["step"], time.monotonic()
            with self._stopper.deferred():
                submit = _at_once if self._learner.saves_together else self._writer.submit
                self._under_way = submit(self._write, progress)

    def wait(self) -> None:
        """A save that fails is no reason to lose what is in memory too, so training goes on."""
        try:
            if self._under_way:
                self._under_way.result()
        except UserError as error:
            last = f"The last whole one is of step {self.saved_step}" if self.saved_step else "There is none yet"
            self._terminal.warn(f"The checkpoint of step {self._begun_step} was not saved. {error}. {last}.")
        finally:
            self._under_way = self._under_way if self.is_writing else None

    def save_final(self) -> None:
        self.wait()
        if not (self._folder.path / FINAL).exists():
            self._publish(FINAL, self._save_weights, "the final weights")

    def prune(self, best: dict[str, Any] | None) -> None:
        steps, limit = saved_steps(self._folder.path), self._config.save_total_limit
        for step in steps[:-limit] if limit else ():
            if not (best and best["step"] == step):
                remove(self._folder.path / checkpoint_name(step))

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, progress: Progress) -> None:
        def write(folder: Path) -> None:
            self._save_weights(folder)
            self._learner.save_state(folder / STATE, self._config.compress_checkpoints)
            seal(folder, progress)
            self._folder.sync_logs()  # a checkpoint must not outlast the lines of its steps

        started, step = time.monotonic(), progress["step"]
        self._publish(checkpoint_name(step), write, f"step {step}")
        self.saved_step, self.seconds = step, time.monotonic() - started
        try:
            self._journal.forget_up_to(step)
            self.prune(progress["best"])
        except UserError as error:
            self._terminal.warn(f"Older checkpoints are left. {error}.")

    def _save_weights(self, folder: Path) -> None:
        for name, saver in self._savers.items():
            saver.save(folder / name)

    def _publish(self, name: str, write: Callable[[Path], None], what: str) -> None:
        path = self._folder.publish(name, write)
        self._terminal.say(f"saved {what} in {path}")
        if name == FINAL and (path / BASE_CONFIG).exists():
            self._terminal.say(f"load its base model with the config in {path / BASE_CONFIG}, which has the YaRN")


def _at_once(write: Callable[[Progress], None], progress: Progress) -> Future[None]:
    """Only the thread that trains may give the other ranks orders."""
    done = Future[None]()
    try:
        write(progress)
        done.set_result(None)
    except UserError as error:
        done.set_exception(error)
    return done
