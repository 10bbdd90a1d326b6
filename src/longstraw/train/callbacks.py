"""transformers' `TrainerCallback`s, and the `TrainerState` that they are given. They run on rank 0."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.records.lines import read_lines
from longstraw.records.manifest import checkpoint_name
from longstraw.train.logging.window import MetricWindow, finite_numbers

Summaries = Mapping[str, Mapping[str, Any]]  # one evaluation's, by the held-out set's name


class Callbacks:
    """Tells the callbacks of a run's events. What they ask for is in `control`, on which the loop acts."""

    def __init__(self, callbacks: Iterable[Any] = (), args: Any = None, names_each_set: bool = False) -> None:
        """`args` is what they get under that name. By default it is the run's settings.

        With `names_each_set`, a held-out set's metrics have its name even if it is the only one.
        """
        self._names_each_set = names_each_set
        self.callbacks: list[Any] = []
        self.state = TrainerState()
        self.control = TrainerControl()
        self._given_args = self._args = args
        self._objects: dict[str, Any] = {}
        self._folder = Path()
        self._window = MetricWindow()
        self._is_in_epoch = False
        for callback in callbacks:
            self.add(callback)

    def add(self, callback: Any) -> None:
        instance = callback() if isinstance(callback, type) else callback
        if not isinstance(instance, TrainerCallback):
            raise UserError(f"A callback must be a transformers.TrainerCallback, not a {type(instance).__name__}.")
        self.callbacks.append(instance)

    def call(self, event: str, **arguments: Any) -> None:
        lacking = dict.fromkeys(
            ("model", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader", "processing_class")
        )
        arguments = lacking | self._objects | arguments
        for callback in self.callbacks:
            self.control = getattr(callback, event)(self._args, self.state, self.control, **arguments) or self.control
        if self.control.should_epoch_stop:
            raise UserError("A callback set should_epoch_stop, but an epoch cannot be cut short. It may stop training.")

    def begin_run(
        self, config: LongStrawConfig, model: Any, tokenizer: Any, step: int, epoch: float, epochs: float
    ) -> None:
        """Begin after `step`, at `epoch` of `epochs`. The history of a resumed run is read from its folder."""
        self._args = self._given_args or config
        self._objects = {"model": model, "processing_class": tokenizer}
        self._folder = Path(config.output_dir or "")
        self._window, self._is_in_epoch = MetricWindow(), False
        self.control = TrainerControl()
        self.state = TrainerState(
            max_steps=config.num_steps,
            num_train_epochs=math.ceil(epochs),
            logging_steps=config.steps_of(config.logging_steps),
            eval_steps=config.steps_of(config.eval_steps or 0),
            save_steps=config.checkpoint.save_interval,
            train_batch_size=config.prompts_per_step,
        )
        self._read_history()
        self.state.global_step, self.state.epoch = step, epoch
        self.call("on_train_begin")

    def begin_step(self) -> None:
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self.call("on_epoch_begin")
        self.control.should_log = self.control.should_save = self.control.should_evaluate = False
        self.call("on_step_begin")

    def end_step(self, metrics: Mapping[str, Any]) -> None:
        state = self.state
        ends_epoch = math.floor(metrics["epoch"]) > math.floor(state.epoch) or metrics["step"] == state.max_steps
        state.global_step, state.epoch = metrics["step"], metrics["epoch"]
        state.num_input_tokens_seen = metrics.get("num_tokens", 0)
        self._window.add(metrics)
        self.call("on_optimizer_step")
        self.control.should_log |= self._is_log_due(state.global_step, ends_epoch)
        self.call("on_step_end")
        if ends_epoch:
            self._end_epoch()
        if self.control.should_log:
            self.log(self._window.take())

    def note_evaluation(self, summaries: Summaries, best: Mapping[str, Any] | None) -> None:
        """Report an evaluation. `best` names the best step so far, by the objective's own measure."""
        metrics = {**eval_metrics(summaries, self._names_each_set), "epoch": self.state.epoch}
        self.log(metrics)
        self.call("on_evaluate", metrics=metrics)  # as in transformers, the best is that before this evaluation
        self._note_best(metrics, best)

    def note_checkpoint(self, step: int) -> None:
        self.call("on_save", checkpoint=self._folder / checkpoint_name(step))

    def end_run(self) -> None:
        if self._is_in_epoch:
            self._end_epoch()
        losses, seconds = [], 0.0
        for line in read_lines(self._folder / "metrics.jsonl"):
            losses.append(line["loss"] if line["loss"] is not None else math.nan)
            seconds += line["time/step"]
        mean_loss = math.fsum(losses) / max(1, len(losses))
        self.log({"train_runtime": seconds, "train_loss": mean_loss, "epoch": self.state.epoch})
        self.call("on_train_end")

    def _is_log_due(self, step: int, ends_epoch: bool) -> bool:
        strategy = getattr(self._args, "logging_strategy", "steps")
        if step == 1 and getattr(self._args, "logging_first_step", False):
            return True
        if strategy == "steps":
            return step % self.state.logging_steps == 0
        return strategy == "epoch" and ends_epoch

    def _end_epoch(self) -> None:
        self._is_in_epoch = False
        self.call("on_epoch_end")

    def log(self, logs: dict[str, Any]) -> None:
        logs.pop("step", None)
        self.state.log_history.append({**logs, "step": self.state.global_step})
        self.control.should_log = False
        self.call("on_log", logs=logs)

    def _note_best(self, metrics: Mapping[str, float], best: Mapping[str, Any] | None) -> None:
        """Follow the `metric_for_best_model` of the `args`, if they have one, and otherwise the run's own best."""
        state = self.state
        name = getattr(self._args, "metric_for_best_model", None)
        if name:
            key = name if name.startswith("eval_") else f"eval_{name}"
            if key not in metrics and not state.global_step:
                raise UserError(f"metric_for_best_model is {name}, and the metrics are {', '.join(metrics)}.")
            value = metrics.get(key)
            sign = 1 if self._args.greater_is_better else -1
            if value is None or (state.best_metric is not None and sign * (value - state.best_metric) <= 0):
                return
        elif best and best["step"] == state.global_step:
            (value,) = (number for key, number in best.items() if key != "step")
        else:
            return
        state.best_metric, state.best_global_step = value, state.global_step
        checkpoint = self._folder / checkpoint_name(state.global_step)
        state.best_model_checkpoint = str(checkpoint) if checkpoint.exists() else None

    def _read_history(self) -> None:
        state = self.state
        for line in read_lines(self._folder / "metrics.jsonl"):
            self._window.add(line)
            if self._is_log_due(line["step"], ends_epoch=line.get("epoch", 0.5) % 1 == 0):
                state.log_history.append({**self._window.take(), "step": line["step"]})
        by_step: dict[int, dict[str, Any]] = {}
        for line in read_lines(self._folder / "evals.jsonl"):
            by_step.setdefault(line["step"], {})[line["data"]] = line
        for step, summaries in by_step.items():
            state.global_step = step
            state.log_history.append({**eval_metrics(summaries, self._names_each_set), "step": step})
            self._note_best(state.log_history[-1], best=None)
        state.log_history.sort(key=lambda entry: entry["step"])


def eval_metrics(summaries: Summaries, names_each_set: bool) -> dict[str, float]:
    """Return the numbers under transformers' names: `eval_loss`, or with several sets `eval_<set>_loss`."""
    metrics: dict[str, float] = {}
    for data, summary in summaries.items():
        prefix = f"eval_{data}_" if names_each_set or len(summaries) > 1 else "eval_"
        metrics |= {prefix + name: value for name, value in finite_numbers(summary).items() if name != "step"}
    return metrics
